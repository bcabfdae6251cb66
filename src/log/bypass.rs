//! Lets a large run go straight to its segment, so that it is written once and not twice.
//!
//! Its journal entry is *held*, and with it all later ones, until the segment has been synced. Then
//! the entry is replaced by one that has only the batches' headers. If the segment cannot be written
//! at once, the entry is let go as it was.

use std::collections::VecDeque;
use std::io;
use std::path::Path;

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::disk::is_out_of_descriptors;
use super::entry::{Entry, Ticket};
use super::layout::root_above;
use super::storage::Storage;
use super::store::{LogKey, Store};
use crate::ids::Offset;
use crate::wire::batch::batches;

/// Where a log stands with the bypass.
#[derive(Default)]
pub(super) struct Bypass {
    /// Its latest [`Entry::Bypass`].
    notice: Option<Ticket>,
    /// The runs whose entries are held, each with the notice that must be synced before it is written.
    held: VecDeque<(Ticket, Ticket)>,
    /// The segment whose name is known to be synced.
    pub named: Option<Offset>,
}

impl Bypass {
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn holds_any_through(&self, ticket: Ticket) -> bool {
        self.held.front().is_some_and(|&(run, _)| run <= ticket)
    }

    /// Runs below this may be written, when the journal is synced below `synced`.
    pub fn writable_below(&self, synced: Ticket) -> Ticket {
        let noticed = self.held.iter().take_while(|&&(_, notice)| notice < synced);
        noticed.last().map_or(synced, |&(run, _)| run + 1)
    }
}

impl Store {
    /// Records that were written only once.
    pub fn bypassed_bytes(&self) -> u64 {
        self.bypassed_bytes
    }

    /// Holds the next entry of the journal, which must be a run of this log.
    pub(super) fn hold_next_run(&mut self, key: LogKey) {
        let (log, known) = (self[key].state.identity.name, self[key].flushing.bypass.notice);
        // Replay must come across a notice, so one from before the last checkpoint is void.
        let notice = known.filter(|&ticket| ticket >= self.journal.replay_from);
        let notice = notice.unwrap_or_else(|| {
            self.journal.push(&Entry::Bypass { log }, Bytes::new(), None);
            self.journal.want_sync() - 1
        });
        let run = self.journal.hold_next();
        let bypass = &mut self[key].flushing.bypass;
        bypass.notice = Some(notice);
        bypass.held.push_back((run, notice));
        self.flush.make_urgent(key);
    }

    /// Sends the log's held runs through the journal after all.
    pub(super) fn release_held(&mut self, key: LogKey) {
        for (run, _) in std::mem::take(&mut self[key].flushing.bypass.held) {
            self.journal.release(run, None);
        }
    }

    /// The log's first `count` unflushed runs are synced in their segment.
    pub(super) fn place_held(&mut self, key: LogKey, count: usize) {
        for at in 0..count {
            let log = &mut self[key];
            let run = log.tail.unflushed().nth(at).expect("it was just written");
            if log.flushing.bypass.held.pop_front_if(|(held, _)| *held == run.ticket).is_none() {
                continue;
            }
            let mut headers = Vec::new();
            batches(&run.bytes).for_each(|(header, _)| headers.extend(header.as_bytes()));
            let entry = Entry::Placed {
                log: log.state.identity.name,
                segment: run.segment,
                position: run.position,
                high_watermark: log.state.high_watermark,
                headers,
                last_block: log.tail.block_ending(at + 1, run.position + run.bytes.len() as u64),
            };
            let (ticket, len) = (run.ticket, run.bytes.len());
            self.bypassed_bytes += len as u64;
            self.journal.release(ticket, Some(&entry));
        }
    }
}

impl Storage {
    /// Makes sure that a power loss keeps the segment's file. False if there is no descriptor for it.
    pub(super) async fn sync_name(
        &self,
        key: LogKey,
        directory: &Path,
        segment: Offset,
    ) -> io::Result<bool> {
        if self.store()[key].flushing.bypass.named == Some(segment) {
            return Ok(true);
        }
        for path in [directory, root_above(directory)] {
            match self.disk.sync_dir(path).await {
                Err(error) if is_out_of_descriptors(&error) => return Ok(false),
                synced => synced.map_err(io::Error::other)?,
            }
        }
        self.store()[key].flushing.bypass.named = Some(segment);
        Ok(true)
    }
}
