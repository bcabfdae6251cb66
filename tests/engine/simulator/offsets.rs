//! Checks that an acknowledged offset commit is never lost or moved back.
//!
//! Commits are ordered by the places of their records in `__consumer_offsets`, not by their
//! values: a request that its client has given up may still be carried out after a later one.

use std::cell::RefCell;

use corelane::coordinator::group::partition_for;
use corelane::ids::{LeaderEpoch, NodeId, OFFSETS_TOPIC, Offset, PartitionId};

use super::counts::Event;
use super::history::{History, Written};
use super::produced::Acks;
use super::world::World;
use crate::sim::ensure;

/// The first field of an offset commit's key, in Kafka's format.
const OFFSET_KEY_VERSION: i16 = 1;
const NO_OFFSET: Offset = -1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OffsetKey {
    pub group: &'static str,
    pub partition: i32,
}

/// A committed offset that a coordinator has acknowledged or served.
struct Promise {
    log: PartitionId,
    key: OffsetKey,
    offset: Offset,
    record: Record,
    /// The leader epoch of that coordinator.
    made_in: LeaderEpoch,
    /// That of the request.
    pipeline: i64,
}

/// The record of a commit: its batch, which may hold other commits too, and its own offset.
struct Record {
    written: Written,
    at: Offset,
}

/// The state of a coordinator's node when a request was sent to it.
#[derive(Clone, Copy)]
pub struct Asked {
    node: NodeId,
    /// The group's partition of `__consumer_offsets`, and the leader epoch that the node knew.
    log: Option<(PartitionId, LeaderEpoch)>,
    /// How many promises had been made.
    promises: usize,
    /// Requests that are in flight together on one connection have the same number.
    pipeline: i64,
}

#[derive(Default)]
pub struct CommittedOffsets(RefCell<Vec<Promise>>);

impl OffsetKey {
    fn encoded(self) -> Vec<u8> {
        let mut key = OFFSET_KEY_VERSION.to_be_bytes().to_vec();
        for text in [self.group, OFFSETS_TOPIC] {
            key.extend((text.len() as i16).to_be_bytes());
            key.extend(text.as_bytes());
        }
        key.extend(self.partition.to_be_bytes());
        key
    }

    /// The record in which a coordinator appended the commit of `offset`.
    fn find(self, history: &History, offset: Offset) -> Option<Record> {
        let (key, offset) = (self.encoded(), offset.to_be_bytes());
        // The offset follows the value's version.
        let is_commit = |(own, value): &(Vec<u8>, Option<Vec<u8>>)| {
            *own == key && value.as_ref().is_some_and(|value| value[2..].starts_with(&offset))
        };
        history.written.iter().rev().find_map(|(&(epoch, base), batch)| {
            let at = base + batch.records.iter().position(is_commit)? as Offset;
            Some(Record { written: Written { epoch, base, batch: batch.clone() }, at })
        })
    }
}

/// The partition that holds `group`, unless the node's shards know none or disagree on it.
fn log_of(world: &World, node: NodeId, group: &str) -> Option<PartitionId> {
    let topic = world.topic_known_to(node, OFFSETS_TOPIC)?;
    Some(PartitionId { topic: topic.id, index: partition_for(group, topic.partitions.len()) })
}

impl Asked {
    /// `None` if the topic has been created or deleted while the request was in flight.
    fn log(self, world: &World, group: &str) -> Option<(PartitionId, LeaderEpoch)> {
        self.log.filter(|&(id, _)| log_of(world, self.node, group) == Some(id))
    }
}

impl CommittedOffsets {
    pub fn on_request(&self, world: &World, node: NodeId, group: &str) -> Asked {
        let log = log_of(world, node, group).map(|id| (id, world.history(id).state(node).epoch));
        Asked { node, log, promises: self.0.borrow().len(), pipeline: world.next_serial() }
    }

    pub fn on_acknowledged(&self, world: &World, asked: Asked, key: OffsetKey, offset: Offset) {
        let Some((log, epoch)) = asked.log(world, key.group) else { return };
        let (mut history, node) = (world.history(log), asked.node);
        if history.has_skipped {
            return;
        }
        let record = key.find(&history, offset);
        ensure!(
            record.is_some(),
            "an acknowledged offset is never lost or moved back",
            "node {node} acknowledges {offset} for {key:?}, and has not appended it"
        );
        let record = record.unwrap();
        history.on_ack((node, epoch), Acks::All, (record.written.base, &record.written.batch));
        world.count(Event::OffsetsCommitted);
        let (mut promises, pipeline) = (self.0.borrow_mut(), asked.pipeline);
        let is_earlier = |it: &&Promise| (it.pipeline, it.key) == (pipeline, key);
        if let Some(earlier) = promises[asked.promises..].iter().rfind(is_earlier) {
            ensure!(
                (earlier.record.written.epoch, earlier.record.at)
                    < (record.written.epoch, record.at),
                "a connection's commits take effect in order",
                "node {node} has appended {offset} for {key:?} before {}",
                earlier.offset
            );
            world.count(Event::OffsetsPipelined);
        }
        let made_in = history.state(node).epoch;
        promises.push(Promise { log, key, offset, record, made_in, pipeline });
    }

    pub fn on_fetched(&self, world: &World, asked: Asked, key: OffsetKey, offset: Offset) {
        let Some((log, epoch)) = asked.log(world, key.group) else { return };
        let (history, node) = (world.history(log), asked.node);
        let state = history.state(node);
        if !history.must_agree(node, state) || history.behind.contains(&node) {
            return;
        }
        let is_kept = |Record { written: record, .. }: &Record| {
            history.loss_excused_before.is_none_or(|at| at <= record.epoch.min(epoch))
                && history.holds(record.base, &record.batch)
        };
        let served = key.find(&history, offset).filter(is_kept);
        ensure!(
            served.is_some() || offset == NO_OFFSET || history.loss_excused_before.is_some(),
            "only committed offsets are served",
            "node {node} serves {offset} for {key:?}"
        );
        // As in Kafka, a deposed coordinator answers from its own state until it hears the news.
        let is_owed = |it: &&Promise| (it.log, it.key) == (log, key) && it.made_in <= epoch;
        let mut promises = self.0.borrow_mut();
        let (before, since) = promises.split_at(asked.promises);
        let ahead = since.iter().filter(|it| it.pipeline == asked.pipeline);
        let owed = before.iter().chain(ahead).filter(is_owed);
        if let Some(owed) = owed.filter(|it| is_kept(&it.record)).max_by_key(|it| it.record.at) {
            ensure!(
                served.as_ref().is_some_and(|served| served.at >= owed.record.at),
                "an acknowledged offset is never lost or moved back",
                "node {node} serves {offset} for {key:?} in epoch {epoch}, after {} in epoch {}",
                owed.offset,
                owed.made_in
            );
            if owed.record.written.epoch < epoch {
                world.count(Event::OffsetsReloaded);
            }
        }
        let (made_in, pipeline) = (state.epoch, asked.pipeline);
        promises.extend(served.map(|record| Promise {
            log,
            key,
            offset,
            record,
            made_in,
            pipeline,
        }));
    }
}
