//! A file that only holds space, to give back when another program has filled the disk.
//!
//! Half of it is given back while the node runs, so that flushes and deletions get through. The other half
//! is kept for a restart, which has to write before it can delete anything.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate, statvfs};

use crate::config::NodeConfig;
use crate::log::Disks;

const FILE_NAME: &str = "ballast";
const BYTES_MAX: u64 = 64 << 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct ReserveFile {
    disks: Arc<Disks>,
    root: usize,
    reserve: u64,
    whole_bytes: u64,
}

impl ReserveFile {
    /// One for each data directory that is online.
    pub fn all(config: &NodeConfig, disks: &Arc<Disks>) -> Vec<Self> {
        let reserve = config.log_dir_reserved_bytes;
        let whole_bytes = (reserve / 4).min(BYTES_MAX);
        let file = |root| Self { disks: disks.clone(), root, reserve, whole_bytes };
        disks.online_roots().map(file).collect()
    }

    /// Gives all of the file back if the disk is nearly full.
    pub fn make_room_to_start(&self) {
        self.resize(|free, held| if free < self.reserve / 2 { 0 } else { held });
    }

    /// Shrinks and restores the file as the free space changes. That takes a thread of its own,
    /// since the file system may be slow just when it is full.
    pub fn start_resizing(self) -> io::Result<()> {
        let watch = move || {
            while self.disks.is_online(self.root) {
                self.resize(|free, held| self.wanted_bytes(free, held));
                std::thread::sleep(CHECK_INTERVAL);
            }
        };
        std::thread::Builder::new().name("reserve-file".into()).spawn(watch).map(drop)
    }

    fn wanted_bytes(&self, free: u64, held: u64) -> u64 {
        let step = self.whole_bytes / 8;
        if free < step {
            held.saturating_sub(step).max(held.min(self.whole_bytes / 2))
        } else if free.saturating_add(held) >= self.reserve / 2 + self.whole_bytes {
            self.whole_bytes
        } else {
            held
        }
    }

    fn resize(&self, wanted: impl Fn(u64, u64) -> u64) {
        let directory = self.disks.path(self.root);
        let path = directory.join(FILE_NAME);
        let attempt = || -> io::Result<()> {
            let volume = statvfs(directory)?;
            let held = path.metadata().map_or(0, |file| file.len());
            let wanted = wanted(volume.f_bavail.saturating_mul(volume.f_frsize), held);
            if wanted == held {
                return Ok(());
            }
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            if wanted < held {
                return file.set_len(wanted);
            }
            Ok(fallocate(&file, FallocateFlags::empty(), 0, wanted)?)
        };
        // Not every file system can set space aside, and the node works without.
        if let Err(error) = attempt() {
            tracing::trace!("cannot resize {path:?}: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_goes_in_steps_and_all_returns_before_appends_resume() {
        let disks = Disks::at(&[], crate::log::Journals::Own).into();
        let file = ReserveFile { disks, root: 0, reserve: 320, whole_bytes: 80 };
        let wanted = |(free, held)| file.wanted_bytes(free, held);
        assert_eq!([(0, 80), (9, 45), (0, 40), (0, 0)].map(wanted), [70, 40, 40, 0]);
        assert_eq!([(10, 70), (199, 40), (200, 40), (240, 0)].map(wanted), [70, 40, 80, 80]);
    }
}
