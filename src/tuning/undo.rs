//! Makes changes, having first recorded what they replace, and takes them back.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::host::Host;

/// A reboot empties `/run` just as it ends the changes, so the record is never stale.
pub const UNDO_RECORD: &str = "/run/corelane-tune/undo.json";

/// One write to a setting.
#[derive(Serialize)]
pub struct Step {
    pub path: PathBuf,
    pub from: String,
    pub to: String,
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Original {
    path: PathBuf,
    value: String,
}

struct Record {
    path: PathBuf,
    originals: Vec<Original>,
    /// Keeps a second run from recording the first one's values as the originals.
    _lock: File,
}

impl Record {
    fn open(host: &Host) -> Result<Self> {
        let path = host.locate(UNDO_RECORD);
        let directory = path.parent().expect("the record is in a directory");
        let lock = fs::create_dir_all(directory)
            .and_then(|()| File::create(directory.join("lock")))
            .and_then(|file| file.lock().map(|()| file))
            .with_context(|| {
                format!("changed nothing: cannot write in {directory:?}; run as root")
            })?;
        let originals = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        let originals = originals.with_context(|| {
            format!("changed nothing: cannot read {path:?}; mend or remove it, or reboot")
        })?;
        Ok(Self { path, originals, _lock: lock })
    }

    fn save(&self) -> Result<()> {
        let draft = self.path.with_extension("new");
        let saved = fs::write(&draft, serde_json::to_string_pretty(&self.originals)? + "\n");
        saved
            .and_then(|()| fs::rename(&draft, &self.path))
            .with_context(|| format!("cannot write {:?}", self.path))
    }
}

fn write(host: &Host, path: &Path, from: &str, to: &str) -> Step {
    let error = host.set(path, to).err().map(|error| error.to_string());
    Step { path: path.into(), from: from.into(), to: to.into(), error }
}

/// Takes each change as its file, its value and the one wanted. One that fails stops no other.
pub fn apply(host: &Host, changes: &[(&Path, &str, &str)]) -> Result<Vec<Step>> {
    let mut record = Record::open(host)?;
    let mut steps = Vec::new();
    for &(path, current, wanted) in changes {
        // After a second profile, an undo still leads back to before the first.
        let is_new = record.originals.iter().all(|original| original.path != path);
        if is_new {
            record.originals.push(Original { path: path.into(), value: current.into() });
            record.save()?;
        }
        let step = write(host, path, current, wanted);
        if is_new && step.error.is_some() && host.value(path).is_ok_and(|now| now == current) {
            record.originals.pop();
            record.save()?;
        }
        steps.push(step);
    }
    Ok(steps)
}

/// What cannot be restored stays in the record, for another try.
pub fn undo(host: &Host) -> Result<Vec<Step>> {
    let mut record = Record::open(host)?;
    let (mut steps, mut left) = (Vec::new(), Vec::new());
    for original in record.originals.drain(..).rev() {
        let current = match host.value(&original.path) {
            // Its device has gone, and the change with it.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            current => current.unwrap_or_default(),
        };
        let step = write(host, &original.path, &current, &original.value);
        if step.error.is_some() {
            left.insert(0, original);
        }
        steps.push(step);
    }
    record.originals = left;
    record.save()?;
    Ok(steps)
}
