//! Writes to a file from a thread that may block.

use std::os::fd::AsRawFd;
use std::{fs, io};

use futures_lite::future::block_on;

use super::disk::WRITE_BACK;
use super::resubmit::{after, until_done, write_all};
use super::write_layout::WriteLayout;
use crate::log::{BLOCK_BYTES, Mode};

/// Memory that starts at a block boundary, as direct I/O needs.
pub struct AlignedBuffer {
    memory: Vec<u8>,
    start: usize,
}

impl AlignedBuffer {
    pub fn zeroed(len: usize) -> Self {
        let mut memory = vec![0; len + BLOCK_BYTES];
        let start = memory.as_ptr().align_offset(BLOCK_BYTES);
        memory.truncate(start + len);
        Self { memory, start }
    }
}

impl AsMut<[u8]> for AlignedBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}

pub fn write(
    file: &fs::File,
    mode: Mode,
    position: u64,
    layout: &WriteLayout<AlignedBuffer>,
) -> io::Result<()> {
    write_at(file, position, layout)?;
    if mode == Mode::CachedWrite {
        uninterrupted(|| write_back(file, position, layout.len()))
    } else {
        Ok(())
    }
}

pub fn uninterrupted<T>(call: impl Fn() -> io::Result<T>) -> io::Result<T> {
    block_on(until_done(async |_| call()))
}

fn write_at(file: &fs::File, position: u64, layout: &WriteLayout<AlignedBuffer>) -> io::Result<()> {
    block_on(write_all(layout.len(), async |done| {
        let (vectors, at) = (after(done, layout.vectors()), position as i64 + done as i64);
        uninterrupted(|| {
            // SAFETY: `layout` keeps the memory that the vectors name, and the kernel only reads it.
            let written = unsafe {
                libc::pwritev(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as _, at)
            };
            usize::try_from(written).map_err(|_| io::Error::last_os_error())
        })
    }))
}

fn write_back(file: &fs::File, position: u64, len: usize) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call names no memory.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), position as _, len as _, WRITE_BACK) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
