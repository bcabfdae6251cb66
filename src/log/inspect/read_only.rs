//! A disk on which recovery's readers run without io_uring, and can change nothing.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::{fs, io};

use bytes::Bytes;

use crate::log::disk::{Disk, File, Io, Mode};

pub(super) struct ReadOnlyDisk;

struct ReadOnlyFile(fs::File);

fn done<T: 'static>(outcome: io::Result<T>) -> Io<T> {
    Box::pin(std::future::ready(outcome))
}

fn refused<T: 'static>() -> Io<T> {
    done(Err(io::ErrorKind::ReadOnlyFilesystem.into()))
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {path:?}: {error}"))
}

/// Fills `buffer` as far as the file goes, and returns how far that is.
pub(super) fn read_up_to(file: &fs::File, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let len = file.metadata()?.len().saturating_sub(position).min(buffer.len() as u64) as usize;
    file.read_exact_at(&mut buffer[..len], position).map(|()| len)
}

impl Disk for ReadOnlyDisk {
    fn open(&self, path: &Path, mode: Mode) -> Io<Rc<dyn File>> {
        if mode.writes() {
            return refused();
        }
        let file = fs::File::open(path).map_err(|error| at(path, error));
        done(file.map(|file| Rc::new(ReadOnlyFile(file)) as _))
    }

    fn list(&self, path: &Path) -> Io<Vec<(String, u64)>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len()))
        };
        let entries = fs::read_dir(path).and_then(|entries| entries.map(describe).collect());
        done(entries.map_err(|error| at(path, error)))
    }

    fn create_dir(&self, _: &Path) -> Io<()> {
        refused()
    }

    fn remove(&self, _: &Path) -> Io<()> {
        refused()
    }

    fn rename(&self, _: &Path, _: &Path) -> Io<()> {
        refused()
    }

    fn sync_dir(&self, _: &Path) -> Io<()> {
        refused()
    }
}

impl File for ReadOnlyFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        let mut bytes = vec![0; len];
        let read = read_up_to(&self.0, position, &mut bytes);
        done(read.map(|len| Bytes::from(bytes).slice(..len)))
    }

    fn write(self: Rc<Self>, _: u64, _: usize, _: &mut dyn FnMut(&mut [u8])) -> Io<()> {
        refused()
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        refused()
    }

    fn set_len(self: Rc<Self>, _: u64) -> Io<()> {
        refused()
    }
}
