//! A shard's pool of journal files. They are recycled, since a sync into blocks that were written
//! before has no file system metadata to wait for.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

use super::disk::{BLOCK_BYTES, File, Mode, is_out_of_space};
use super::entry::Ticket;
use super::erasure::Contents;
use super::signal::Signal;
use super::storage::Storage;

pub(super) const ZEROING_STEP_BYTES: usize = 256 << 10;
/// Each commit waits for the zeroes that were written before it.
const ZEROING_STEP_BYTES_BUSY: usize = 32 << 10;
/// How many unused files a quiet shard keeps.
const QUIET_SPARES: usize = 2;

/// One file of the pool.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub number: u32,
    pub contents: Contents,
}

pub(super) struct OpenFile {
    /// As it was before this use.
    slot: Slot,
    /// The first entry of this use.
    first: Ticket,
    pub plain: Rc<dyn File>,
    pub through: Rc<dyn File>,
    pub position: u64,
    /// It was not zeroed to its end, so a full disk may refuse its writes.
    is_short: bool,
}

impl OpenFile {
    /// Some of those bytes may have been written.
    pub fn note_refused_write(&mut self, len: usize) {
        let contents = &mut self.slot.contents;
        *contents = contents.partly_overwritten(self.position + len as u64, self.first);
    }
}

pub(super) struct JournalFiles {
    pub file_bytes: u64,
    next: Option<OpenFile>,
    spare: Vec<Slot>,
    unused_slot: u32,
    /// Full files that a restart would replay, each with the ticket after its last entry.
    live: VecDeque<(Slot, Ticket)>,
    /// What the file in use may hold, and since when it is in use.
    in_use: Contents,
    pub switched_at: Instant,
    next_taken: Signal,
    next_ready: Signal,
    is_awaited: bool,
    /// How far the file in use is written.
    filled_bytes: u64,
    is_short: bool,
}

impl JournalFiles {
    pub fn new(spare: Vec<Slot>, file_bytes: u64, now: Instant) -> Self {
        Self {
            file_bytes,
            next: None,
            unused_slot: spare.iter().map(|slot| slot.number + 1).max().unwrap_or(0),
            spare,
            live: VecDeque::new(),
            in_use: Contents::default(),
            switched_at: now,
            next_taken: Signal::default(),
            next_ready: Signal::default(),
            is_awaited: false,
            filled_bytes: 0,
            is_short: true,
        }
    }

    pub fn live_bytes(&self) -> u64 {
        self.live.len() as u64 * self.file_bytes
    }

    pub fn has_next(&self) -> bool {
        self.next.is_some()
    }

    pub fn note_filled(&mut self, bytes: u64) {
        self.filled_bytes = bytes;
        if self.next.is_none() {
            self.next_taken.raise();
        }
    }

    pub fn close(&mut self, file: OpenFile, end: Ticket) {
        let contents = file.slot.contents.overwritten(file.position, file.first);
        self.live.push_back((Slot { contents, ..file.slot }, end));
    }

    /// Frees the files that hold no entry from `ticket` on.
    pub fn retire_below(&mut self, ticket: Ticket) {
        while let Some((slot, _)) = self.live.pop_front_if(|(_, end)| *end <= ticket) {
            self.spare.push(slot);
        }
    }

    pub fn add_spare(&mut self, slot: Slot) {
        self.spare.push(slot);
    }

    /// A spare file, or else the next one if it `may_take_next`.
    pub fn take_unused_with_entries_before(
        &mut self,
        ticket: Ticket,
        may_take_next: bool,
    ) -> Option<Slot> {
        if let Some(at) = self.spare.iter().rposition(|it| it.contents.has_any_before(ticket)) {
            return Some(self.spare.remove(at));
        }
        let next =
            self.next.take_if(|it| may_take_next && it.slot.contents.has_any_before(ticket))?;
        self.next_taken.raise();
        Some(next.slot)
    }

    pub fn spare_bytes_before(&self, ticket: Ticket) -> u64 {
        self.spare.iter().map(|it| it.contents.before(ticket)).map(|it| it.end - it.start).sum()
    }

    pub fn has_next_without_entries_before(&self, ticket: Ticket) -> bool {
        self.next.as_ref().is_some_and(|next| !next.slot.contents.has_any_before(ticket))
    }

    pub fn writes_to_a_file_with_entries_before(&self, ticket: Ticket) -> bool {
        self.in_use.has_any_before(ticket)
    }

    /// The ticket that a checkpoint must reach, for no full file to have an entry before `ticket`.
    pub fn checkpoint_that_frees_entries_before(&self, ticket: Ticket) -> Ticket {
        let holders = self.live.iter().filter(|(slot, _)| slot.contents.has_any_before(ticket));
        holders.map(|&(_, end)| end).fold(ticket, Ticket::max)
    }
}

impl Storage {
    pub(super) async fn next_journal_file(&self) -> OpenFile {
        std::future::poll_fn(|cx| {
            let mut files = self.files.borrow_mut();
            files.is_awaited = files.next.is_none();
            files.filled_bytes = 0;
            files.is_short = files.next.as_ref().is_none_or(|next| next.is_short);
            files.next_taken.raise();
            let Some(next) = files.next.take() else {
                files.next_ready.register(cx.waker());
                return Poll::Pending;
            };
            let store = self.store();
            let first = store.journal.issued;
            files.in_use = next.slot.contents.partly_overwritten(u64::MAX, first);
            files.switched_at = store.now;
            Poll::Ready(OpenFile { first, ..next })
        })
        .await
    }

    /// Keeps one file open and ready, so that a commit never waits for one.
    pub(super) async fn prepare_journal_files(&self) -> io::Result<()> {
        loop {
            let file = self.prepare_journal_file().await?;
            self.files.borrow_mut().next = Some(file);
            self.files.borrow_mut().next_ready.raise();
            std::future::poll_fn(|cx| {
                let mut files = self.files.borrow_mut();
                files.next_taken.register(cx.waker());
                if files.next.is_none() { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
        }
    }

    /// The next whose disk has room for a file, or else the one whose disk has the most.
    fn new_slot(&self) -> u32 {
        let (mut files, store) = (self.files.borrow_mut(), self.store());
        let room = |slot| store.space.room_in(self.layout.journal_root(self.shard, slot));
        let slots = (files.unused_slot..).take(self.layout.roots.len());
        let slot = slots.min_by_key(|&slot| files.file_bytes.saturating_sub(room(slot)));
        let slot = slot.expect("there are roots");
        files.unused_slot = slot + 1;
        slot
    }

    async fn prepare_journal_file(&self) -> io::Result<OpenFile> {
        let recycled = self.files.borrow_mut().spare.pop();
        let slot = recycled
            .unwrap_or_else(|| Slot { number: self.new_slot(), contents: Contents::default() });
        let path = self.layout.journal(self.shard, slot.number);
        let plain = self.with_room(|disk| disk.open(&path, Mode::Write)).await?;
        let through = self.patiently(|disk| disk.open(&path, Mode::WriteThrough)).await?;
        let mut is_short = false;
        if recycled.is_none() {
            is_short = self.zero(&plain).await? < self.files.borrow().file_bytes;
            plain.clone().sync().await?;
            let directory = self.layout.journals(self.layout.journal_root(self.shard, slot.number));
            self.patiently(|disk| disk.sync_dir(&directory)).await?;
        }
        Ok(OpenFile { slot, first: 0, plain, through, position: 0, is_short })
    }

    /// The next file is a short one's way out of a full disk, so then it cannot wait.
    fn may_zero_slowly(&self) -> bool {
        self.store().journal.is_busy() && !self.files.borrow().is_short
    }

    /// Returns how far it got. While commits go on, it only keeps well ahead of them.
    async fn zero(&self, file: &Rc<dyn File>) -> io::Result<u64> {
        let (file_bytes, mut position) = (self.files.borrow().file_bytes, 0);
        // A journal that outruns this has large commits, which gain little from it.
        while position < file_bytes && !self.files.borrow().is_awaited {
            let behind = (self.files.borrow().filled_bytes * 3 / 2).saturating_sub(position);
            let step = match self.may_zero_slowly() {
                true => (behind as usize).clamp(ZEROING_STEP_BYTES_BUSY, ZEROING_STEP_BYTES),
                false => ZEROING_STEP_BYTES,
            };
            let step = step.next_multiple_of(BLOCK_BYTES).min((file_bytes - position) as usize);
            match file.clone().write(position, step, &mut |zeroes| zeroes.fill(0)).await {
                Err(error) if is_out_of_space(&error) => self.await_room(&error).await,
                written => position += written.map(|()| step as u64)?,
            }
            let is_wanted = std::future::poll_fn(|cx| {
                let may_wait = self.may_zero_slowly();
                let mut files = self.files.borrow_mut();
                files.next_taken.register(cx.waker());
                let is_due = files.is_awaited || files.filled_bytes * 3 / 2 > position;
                if is_due || !may_wait { Poll::Ready(()) } else { Poll::Pending }
            });
            futures_lite::future::or(is_wanted, self.next_tick()).await;
        }
        Ok(position)
    }

    /// Gives back the space that a burst of writes took.
    pub(super) async fn remove_spare_journal_files(&self) -> io::Result<()> {
        let surplus = {
            let spare = &mut self.files.borrow_mut().spare;
            spare.split_off(spare.len().min(QUIET_SPARES))
        };
        for slot in surplus {
            self.disk.remove(&self.layout.journal(self.shard, slot.number)).await?;
        }
        Ok(())
    }
}
