//! Prints a record as a line: JSON, or fields in the order of Kafka's console consumer.

use std::io::{self, Write};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::tool::{Pair, Properties};
use crate::client::consumer::Consumed;
use crate::wire::records::Headers;

#[derive(Clone, Copy)]
enum Field {
    Timestamp,
    Partition,
    Offset,
    Epoch,
    Headers,
    Key,
    Value,
}

const FIELDS: [(&str, Field); 7] = [
    ("print.timestamp", Field::Timestamp),
    ("print.partition", Field::Partition),
    ("print.offset", Field::Offset),
    ("print.epoch", Field::Epoch),
    ("print.headers", Field::Headers),
    ("print.key", Field::Key),
    ("print.value", Field::Value),
];

pub enum RecordPrinter {
    Json,
    Line(LineFormat),
}

impl RecordPrinter {
    pub fn print(&self, out: &mut impl Write, consumed: &Consumed<'_>) -> io::Result<()> {
        match self {
            Self::Json => writeln!(out, "{}", as_json(consumed)),
            Self::Line(format) => format.print(out, consumed),
        }
    }
}

fn as_json(Consumed { topic, partition, record, .. }: &Consumed<'_>) -> Value {
    json!({
        "topic": topic,
        "partition": partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "key": record.key.map(bytes_as_json),
        "value": record.value.map(bytes_as_json),
        "headers": headers_as_json(record.headers.clone()),
    })
}

pub fn headers_as_json(headers: Headers<'_>) -> Value {
    headers
        .map(|h| json!({"key": bytes_as_json(h.key), "value": h.value.map(bytes_as_json)}))
        .collect()
}

/// A JSON string cannot hold bytes that are not UTF-8.
pub fn bytes_as_json(bytes: &[u8]) -> Value {
    str::from_utf8(bytes)
        .map_or_else(|_| json!({"base64": BASE64_STANDARD.encode(bytes)}), Into::into)
}

pub struct LineFormat {
    fields: Vec<Field>,
    field_separator: Vec<u8>,
    line_separator: Vec<u8>,
    headers_separator: Vec<u8>,
    null_literal: Vec<u8>,
}

impl LineFormat {
    pub fn new(pairs: &[Pair]) -> Result<Self> {
        let mut given = Properties::new("--property", pairs);
        let mut fields = Vec::new();
        for (key, field) in FIELDS {
            if given.parse(key)?.unwrap_or(matches!(field, Field::Value)) {
                fields.push(field);
            }
        }
        let printer = Self {
            fields,
            field_separator: given.separator("key.separator", "\t"),
            line_separator: given.separator("line.separator", "\n"),
            headers_separator: given.separator("headers.separator", ","),
            null_literal: given.text("null.literal").unwrap_or_else(|| "null".into()).into_bytes(),
        };
        given.finish().map(|()| printer)
    }

    fn print(&self, out: &mut impl Write, consumed: &Consumed<'_>) -> io::Result<()> {
        let Consumed { partition, batch, record, .. } = consumed;
        for (position, field) in self.fields.iter().enumerate() {
            if position > 0 {
                out.write_all(&self.field_separator)?;
            }
            match field {
                Field::Timestamp if batch.has_log_append_time() => {
                    write!(out, "LogAppendTime:{}", batch.max_timestamp())
                }
                Field::Timestamp => write!(out, "CreateTime:{}", record.timestamp),
                Field::Partition => write!(out, "Partition:{partition}"),
                Field::Offset => write!(out, "Offset:{}", record.offset),
                Field::Epoch => write!(out, "Epoch:{}", batch.leader_epoch()),
                Field::Headers => self.print_headers(out, consumed),
                Field::Key => out.write_all(record.key.unwrap_or(&self.null_literal)),
                Field::Value => out.write_all(record.value.unwrap_or(&self.null_literal)),
            }?;
        }
        out.write_all(&self.line_separator)
    }

    fn print_headers(&self, out: &mut impl Write, consumed: &Consumed<'_>) -> io::Result<()> {
        let headers: Vec<_> = (consumed.record.headers.clone())
            .map(|header| [header.key, b":", header.value.unwrap_or(&self.null_literal)].concat())
            .collect();
        if headers.is_empty() {
            return out.write_all(b"NO_HEADERS");
        }
        out.write_all(&headers.join(&self.headers_separator[..]))
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use super::*;
    use crate::cli::tool::pairs;
    use crate::wire::batch::BatchHeader;
    use crate::wire::records::{BatchBuilder, Codec, Header, for_each_record};

    fn printed(printer: &RecordPrinter, bytes: &[u8]) -> String {
        let (mut out, batch) = (Vec::new(), BatchHeader::peek(bytes).unwrap());
        for_each_record(bytes, |record| {
            printer.print(&mut out, &Consumed { topic: "t", partition: 2, batch, record }).unwrap();
            ControlFlow::Continue(())
        })
        .unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn json_keeps_any_bytes_on_one_line() {
        let header = Header { key: b"a\nb", value: None };
        let bytes = BatchBuilder::new(Codec::None).push(5, None, Some(b"\xff"), &[header]).finish();
        let line = printed(&RecordPrinter::Json, &bytes);
        assert_eq!(line.lines().count(), 1);
        assert_eq!(
            line.parse::<Value>().unwrap(),
            json!({
                "topic": "t", "partition": 2, "offset": 0, "timestamp": 5, "key": null,
                "value": {"base64": "/w=="}, "headers": [{"key": "a\nb", "value": null}],
            })
        );
    }

    #[test]
    fn fields_come_in_a_fixed_order() {
        let headers = [Header { key: b"a", value: Some(b"1") }, Header { key: b"b", value: None }];
        let bytes = BatchBuilder::new(Codec::None)
            .push(5, Some(b"k"), Some(b"v"), &headers)
            .push(6, None, None, &[])
            .finish();
        let wanted = ["key", "offset", "headers", "partition", "timestamp"];
        let mut properties = pairs(&["key.separator=|"]);
        properties.extend(wanted.map(|field| (format!("print.{field}"), "true".to_owned())));
        let printer = RecordPrinter::Line(LineFormat::new(&properties).unwrap());
        assert_eq!(
            printed(&printer, &bytes),
            "CreateTime:5|Partition:2|Offset:0|a:1,b:null|k|v\n\
             CreateTime:6|Partition:2|Offset:1|NO_HEADERS|null|null\n"
        );
    }
}
