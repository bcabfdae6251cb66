//! Times the write that every acknowledgement waits for.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::host::Host;

const BLOCK_BYTES: usize = 4096;
const WRITES_MAX: usize = 200;
const TIME_MAX: Duration = Duration::from_secs(1);

#[repr(align(4096))]
struct Blocks([u8; BLOCK_BYTES * 8]);

#[derive(Serialize)]
pub struct SyncTime {
    pub writes: usize,
    pub median_us: u64,
    pub slowest_us: u64,
}

/// Writes as a journal does: a block at a time, direct and synced, over blocks written before.
pub fn measure_sync(host: &Host, directory: &Path) -> io::Result<SyncTime> {
    let directory = host.locate(host.nearest_directory(directory));
    let file = nameless_file(&directory)?;
    let mut blocks = Box::new(Blocks([0; _]));
    for position in (0..WRITES_MAX * BLOCK_BYTES).step_by(blocks.0.len()) {
        file.write_all_at(&blocks.0, position as u64)?;
    }
    // Some storage skips a block of zeroes.
    fastrand::fill(&mut blocks.0);
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || (times.len() < WRITES_MAX && start.elapsed() < TIME_MAX) {
        let before = Instant::now();
        file.write_all_at(&blocks.0[..BLOCK_BYTES], (times.len() * BLOCK_BYTES) as u64)?;
        times.push(before.elapsed().as_micros() as u64);
    }
    times.sort_unstable();
    let writes = times.len();
    Ok(SyncTime { writes, median_us: times[writes / 2], slowest_us: times[writes - 1] })
}

/// An unlinked file, so that nothing is left behind however the process ends.
fn nameless_file(directory: &Path) -> io::Result<File> {
    let path = directory.join(format!(".corelane-tune-{:016x}", fastrand::u64(..)));
    let file =
        File::options().write(true).create_new(true).custom_flags(libc::O_DSYNC).open(&path)?;
    fs::remove_file(&path)?;
    // Not every file system has direct I/O, and the measurement is still of use.
    let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT);
    Ok(file)
}
