//! Prints findings, a line each: `kind key=value ...`, or JSON with the same keys.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::cli::record_printer::{bytes_as_json, headers_as_json};
use crate::log::inspect::{Figure, Finding};
use crate::wire::batch::BatchHeader;
use crate::wire::records::{Codec, for_each_record};

type Fields = Vec<(&'static str, Value)>;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    Files,
    Batches,
    Records,
}

pub struct Printer<W> {
    out: W,
    detail: Detail,
    as_json: bool,
    /// The file that the text's last heading named.
    heading: PathBuf,
    checked_files: usize,
    pub damaged_files: BTreeSet<PathBuf>,
}

fn figures(figures: Vec<Figure>) -> impl Iterator<Item = (&'static str, Value)> {
    figures.into_iter().map(|(name, number)| (name, number.into()))
}

impl<W: Write> Printer<W> {
    pub fn new(out: W, detail: Detail, as_json: bool) -> Self {
        let (heading, damaged_files) = Default::default();
        Self { out, detail, as_json, heading, checked_files: 0, damaged_files }
    }

    pub fn print(&mut self, file: &Path, finding: Finding) -> io::Result<()> {
        let name = || ("file", json!(file.to_string_lossy()));
        match finding {
            Finding::Damage { bytes, cause } => {
                self.damaged_files.insert(file.into());
                let mut fields = vec![name()];
                if let Some(bytes) = bytes {
                    let len = bytes.end - bytes.start;
                    fields.extend([("position", json!(bytes.start)), ("bytes", json!(len))]);
                }
                fields.push(("cause", cause.into()));
                self.line("damage", fields)
            }
            Finding::Note(text) => self.line("note", vec![name(), ("text", text.into())]),
            Finding::Checked { kind, totals } => {
                self.checked_files += 1;
                let is_intact = ("intact", json!(!self.damaged_files.contains(file)));
                self.line(kind, [name(), is_intact].into_iter().chain(figures(totals)).collect())
            }
            _ if self.detail == Detail::Files => Ok(()),
            Finding::Batch { position, bytes } => self.batch(file, position, bytes),
            Finding::Commit { position, bytes, entries, synced_below } => {
                let fields = vec![
                    ("position", json!(position)),
                    ("bytes", json!(bytes)),
                    ("first_entry", json!(entries.start)),
                    ("entries", json!(entries.end.saturating_sub(entries.start))),
                    ("synced_below", json!(synced_below)),
                ];
                self.detail_line(file, "commit", fields)
            }
            Finding::Entry { number, action, partition, details } => {
                let fields = [
                    ("number", json!(number)),
                    ("action", json!(action)),
                    ("partition", json!(partition)),
                ];
                self.detail_line(
                    file,
                    "entry",
                    fields.into_iter().chain(figures(details)).collect(),
                )
            }
        }
    }

    pub fn finish(&mut self) -> io::Result<()> {
        let counts = [("files", self.checked_files), ("damaged", self.damaged_files.len())];
        self.line("total", counts.map(|(name, count)| (name, count.into())).into())?;
        self.out.flush()
    }

    fn batch(&mut self, file: &Path, position: Option<u64>, bytes: &[u8]) -> io::Result<()> {
        let header = BatchHeader::peek(bytes).expect("an intact batch has a header");
        let mut fields = Vec::from_iter(position.map(|position| ("position", json!(position))));
        fields.extend([
            ("bytes", json!(bytes.len())),
            ("first_offset", json!(header.base_offset())),
            ("last_offset", json!(header.last_offset())),
            ("records", json!(header.record_count())),
            ("leader_epoch", json!(header.leader_epoch().0)),
            ("max_timestamp", json!(header.max_timestamp())),
            ("compression", json!(header.codec().map(Codec::name))),
        ]);
        if header.producer_id() >= 0 {
            fields.extend([
                ("producer_id", json!(header.producer_id())),
                ("producer_epoch", json!(header.producer_epoch())),
                ("first_sequence", json!(header.base_sequence())),
            ]);
        }
        self.detail_line(file, "batch", fields)?;
        if self.detail == Detail::Records { self.records(file, bytes) } else { Ok(()) }
    }

    fn records(&mut self, file: &Path, batch: &[u8]) -> io::Result<()> {
        let mut written = Ok(());
        let read = for_each_record(batch, |record| {
            let fields = vec![
                ("offset", json!(record.offset)),
                ("timestamp", json!(record.timestamp)),
                ("key", json!(record.key.map(bytes_as_json))),
                ("value", json!(record.value.map(bytes_as_json))),
                ("headers", headers_as_json(record.headers)),
            ];
            written = self.detail_line(file, "record", fields);
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        written?;
        read.or_else(|error| {
            self.print(file, Finding::Damage { bytes: None, cause: error.to_string() })
        })
    }

    /// Text names the file once, in a heading; JSON does on every line.
    fn detail_line(&mut self, file: &Path, kind: &str, mut fields: Fields) -> io::Result<()> {
        if self.as_json {
            fields.push(("file", json!(file.to_string_lossy())));
            return self.line(kind, fields);
        }
        if self.heading != file {
            self.heading = file.into();
            writeln!(self.out, "{file:?}:")?;
        }
        write!(self.out, "  ")?;
        self.line(kind, fields)
    }

    /// Values are JSON in both forms, so that no record can start a line or move the cursor.
    fn line(&mut self, kind: &str, fields: Fields) -> io::Result<()> {
        if self.as_json {
            let fields = fields.into_iter().chain([("type", kind.into())]);
            let object: Map<_, _> = fields.map(|(key, value)| (key.into(), value)).collect();
            return writeln!(self.out, "{}", Value::Object(object));
        }
        write!(self.out, "{kind}")?;
        fields.iter().try_for_each(|(key, value)| write!(self.out, " {key}={value}"))?;
        writeln!(self.out)
    }
}
