//! A ring beside glommio's, for a shard's sockets, timers, reads and writes.
//!
//! glommio starts what was asked of it only once every task has had its turn, and the disk idles
//! meanwhile. It also uses only buffers of its own, which cannot leave their thread. This ring
//! can start a call at once, and works on any memory. The [poller](super::poller) waits for it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_channel::oneshot;
use glommio::io::DmaBuffer;
use io_uring::types::{Fd, FsyncFlags, Timespec};
use io_uring::{IoUring, opcode, squeue};
use slab::Slab;

use super::helper_threads::HelperThreads;
use crate::runtime::linux::disk::WRITE_BACK;
use crate::runtime::linux::read_buffer::ReadBuffer;
use crate::runtime::linux::resubmit::{after, until_done, write_all};
use crate::runtime::linux::write_layout::WriteLayout;

/// Before Linux 5.12 a ring has no more workers than entries, and they count as locked memory.
const ENTRIES: u32 = 128;
/// The kernel keeps any further completions in its overflow list.
const COMPLETIONS_MAX: u32 = 1024;
/// A write of this size shows that the shard is busy, and that its turn may be long.
const BUSY_WRITE_BYTES: usize = 64 << 10;
/// Names an entry whose completion is of no interest.
const IGNORED: u64 = u64::MAX;

enum Call {
    Disk {
        reply: oneshot::Sender<i32>,
        is_read: bool,
        /// What the kernel uses until the call completes, even if its caller has gone.
        _resources: Rc<dyn Any>,
    },
    Alarm {
        at: Instant,
        _resources: Box<Timespec>,
    },
    Watched(Option<Waker>),
    /// The poll has completed, and its [`Watch`] has not seen that yet.
    Ready(i32),
    /// Its [`Watch`] was dropped, and the kernel has not completed the cancellation yet.
    Abandoned,
}

pub struct Ring {
    pub(super) helpers: HelperThreads,
    ring: RefCell<IoUring>,
    calls: RefCell<Slab<Call>>,
    disk_calls: Cell<usize>,
    /// The reads among those. They hold up no commit for long, so the disk still counts as idle.
    reads: Cell<usize>,
    /// When the alarms in the kernel ring, the earliest last.
    alarms: RefCell<Vec<Instant>>,
    /// The keys and results of the watches that have fired. They count only from the next turn on,
    /// or this one might never end.
    fired: RefCell<Vec<(usize, i32)>>,
    /// Something has completed since [`Self::wake_ready`].
    has_completions: Cell<bool>,
    pub(super) has_several_disks: Cell<bool>,
}

/// Waits for a descriptor to become readable, or writable.
pub(super) struct Watch {
    ring: Rc<Ring>,
    events: u32,
    call: Option<usize>,
    /// The peer will send no more. From then on the kernel ends every wait at once.
    pub has_seen_end: bool,
}

impl Ring {
    pub fn new(helpers: HelperThreads) -> io::Result<Self> {
        let mut plain = IoUring::builder();
        plain.setup_cqsize(COMPLETIONS_MAX);
        // A busy shard makes a system call every few microseconds, and so needs no interrupt for
        // each completion. Linux can leave that out from 5.19 on.
        let cooperative = plain.clone().setup_coop_taskrun().build(ENTRIES);
        let ring = cooperative.or_else(|_| plain.build(ENTRIES))?.into();
        let (calls, disk_calls, reads, alarms, fired, has_completions, has_several_disks) =
            Default::default();
        Ok(Self {
            helpers,
            ring,
            calls,
            disk_calls,
            reads,
            alarms,
            fired,
            has_completions,
            has_several_disks,
        })
    }

    /// For a shard with several disks, of which one may hang. Adds `count` to the limit on the kernel's
    /// threads for calls on files, which it can from Linux 5.15 on.
    pub fn keep_disks_apart(&self, count: u32) {
        self.has_several_disks.set(true);
        let (ring, mut limits) = (self.ring.borrow(), [0; 2]);
        // Zeroes only ask for the limits.
        if ring.submitter().register_iowq_max_workers(&mut limits).is_ok() {
            let _ = ring.submitter().register_iowq_max_workers(&mut [limits[0] + count, 0]);
        }
    }

    /// Hands over what is queued, and sleeps until `completions` are there. It may return early.
    pub fn enter(&self, completions: usize) {
        use ErrorKind::{Interrupted, OutOfMemory, ResourceBusy, WouldBlock};
        if let Err(error) = self.ring.borrow().submit_and_wait(completions) {
            let passes = [Interrupted, OutOfMemory, ResourceBusy, WouldBlock];
            assert!(passes.contains(&error.kind()), "io_uring takes no more work: {error}");
        }
    }

    /// An entry cannot be taken back, so this goes on until the kernel has them all.
    pub fn submit(&self) {
        let has_queued = || !self.ring.borrow_mut().submission().is_empty();
        while has_queued() {
            self.enter(0);
            if has_queued() {
                self.reap();
                std::thread::yield_now();
            }
        }
    }

    /// Whether [`Self::wake_ready`] has anything to do.
    pub fn has_completions(&self) -> bool {
        self.has_completions.get() || !self.ring.borrow_mut().completion().is_empty()
    }

    /// Wakes those who wait for the disk, and then those who wait for sockets.
    pub fn wake_ready(&self) {
        self.reap();
        self.has_completions.set(false);
        let mut calls = self.calls.borrow_mut();
        for (key, result) in self.fired.borrow_mut().drain(..) {
            match std::mem::replace(&mut calls[key], Call::Ready(result)) {
                Call::Watched(waker) => waker.into_iter().for_each(Waker::wake),
                _ => drop(calls.remove(key)),
            }
        }
    }

    pub fn is_disk_idle(&self) -> bool {
        self.disk_calls.get() == self.reads.get()
    }

    /// Wakes those whose calls to the disk have completed, and returns whether there were any.
    pub fn reap_disk(&self) -> bool {
        let before = self.disk_calls.get();
        if before > 0 {
            self.reap();
        }
        self.disk_calls.get() < before
    }

    fn reap(&self) {
        let mut ring = self.ring.borrow_mut();
        loop {
            for completion in ring.completion().filter(|it| it.user_data() != IGNORED) {
                self.complete(completion.user_data() as usize, completion.result());
            }
            if !ring.submission().cq_overflow() {
                break;
            }
            // It hands over the completions that did not fit.
            let _ = ring.submit();
        }
    }

    fn complete(&self, key: usize, result: i32) {
        self.has_completions.set(true);
        let mut calls = self.calls.borrow_mut();
        if let Call::Watched(_) = calls[key] {
            return self.fired.borrow_mut().push((key, result));
        }
        match calls.remove(key) {
            Call::Disk { reply, is_read, .. } => {
                self.reads.update(|reads| reads - usize::from(is_read));
                self.disk_calls.set(self.disk_calls.get() - 1);
                let _ = reply.send(result);
            }
            Call::Alarm { at, .. } => self.alarms.borrow_mut().retain(|&other| other != at),
            Call::Watched(_) | Call::Ready(_) | Call::Abandoned => {}
        }
    }

    /// Makes sure that something completes by `at`. An alarm that is no longer needed is left to
    /// ring, which costs less than setting a timer for each sleep.
    pub fn set_alarm(&self, at: Instant) {
        if self.alarms.borrow().last().is_some_and(|&earliest| earliest <= at) {
            return;
        }
        self.alarms.borrow_mut().push(at);
        let delay = Box::new(Timespec::from(at.saturating_duration_since(Instant::now())));
        let entry = opcode::Timeout::new(&raw const *delay).build();
        // SAFETY: the call keeps the delay, which is on the heap.
        unsafe { self.queue(entry, Some(Call::Alarm { at, _resources: delay })) };
    }

    /// A lone small write waits for the end of the turn, so that followers get its records first.
    pub async fn write(
        &self,
        file: Rc<impl AsRawFd + 'static>,
        position: u64,
        layout: WriteLayout<DmaBuffer>,
    ) -> io::Result<()> {
        let may_wait = layout.len() < BUSY_WRITE_BYTES && self.is_disk_idle();
        let layout = Rc::new(layout);
        write_all(layout.len(), async |done| {
            let (fd, vectors) = (Fd(file.as_raw_fd()), after(done, layout.vectors()));
            let write = opcode::Writev::new(fd, vectors.as_ptr(), vectors.len() as u32);
            let (write, resources) =
                (write.offset(position + done as u64), (file.clone(), vectors, layout.clone()));
            // SAFETY: the vectors and the bytes that they name are on the heap, and the call keeps them.
            unsafe { self.call(write.build(), resources, may_wait) }.await
        })
        .await
    }

    /// Hands the dirty pages of a range to the device, and waits until it has them.
    pub async fn write_back(
        &self,
        file: Rc<impl AsRawFd + 'static>,
        position: u64,
        len: usize,
    ) -> io::Result<()> {
        let call = opcode::SyncFileRange::new(Fd(file.as_raw_fd()), len as u32).offset(position);
        // SAFETY: it names no memory.
        unsafe { self.call(call.flags(WRITE_BACK).build(), file, false) }.await.map(drop)
    }

    /// Fills as much of `buffer` as it can through pipes. The read that follows meets any error.
    pub async fn splice(&self, file: Rc<impl AsRawFd + 'static>, buffer: &mut ReadBuffer) {
        while let Some((position, len, lease)) = buffer.next_splice() {
            let (from, to, lease) = (Fd(file.as_raw_fd()), Fd(lease.writer()), Rc::new(lease));
            let splice = opcode::Splice::new(from, position as i64, to, -1, len as u32).build();
            // SAFETY: it names no memory, and the call keeps both descriptors.
            let count = unsafe { self.call(splice, (file.clone(), lease.clone()), false) }.await;
            let spliced = Rc::into_inner(lease).zip(count.ok());
            if !spliced.is_some_and(|(lease, count)| buffer.note_spliced(lease, count)) {
                return;
            }
        }
    }

    pub async fn read(
        &self,
        file: Rc<impl AsRawFd + 'static>,
        buffer: ReadBuffer,
    ) -> io::Result<Bytes> {
        let (fd, buffer) = (Fd(file.as_raw_fd()), Rc::new(RefCell::new(buffer)));
        let next_read = || {
            let mut buffer = buffer.borrow_mut();
            let (position, into) = buffer.next_step()?;
            Some(
                opcode::Read::new(fd, into.as_mut_ptr().cast(), into.len() as u32).offset(position),
            )
        };
        while let Some(read) = next_read() {
            // SAFETY: the memory is on the heap, the call keeps it, and nothing else uses it.
            let count =
                unsafe { self.call(read.build(), (file.clone(), buffer.clone()), false) }.await?;
            // SAFETY: the kernel has written that many bytes.
            unsafe { buffer.borrow_mut().note_filled(count) };
        }
        Ok(buffer.take().into_bytes())
    }

    pub async fn sync(&self, file: Rc<impl AsRawFd + 'static>) -> io::Result<()> {
        let sync = opcode::Fsync::new(Fd(file.as_raw_fd())).flags(FsyncFlags::DATASYNC);
        // SAFETY: it names no memory.
        unsafe { self.call(sync.build(), file, false) }.await.map(drop)
    }

    pub async fn allocate(
        &self,
        file: Rc<impl AsRawFd + 'static>,
        bytes: Range<u64>,
    ) -> io::Result<()> {
        let allocate = opcode::Fallocate::new(Fd(file.as_raw_fd()), bytes.end - bytes.start);
        // SAFETY: it names no memory.
        unsafe { self.call(allocate.offset(bytes.start).build(), file, false) }.await.map(drop)
    }

    /// # Safety
    ///
    /// `resources` must keep the descriptor and the memory that `entry` names valid, wherever it moves.
    async unsafe fn call(
        &self,
        entry: squeue::Entry,
        resources: impl Any,
        may_wait: bool,
    ) -> io::Result<usize> {
        let resources: Rc<dyn Any> = Rc::new(resources);
        let is_read =
            [opcode::Read::CODE, opcode::Splice::CODE].contains(&(entry.get_opcode() as u8));
        until_done(async |is_repeat| {
            // A kernel thread may block, and so has no reason to refuse it again.
            let flags = if is_repeat { squeue::Flags::ASYNC } else { squeue::Flags::empty() };
            let (reply, result) = oneshot::channel();
            let call = Call::Disk { reply, is_read, _resources: resources.clone() };
            self.reads.update(|reads| reads + usize::from(is_read));
            self.disk_calls.set(self.disk_calls.get() + 1);
            // SAFETY: the call keeps `resources`.
            unsafe { self.queue(entry.clone().flags(flags), Some(call)) };
            if !may_wait {
                self.submit();
            }
            let result = result.await.expect("the ring outlives its callers");
            usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
        })
        .await
    }

    /// Returns the key of `call`, which is kept until the entry has completed.
    ///
    /// # Safety
    ///
    /// `call` must keep the memory that `entry` names valid.
    unsafe fn queue(&self, entry: squeue::Entry, call: Option<Call>) -> Option<usize> {
        if self.ring.borrow_mut().submission().is_full() {
            self.submit();
        }
        let key = call.map(|call| self.calls.borrow_mut().insert(call));
        let entry = entry.user_data(key.map_or(IGNORED, |key| key as u64));
        // SAFETY: the caller vouches for the memory.
        unsafe { self.ring.borrow_mut().submission().push(&entry) }.expect("there is room");
        key
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // The kernel may go on with them after the ring is closed.
        self.calls.get_mut().drain().for_each(std::mem::forget);
    }
}

impl Watch {
    pub fn for_reading(ring: &Rc<Ring>) -> Self {
        Self::new(ring, libc::POLLIN)
    }

    pub fn for_writing(ring: &Rc<Ring>) -> Self {
        Self::new(ring, libc::POLLOUT)
    }

    fn new(ring: &Rc<Ring>, events: libc::c_short) -> Self {
        Self { ring: ring.clone(), events: events as u32, call: None, has_seen_end: false }
    }

    /// The descriptor is not ready now, so [`Self::poll`] is to wait until it is, or has failed.
    pub fn arm(&mut self, descriptor: BorrowedFd<'_>) {
        assert!(self.call.is_none(), "a watch is armed only once it was ready");
        let entry = opcode::PollAdd::new(Fd(descriptor.as_raw_fd()), self.events).build();
        // SAFETY: it names no memory. If the descriptor is closed first, a poll does no harm.
        self.call = unsafe { self.ring.queue(entry, Some(Call::Watched(None))) };
    }

    pub fn poll(&mut self, cx: &Context<'_>) -> Poll<()> {
        let Some(key) = self.call else { return Poll::Ready(()) };
        let mut calls = self.ring.calls.borrow_mut();
        if let Call::Watched(waker) = &mut calls[key] {
            waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            return Poll::Pending;
        }
        if let Call::Ready(events @ 0..) = calls.remove(key) {
            self.has_seen_end |= events & i32::from(libc::POLLRDHUP) != 0;
        }
        self.call = None;
        Poll::Ready(())
    }

    /// Wakes the task once the descriptor, which is not ready now, is.
    pub fn wait(&mut self, cx: &Context<'_>, descriptor: BorrowedFd<'_>) {
        while self.poll(cx).is_ready() {
            self.arm(descriptor);
        }
    }

    /// Makes `attempt`, which must not block, unless the descriptor is known not to be ready.
    pub fn poll_with<T>(
        &mut self,
        cx: &Context<'_>,
        descriptor: BorrowedFd<'_>,
        attempt: impl FnOnce() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        ready!(self.poll(cx));
        match attempt() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.wait(cx, descriptor);
                Poll::Pending
            }
            outcome => Poll::Ready(outcome),
        }
    }
}

impl Drop for Watch {
    /// The kernel keeps a socket open for as long as it is watched.
    fn drop(&mut self) {
        let Some(key) = self.call else { return };
        let call = std::mem::replace(&mut self.ring.calls.borrow_mut()[key], Call::Abandoned);
        if let Call::Ready(_) = call {
            self.ring.calls.borrow_mut().remove(key);
            return;
        }
        // The key may be free again before the kernel reads this, but its next call comes later.
        // SAFETY: it names no memory.
        unsafe { self.ring.queue(opcode::AsyncCancel::new(key as u64).build(), None) };
    }
}
