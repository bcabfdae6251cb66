//! A ring beside glommio's, for the disk work of a busy shard.
//!
//! glommio starts what was asked of it only once every task has had its turn, and the disk idles
//! meanwhile. It also writes only from buffers of its own. This ring starts each call at once, and
//! writes from any memory. Its completions take a detour through an eventfd, so a lone small write is
//! better off without it.

use std::any::Any;
use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::rc::Rc;

use futures_channel::oneshot;
use glommio::io::BufferedFile;
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};
use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;

use super::outlay::Outlay;
use super::rings;

/// One is in use at a time, but before Linux 5.12 a ring has no more workers than entries.
const ENTRIES: u32 = 64;
/// Several times what the logs keep in flight. The kernel holds on to any more.
const COMPLETIONS_MAX: u32 = 256;

struct Call {
    reply: oneshot::Sender<i32>,
    /// What the kernel uses until the call completes, even if its caller has gone.
    _lent: Box<dyn Any>,
}

pub(super) struct DiskRing {
    ring: RefCell<IoUring>,
    calls: RefCell<Slab<Call>>,
    /// The eventfd, as something that glommio can wait for.
    bell: BufferedFile,
}

impl DiskRing {
    /// Calls complete only while [`Self::listen`] runs, or someone calls [`Self::reap`].
    pub fn new() -> io::Result<Self> {
        let mut plain = IoUring::builder();
        plain.setup_cqsize(COMPLETIONS_MAX);
        let ring = match rings::is_cooperative() {
            true => {
                plain.clone().setup_coop_taskrun().build(ENTRIES).or_else(|_| plain.build(ENTRIES))
            }
            false => plain.build(ENTRIES),
        }?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC)?;
        ring.submitter().register_eventfd(bell.as_raw_fd())?;
        // SAFETY: the descriptor is open, and its ownership passes to the file.
        let bell = unsafe { BufferedFile::from_raw_fd(bell.into_raw_fd()) };
        Ok(Self { ring: ring.into(), calls: RefCell::default(), bell })
    }

    /// Returns only if it cannot go on.
    pub async fn listen(&self) -> io::Result<()> {
        loop {
            self.bell.read_at(0, size_of::<u64>()).await?;
            self.reap();
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.calls.borrow().is_empty()
    }

    /// Wakes the callers whose calls have completed, and returns whether there were any.
    pub fn reap(&self) -> bool {
        let (mut ring, mut calls) = (self.ring.borrow_mut(), self.calls.borrow_mut());
        let before = calls.len();
        while !calls.is_empty() {
            for completion in ring.completion() {
                let call = calls.remove(completion.user_data() as usize);
                let _ = call.reply.send(completion.result());
            }
            if !ring.submission().cq_overflow() {
                break;
            }
            // It hands over the completions that did not fit.
            let _ = ring.submit();
        }
        calls.len() < before
    }

    /// Returns how many bytes it wrote.
    pub async fn write(
        &self,
        file: Rc<impl AsRawFd + 'static>,
        position: u64,
        outlay: Outlay,
    ) -> io::Result<usize> {
        let (fd, vectors) = (Fd(file.as_raw_fd()), outlay.vectors());
        let write = opcode::Writev::new(fd, vectors.as_ptr(), vectors.len() as u32);
        // SAFETY: the vectors and the bytes that they name are on the heap, and are lent.
        unsafe { self.call(write.offset(position).build(), (file, vectors, outlay)) }.await
    }

    pub async fn sync(&self, file: Rc<impl AsRawFd + 'static>) -> io::Result<()> {
        let sync = opcode::Fsync::new(Fd(file.as_raw_fd())).flags(FsyncFlags::DATASYNC);
        // SAFETY: it names no memory.
        unsafe { self.call(sync.build(), file) }.await.map(drop)
    }

    pub async fn allocate(
        &self,
        file: Rc<impl AsRawFd + 'static>,
        bytes: Range<u64>,
    ) -> io::Result<()> {
        let allocate = opcode::Fallocate::new(Fd(file.as_raw_fd()), bytes.end - bytes.start);
        // SAFETY: it names no memory.
        unsafe { self.call(allocate.offset(bytes.start).build(), file) }.await.map(drop)
    }

    /// # Safety
    ///
    /// `lent` must keep the descriptor and the memory that `entry` names valid, wherever it moves.
    async unsafe fn call(&self, entry: squeue::Entry, lent: impl Any) -> io::Result<usize> {
        let (reply, result) = oneshot::channel();
        let key = self.calls.borrow_mut().insert(Call { reply, _lent: Box::new(lent) });
        // SAFETY: `lent` is dropped only once the call has completed.
        unsafe { self.ring.borrow_mut().submission().push(&entry.user_data(key as u64)) }
            .expect("each entry is submitted before the next");
        self.submit();
        let result = result.await.expect("the ring outlives its callers");
        usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
    }

    /// An entry cannot be taken back, so this goes on until the kernel has it.
    fn submit(&self) {
        use ErrorKind::{Interrupted, OutOfMemory, ResourceBusy, WouldBlock};
        while !self.ring.borrow_mut().submission().is_empty() {
            let Err(error) = self.ring.borrow().submit() else { continue };
            let passes = [Interrupted, OutOfMemory, ResourceBusy, WouldBlock];
            assert!(passes.contains(&error.kind()), "io_uring takes no disk work: {error}");
            self.reap();
            std::thread::yield_now();
        }
    }
}

impl Drop for DiskRing {
    fn drop(&mut self) {
        // The kernel may go on with them after the ring is closed.
        self.calls.get_mut().drain().for_each(std::mem::forget);
    }
}
