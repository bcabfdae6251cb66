//! Reads and verifies a stopped node's files, and changes nothing.
//!
//! A file can be checked by itself. With a [`Survey`] of its node, a segment is also checked
//! against what the checkpoints and journals say of it, and read as the next start would restore
//! it.

mod journal;
mod read_only;
mod segment;
mod survey;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use survey::Survey;

use super::format::frame::{self, CHECKPOINT_MAGIC};
use super::volume::layout::{is_partition_name, parse_segment_name};

pub enum Finding<'a> {
    /// An intact batch: of a segment at this position, or else of the last entry.
    Batch {
        position: Option<u64>,
        bytes: &'a [u8],
    },
    Commit {
        position: u64,
        bytes: u64,
        entries: Range<u64>,
        synced_below: u64,
    },
    Entry {
        number: u64,
        action: &'static str,
        partition: String,
        details: Vec<Figure>,
    },
    Damage {
        bytes: Option<Range<u64>>,
        cause: String,
    },
    /// Something odd that is no damage.
    Note(String),
    /// The last finding of each file.
    Checked {
        kind: &'static str,
        totals: Vec<Figure>,
    },
}

/// A number and its name.
pub type Figure = (&'static str, i64);

/// Hears each finding with its file. Its error ends the inspection.
pub type Report<'a> = &'a mut dyn FnMut(&Path, Finding) -> io::Result<()>;

/// A [`Report`] for one file.
type Tell<'a> = &'a mut dyn FnMut(Finding) -> io::Result<()>;

#[derive(Clone, Copy)]
enum Kind {
    Segment,
    Journal,
    Checkpoint,
}

impl Kind {
    /// The kind of a file that a node would read.
    fn in_use(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let is_checkpoint = name == "base"
            || name.strip_prefix("shard-").is_some_and(|shard| shard.parse::<u32>().is_ok());
        if name.ends_with(".log") && parse_segment_name(name).is_some() {
            Some(Self::Segment)
        } else if name.ends_with(".journal") {
            Some(Self::Journal)
        } else {
            is_checkpoint.then_some(Self::Checkpoint)
        }
    }

    /// As [`Self::in_use`], but also for a file that was renamed or set aside.
    fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy();
        Self::in_use(path).or_else(|| {
            name.split('.').skip(1).find_map(|suffix| match suffix {
                "log" | "cleaned" => Some(Self::Segment),
                "journal" => Some(Self::Journal),
                _ => None,
            })
        })
    }
}

/// The files that `path` stands for: itself, or those in it and in its directories. That includes
/// the segments which the `survey` expects there, whether or not they exist.
pub fn files(path: &Path, survey: Option<&Survey>) -> io::Result<BTreeSet<PathBuf>> {
    if !path.is_dir() {
        return Ok(Kind::of(path)
            .filter(|_| path.is_file())
            .map(|_| path.into())
            .into_iter()
            .collect());
    }
    let list = |directory: &Path| -> io::Result<Vec<PathBuf>> {
        let paths = fs::read_dir(directory).and_then(|all| all.map(|e| Ok(e?.path())).collect());
        paths.map_err(|e| io::Error::new(e.kind(), format!("cannot list {directory:?}: {e}")))
    };
    let mut found = list(path)?;
    for inner in found.clone().iter().filter(|inner| inner.is_dir()) {
        let name = inner.file_name().unwrap_or_default().to_string_lossy();
        if is_partition_name(&name) || name == "journal" || name == "checkpoint" {
            found.extend(list(inner)?);
        }
    }
    found.retain(|file| Kind::in_use(file).is_some() && file.is_file());
    if let Some(survey) = survey {
        found.retain(|file| !survey.is_surplus(file));
        found.extend(survey.segments().filter(|segment| segment.starts_with(path)).cloned());
    }
    Ok(found.into_iter().collect())
}

/// Verifies one of the [`files`]. One that cannot be read is damaged.
pub fn check(path: &Path, survey: Option<&Survey>, report: Report) -> io::Result<()> {
    let mut report_failed = false;
    let tell: Tell = &mut |finding| report(path, finding).inspect_err(|_| report_failed = true);
    let outcome = match Kind::of(path) {
        Some(Kind::Segment) => segment::check(path, survey.and_then(|s| s.expected(path)), tell),
        Some(Kind::Journal) => journal::check(path, survey, tell),
        Some(Kind::Checkpoint) => check_checkpoint(path, tell),
        None => Ok(()),
    };
    match outcome {
        Err(error) if !report_failed && error.kind() == io::ErrorKind::PermissionDenied => {
            Err(io::Error::other(format!("cannot read {path:?}: {error}; run as its owner")))
        }
        Err(error) if !report_failed => {
            report(path, Finding::Damage { bytes: None, cause: format!("cannot be read: {error}") })
        }
        outcome => outcome,
    }
}

fn check_checkpoint(path: &Path, tell: Tell) -> io::Result<()> {
    let bytes = fs::read(path)?;
    let half = bytes.len() / 2;
    for (copy, range) in [("first", 0..half), ("second", half..bytes.len())] {
        if let Some((envelope, _)) = frame::open(&bytes[range.clone()], CHECKPOINT_MAGIC) {
            envelope.version(path).map_err(io::Error::other)?;
        } else {
            let cause = format!("the {copy} of its two copies fails its checksum");
            tell(Finding::Damage { bytes: Some(range.start as u64..range.end as u64), cause })?;
        }
    }
    tell(Finding::Checked { kind: "checkpoint", totals: vec![("bytes", bytes.len() as i64)] })
}
