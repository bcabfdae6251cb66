//! Makes a coordinator from its partition's log.

use std::ops::ControlFlow;
use std::time::Instant;

use kafka_protocol::protocol::StrBytes;

use super::Host;
use super::classic::Group;
use super::coordinator::{Coordinator, Groups};
use super::damage::Unknown;
use super::offsets::Offsets;
use super::records::{self, Entry};
use crate::config::GroupConfig;
use crate::wire::batch;
use crate::wire::correction::{Salvaged, salvage};
use crate::wire::records::{RecordsError, for_each_record};

#[derive(Default)]
pub struct Loader {
    groups: Groups,
    offsets: Offsets,
    /// Records of other kinds of group, or in formats that are not known.
    pub skipped: usize,
}

impl Loader {
    /// Takes whole batches, in the log's order.
    pub fn replay(&mut self, bytes: &[u8]) -> Result<(), RecordsError> {
        self.visit_entries(bytes, Self::apply)
    }

    /// Takes, in its place in the log's order, a part that is damaged. `bytes` are what the file
    /// has there, if they can be read.
    pub fn replay_damaged(&mut self, bytes: Option<&[u8]>) {
        let replay = |batch: Salvaged| match batch {
            Salvaged::Intact(batch) => self.replay(&batch).is_ok(),
            // A correction could be wrong, so it only tells which offsets to withhold.
            Salvaged::Corrected(batch) => self.visit_entries(&batch, Self::withhold).is_ok(),
        };
        let batches = bytes.filter(|bytes| !bytes.is_empty()).and_then(salvage);
        if !batches.is_some_and(|batches| batches.into_iter().all(replay)) {
            self.offsets.unknown = Unknown::everything();
        }
    }

    fn visit_entries(
        &mut self,
        bytes: &[u8],
        visit: fn(&mut Self, Entry),
    ) -> Result<(), RecordsError> {
        for (_, batch) in batch::batches(bytes).filter(|(header, _)| !header.is_control()) {
            for_each_record(batch, |record| {
                match record.key.and_then(|key| records::decode(key, record.value)) {
                    Some(entry) => visit(self, entry),
                    None => self.skipped += 1,
                }
                ControlFlow::Continue(())
            })?;
        }
        Ok(())
    }

    fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Group(group) => self.groups.insert(*group),
            Entry::GroupDeleted(id) => self.groups.remove(&id),
            Entry::Offset(id, change) => {
                if change.1.is_some() && !self.groups.contains(&id) {
                    self.groups.insert(Group { id: id.clone(), ..Group::default() });
                }
                // The group's own copy of its id, so that its offsets share one.
                let id = self.groups.get(&id).map_or(id, |group| group.id.clone());
                self.offsets.on_appended(0, &id, vec![change]);
                self.offsets.pop_replicated(0);
            }
        }
    }

    /// A lost record of a group's members needs nothing: they are told to join again.
    fn withhold(&mut self, entry: Entry) {
        if let Entry::Offset(id, (partition, _)) = entry {
            self.offsets.unknown.set(&id, &partition, true);
        }
    }

    /// All that was replayed must be replicated by now. Every member gets a fresh session.
    pub fn finish(
        self,
        config: GroupConfig,
        now: Instant,
        now_ms: i64,
        host: &mut dyn Host,
    ) -> Coordinator {
        let Self { groups, offsets, .. } = self;
        let with_members = groups.starting_at(&StrBytes::new()).filter(|it| !it.members.is_empty());
        let ids: Vec<_> = with_members.map(|group| group.id.clone()).collect();
        let mut coordinator = Coordinator::new(config, groups, offsets, now);
        let mut turn = coordinator.turn(now, now_ms, host);
        for id in &ids {
            turn.with_group(id, |group, env| {
                group.ids_of(|_| true).iter().for_each(|id| group.renew_session(id, now));
                if group.members.len() > env.config.max_size {
                    group.rebalance(env, "it is larger than group.max.size");
                }
            });
        }
        coordinator
    }
}
