//! Sends what was read through the page cache from the cache's own pages, without a copy.
//!
//! `sendfile` would not do, since the kernel may drop a page after its batches were checked and
//! read it again from a failing disk. So a read first splices its pages into a pipe, which pins
//! them, and takes its bytes from those same pages with `tee`. A socket that is later given those
//! bytes finds the pipe by their address, and splices from there. Whatever has no pipe is copied.
//!
//! Cutting a file short zeroes the rest of the folio at the cut, pinned or not. So whoever cuts a
//! segment first makes sure that no such folio is in the file.

use std::fs;
use std::io::{self, IoSlice, PipeReader, PipeWriter, Read};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};

use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice, tee};

use super::descriptors_max;
use super::file_systems::{has_direct_io, is_ext4_or_xfs};
use crate::log::Mode;

/// The largest pipe that Linux gives a user by default.
pub const PIPE_BYTES: usize = 1 << 20;
/// A smaller read is not worth the further system calls.
pub const READ_BYTES_MIN: usize = 192 << 10;
/// Less than this is copied, which also keeps small replies from searching the slots.
const SEND_BYTES_MIN: usize = 32 << 10;
/// A pipe with more than this left in it is closed, and not emptied for another read.
const DRAINED_BYTES_MAX: usize = 64 << 10;
const SLOTS_MAX: usize = 512;
/// A slot takes two descriptors.
const DESCRIPTORS_DIVISOR: u64 = 64;

/// The whole node shares them, since one shard may read what another sends. No shard waits for one.
static SLOTS: LazyLock<Vec<Slot>> = LazyLock::new(|| {
    // Past this many pages, all the user's programs get very small pipes. Zero means no limit.
    let limit = fs::read_to_string("/proc/sys/fs/pipe-user-pages-soft").unwrap_or_default();
    let pages = limit.trim().parse().unwrap_or(16_384_usize);
    let allowed = pages / 4 * 3 / (PIPE_BYTES / rustix::param::page_size());
    let count = if pages == 0 { SLOTS_MAX } else { allowed.min(SLOTS_MAX) };
    (0..(descriptors_max() / DESCRIPTORS_DIVISOR).min(count as u64))
        .map(|_| Slot::default())
        .collect()
});
/// How many slots are taken.
static LEASES: AtomicUsize = AtomicUsize::new(0);
/// How many [`Pinning`]s there are. Without one, no empty pipe is kept.
static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
struct Slot {
    is_taken: AtomicBool,
    /// The pipe's first addresses, so that a search locks no other slot.
    start: AtomicUsize,
    end: AtomicUsize,
    /// How often it has been freed. It changes only while `pipe` is locked.
    releases: AtomicUsize,
    pipe: Mutex<Option<Pipe>>,
}

impl Slot {
    /// A pipe that `is_accounted_for` holds only what `Pipe::unsent` says, and so can be used again.
    fn release(&self, mut pipe: MutexGuard<'_, Option<Pipe>>, is_accounted_for: bool) {
        let is_wanted = is_accounted_for && OPEN_FILES.load(Ordering::Relaxed) > 0;
        pipe.take_if(|pipe| {
            let is_kept = is_wanted && pipe.unsent.len() <= DRAINED_BYTES_MAX;
            !is_kept || pipe.skip_to(pipe.unsent.end).is_err()
        });
        pipe.iter_mut().for_each(|pipe| pipe.unsent = 0..0);
        self.end.store(0, Ordering::Relaxed);
        self.releases.fetch_add(1, Ordering::Relaxed);
        self.is_taken.store(false, Ordering::Release);
        LEASES.fetch_sub(1, Ordering::Relaxed);
    }
}

struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
    /// The addresses of the bytes that it has the pages of.
    unsent: Range<usize>,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        fcntl_setpipe_size(&writer, PIPE_BYTES)?;
        Ok(Self { reader, writer, unsent: 0..0 })
    }

    fn skip_to(&mut self, address: usize) -> io::Result<()> {
        let mut skipped = (&self.reader).take((address - self.unsent.start) as u64);
        while skipped.limit() > 0 {
            self.unsent.start += skipped.read(&mut [0; 16 << 10])?;
        }
        Ok(())
    }
}

/// Shows that a file's pages may be pinned.
pub struct Pinning(());

impl Pinning {
    /// Other file systems are not known to drop a pinned folio from the file at a direct write.
    pub fn of(file: &fs::File, mode: Mode) -> Option<Self> {
        let is_possible =
            matches!(mode, Mode::CachedRead { .. }) && is_ext4_or_xfs(file) && has_direct_io(file);
        is_possible.then(|| {
            OPEN_FILES.fetch_add(1, Ordering::Relaxed);
            Self(())
        })
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        if OPEN_FILES.fetch_sub(1, Ordering::Relaxed) == 1 {
            SLOTS.iter().filter_map(Lease::of).for_each(drop);
        }
    }
}

/// The use of one slot's pipe, until that has been sent or the lease is dropped.
pub struct Lease {
    slot: &'static Slot,
    /// The slot's count when it was taken.
    releases: usize,
    is_accounted_for: bool,
}

impl Lease {
    fn of(slot: &'static Slot) -> Option<Self> {
        let is_taken = &slot.is_taken;
        (!is_taken.load(Ordering::Relaxed) && !is_taken.swap(true, Ordering::Acquire)).then(|| {
            LEASES.fetch_add(1, Ordering::Relaxed);
            Self { slot, releases: slot.releases.load(Ordering::Relaxed), is_accounted_for: true }
        })
    }

    /// An empty pipe, if there is one to be had and another is left for [`Self::copy_out`].
    pub fn take() -> Option<Self> {
        (LEASES.load(Ordering::Relaxed) + 1 < SLOTS.len()).then(Self::take_any)?
    }

    fn take_any() -> Option<Self> {
        let mut lease = SLOTS.iter().find_map(Self::of)?;
        let mut pipe = lease.pipe();
        if pipe.is_none() {
            *pipe = Some(Pipe::new().ok()?);
        }
        lease.is_accounted_for = false;
        Some(lease)
    }

    fn pipe(&self) -> MutexGuard<'static, Option<Pipe>> {
        self.slot.pipe.lock().expect("a panic ends the process")
    }

    /// The end to splice into. It stays open until [`Self::copy_out`], or the lease is dropped.
    pub fn writer(&self) -> RawFd {
        self.pipe().as_ref().expect("a lease has a pipe").writer.as_raw_fd()
    }

    /// Fills all of `into` from the pipe, which holds just as much and keeps it.
    ///
    /// # Safety
    ///
    /// The memory must neither change nor be freed until the lease is dropped.
    pub unsafe fn copy_out(&mut self, into: &mut [MaybeUninit<u8>]) -> Option<()> {
        let (mut spare, len) = (Self::take_any()?, into.len());
        let (mut own, other) = (self.pipe(), spare.pipe());
        let (own, other) = (own.as_mut()?, other.as_ref()?);
        let teed = tee(&own.reader, &other.writer, len, SpliceFlags::NONBLOCK).ok()?;
        (teed == len && rustix::io::read(&other.reader, &mut *into).ok()?.0.len() == len)
            .then_some(())?;
        own.unsent = into.as_ptr().addr()..into.as_ptr().addr() + len;
        self.slot.start.store(own.unsent.start, Ordering::Relaxed);
        self.slot.end.store(own.unsent.end, Ordering::Relaxed);
        (self.is_accounted_for, spare.is_accounted_for) = (true, true);
        Some(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let is_own = || self.slot.releases.load(Ordering::Relaxed) == self.releases;
        // The slot's next holder may be copying under its lock, so that is not waited for.
        if let Some(pipe) = is_own().then(|| self.pipe()).filter(|_| is_own()) {
            self.slot.release(pipe, self.is_accounted_for);
        }
    }
}

/// A pipe that holds the start of a slice.
pub struct Pinned {
    slot: &'static Slot,
    pipe: MutexGuard<'static, Option<Pipe>>,
    wanted: Range<usize>,
}

impl Pinned {
    /// The first of the slices that can be spliced, and its place among them.
    #[inline]
    pub fn find(slices: &[IoSlice<'_>]) -> Option<(usize, Self)> {
        let large = slices.iter().enumerate().filter(|(_, slice)| slice.len() >= SEND_BYTES_MIN);
        large
            .take_while(|_| LEASES.load(Ordering::Relaxed) > 0)
            .find_map(|(place, slice)| Some((place, Self::of(slice)?)))
    }

    fn of(slice: &[u8]) -> Option<Self> {
        let wanted = slice.as_ptr().addr()..slice.as_ptr().addr() + slice.len();
        let slot = SLOTS.iter().find(|Slot { start, end, .. }| {
            (start.load(Ordering::Relaxed)..end.load(Ordering::Relaxed)).contains(&wanted.start)
        })?;
        let pipe = slot.pipe.try_lock().ok()?;
        pipe.as_ref()?.unsent.contains(&wanted.start).then_some(Self { slot, pipe, wanted })
    }

    /// The socket must be in non-blocking mode.
    pub fn send(mut self, socket: &TcpStream) -> io::Result<usize> {
        let pipe = self.pipe.as_mut().expect("it was found there");
        pipe.skip_to(self.wanted.start)?;
        let len = self.wanted.len().min(pipe.unsent.len());
        let sent = splice(&pipe.reader, None, socket, None, len, SpliceFlags::NONBLOCK)?;
        pipe.unsent.start += sent;
        // The bytes may be kept for other consumers, who have no use for an empty pipe.
        if sent == len && pipe.unsent.len() < SEND_BYTES_MIN {
            self.slot.release(self.pipe, true);
        }
        Ok(sent)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::net::TcpListener;
    use std::os::unix::fs::FileExt;

    use bytes::Bytes;

    use super::*;
    use crate::runtime::linux::read_buffer::ReadBuffer;
    use crate::runtime::linux::socket;

    pub const FILE_BYTES: usize = 2 * PIPE_BYTES;

    /// A file in the page cache, and all of it as a read returns it.
    pub fn pinned_file() -> (fs::File, Bytes) {
        let (file, mut contents) = (tempfile::tempfile().unwrap(), vec![0; FILE_BYTES]);
        fastrand::fill(&mut contents);
        file.write_all_at(&contents, 0).unwrap();
        file.sync_data().unwrap();
        let mut buffer = ReadBuffer::new(0, FILE_BYTES);
        buffer.splice_from(&file);
        let bytes = buffer.into_bytes();
        assert!(bytes == contents);
        (file, bytes)
    }

    /// What arrives at the other end of a socket.
    pub fn sent(parts: &[&[u8]]) -> Vec<u8> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut receiver, mut received) = (listener.accept().unwrap().0, Vec::new());
        sender.set_nonblocking(true).unwrap();
        let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut slices = &mut slices[..];
        while !slices.is_empty() {
            let count = socket::send(&sender, slices).map_or(0, Result::unwrap);
            (&mut receiver).take(count as u64).read_to_end(&mut received).unwrap();
            IoSlice::advance_slices(&mut slices, count);
        }
        received
    }

    #[test]
    fn any_part_of_a_read_arrives_as_it_was_read_in_any_order() {
        let (_file, bytes) = pinned_file();
        let ranges = [5000..300_000, 0..100_000, 900_001..1_500_000, 1_400_000..FILE_BYTES];
        let parts = ranges.map(|range| [&b"header"[..], &bytes[range]]).concat();
        assert!(sent(&parts) == parts.concat());
    }

    #[test]
    fn the_pages_are_sent_and_not_their_copy() {
        let (file, bytes) = pinned_file();
        file.write_all_at(&[!bytes[7]], 7).unwrap();
        assert_eq!(sent(&[&bytes])[7], !bytes[7]);
        assert!(sent(&[&bytes]) == bytes, "the pipes are empty now");
    }

    #[test]
    fn reads_that_are_kept_after_they_were_sent_take_no_pipes_from_later_ones() {
        let (file, mut kept) = (pinned_file().0, Vec::new());
        for _ in 0..=SLOTS.len() {
            let mut buffer = ReadBuffer::new(0, READ_BYTES_MIN);
            buffer.splice_from(&file);
            let bytes = buffer.into_bytes();
            assert_eq!(bytes.len(), READ_BYTES_MIN, "it has had a pipe");
            assert!(sent(&[&bytes]) == bytes);
            kept.push(bytes);
        }
    }

    #[test]
    fn a_lease_whose_pipe_was_sent_neither_waits_for_the_next_holder_nor_frees_its_pipe() {
        let slot: &Slot = Box::leak(Box::default());
        let sent = Lease::of(slot).unwrap();
        slot.release(sent.pipe(), true);
        let next = Lease::of(slot).unwrap();
        let copying = next.pipe();
        let dropping = std::thread::spawn(move || drop(sent));
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(30);
        while !dropping.is_finished() {
            assert!(std::time::Instant::now() < deadline, "it waits for the lock");
            std::thread::yield_now();
        }
        drop(copying);
        assert!(Lease::of(slot).is_none());
        drop(next);
        assert!(Lease::of(slot).is_some());
    }

    #[test]
    fn threads_that_send_and_drop_each_others_reads_never_get_other_bytes() {
        let (file, contents) = pinned_file();
        let kept = Mutex::new(std::collections::VecDeque::new());
        let read_and_send = || {
            let at = fastrand::usize(..FILE_BYTES - 2 * READ_BYTES_MIN);
            let mut buffer = ReadBuffer::new(at as u64, READ_BYTES_MIN);
            buffer.splice_from(&file);
            let mut kept = kept.lock().unwrap();
            kept.push_back((at, buffer.into_bytes()));
            let (at, bytes) = kept[fastrand::usize(..kept.len())].clone();
            let oldest = (kept.len() > 4).then(|| kept.pop_front());
            drop((kept, oldest));
            assert!(sent(&[&bytes]) == contents[at..at + bytes.len()]);
        };
        std::thread::scope(|scope| {
            (0..3).for_each(|_| drop(scope.spawn(|| (0..100).for_each(|_| read_and_send()))));
        });
    }

    #[test]
    fn a_file_that_is_dropped_from_the_cache_and_replaced_changes_nothing() {
        let (file, bytes) = pinned_file();
        file.set_len(0).unwrap();
        file.write_all_at(&vec![0; FILE_BYTES], 0).unwrap();
        assert!(sent(&[&bytes]) == bytes);
    }
}
