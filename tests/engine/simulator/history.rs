//! All that has happened to one partition, and the invariants that each step must keep.
//!
//! A leader epoch and an offset name one record for ever, so a replica's table of epochs says
//! what it claims to hold. The checks here compare those claims; `reads` compares the bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bytes::Bytes;
use corelane::ids::{LeaderEpoch, NodeId, Offset};
use corelane::log::{Epochs, Log};
use corelane::metadata::{Partition, Topic, topic_names};
use corelane::replication::Replica;
use corelane::wire::batch::BatchHeader;

use super::ensure;
use super::isolation::ProducerEpochs;
use super::produced::{Acks, Batch};

/// The leader stamps the bytes of a batch that come before this position.
pub const PRODUCED_FROM: usize = 16;

/// Each batch's sequence and offset.
type Batches = Vec<(i32, Offset)>;

/// A batch as a leader appended it.
#[derive(Clone)]
pub struct Written {
    pub epoch: LeaderEpoch,
    pub base: Offset,
    pub batch: Rc<Batch>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct State {
    pub start: Offset,
    pub high_watermark: Offset,
    pub stored: Offset,
    pub end: Offset,
    pub epoch: LeaderEpoch,
    pub last_record_epoch: Option<LeaderEpoch>,
    pub leads: bool,
    pub is_damaged: bool,
}

impl State {
    pub fn of(replica: &Replica, leads: bool, log: &Log) -> Self {
        Self {
            start: log.start(),
            high_watermark: log.high_watermark(),
            stored: log.stored(),
            end: log.end(),
            epoch: replica.leader_epoch,
            last_record_epoch: log.epochs().last(),
            leads,
            is_damaged: log.is_damaged(),
        }
    }
}

/// The state of a replica at its last change.
#[derive(Default)]
struct Seen {
    state: State,
    epochs: Epochs,
    /// The latest leader epoch in which it had a role.
    led_by: LeaderEpoch,
    /// Its records below this offset have been compared with the committed ones.
    compared: Offset,
    /// A fault has taken records from it, and the controller may not know yet.
    is_excused: bool,
    /// It was left as the only copy while excused, so its registration may yet raise the epoch.
    is_left_alone: bool,
}

pub struct History {
    pub name: String,
    /// As the controller has committed it.
    pub partition: Partition,
    /// A coordinator writes to it, and no producer does.
    pub is_internal: bool,
    pub compacts: bool,
    pub skips_syncs: bool,
    /// No log may start above this.
    pub deletable: Offset,
    /// Records from before this leader epoch may have been lost, in a way that the docs allow.
    pub loss_excused_before: Option<LeaderEpoch>,
    /// A fault has removed records from one of its replicas.
    pub has_lost_records: bool,
    /// By offset. It only grows, unless a loss is excused.
    pub committed: Vec<Option<Written>>,
    pub written: BTreeMap<(LeaderEpoch, Offset), Rc<Batch>>,
    /// Where each batch that was acknowledged at `acks=1` lies.
    pub leader_acks: Vec<(Offset, Rc<Batch>)>,
    /// A batch made after the faults has been acknowledged at `acks=all`.
    pub is_writable: bool,
    pub is_deleted: bool,
    /// Its sole copy has lost records and skipped billions of offsets, which the checks cannot walk.
    pub has_skipped: bool,
    /// Replicas that may lack committed records while the controller takes them for whole: one
    /// whose disk went back in time unnoticed, and those that have followed it since.
    pub behind: BTreeSet<NodeId>,
    /// The producers' batches, by their bytes from [`PRODUCED_FROM`] on.
    produced: BTreeMap<Bytes, Rc<Batch>>,
    /// By connection, the serial number of the last of its batches that was appended.
    last_appended: BTreeMap<i64, i64>,
    allows_unclean: bool,
    /// The node and process that led in each epoch.
    leaders: BTreeMap<LeaderEpoch, (NodeId, u64)>,
    /// For each producer and epoch, the next sequence number and where its batches begin. `None` is
    /// not checked.
    producers: BTreeMap<(i64, i16), Option<(i32, Batches)>>,
    producer_epochs: ProducerEpochs,
    /// The highest start that any replica has had.
    pub start: Offset,
    seen: BTreeMap<NodeId, Seen>,
    /// The leader epoch with which each node was last taken off the partition.
    left_at: BTreeMap<NodeId, LeaderEpoch>,
}

fn is_set(topic: &Topic, key: &str, part: &str) -> bool {
    topic.configs.get(key).is_some_and(|value| value.contains(part))
}

impl History {
    pub fn new(topic: &Topic, index: i32) -> Self {
        let has_retention = topic.configs.keys().any(|key| key.starts_with("retention."));
        let partition = &topic.partitions[index as usize];
        Self {
            name: format!("{}-{index}", topic.name),
            partition: partition.clone(),
            is_internal: topic_names::is_internal(&topic.name),
            compacts: is_set(topic, "cleanup.policy", "compact"),
            skips_syncs: topic.configs.contains_key("flush.messages"),
            deletable: if has_retention { Offset::MAX } else { 0 },
            loss_excused_before: None,
            // One metadata entry may both create the partition and register a node that was wiped.
            has_lost_records: partition.isr.is_empty() && partition.eligible.is_empty(),
            committed: Vec::new(),
            written: BTreeMap::new(),
            leader_acks: Vec::new(),
            is_writable: false,
            is_deleted: false,
            has_skipped: false,
            behind: BTreeSet::new(),
            produced: BTreeMap::new(),
            last_appended: BTreeMap::new(),
            allows_unclean: false,
            leaders: BTreeMap::new(),
            producers: BTreeMap::new(),
            producer_epochs: ProducerEpochs::default(),
            start: 0,
            seen: BTreeMap::new(),
            left_at: BTreeMap::new(),
        }
    }

    /// No fault has cost it committed records, or may yet.
    pub fn is_whole(&self) -> bool {
        self.loss_excused_before.is_none() && self.behind.is_empty() && !self.has_skipped
    }

    pub fn committed_end(&self) -> Offset {
        self.committed.len() as Offset
    }

    pub fn committed_at(&self, offset: Offset) -> Option<&Written> {
        self.committed.get(offset as usize)?.as_ref()
    }

    pub fn state(&self, node: NodeId) -> State {
        self.seen.get(&node).map(|seen| seen.state).unwrap_or_default()
    }

    /// Whether a replica must agree with the committed records. After an excused loss, one that
    /// has yet to rejoin the ISR need not. Nor need one whose high watermark from before is above
    /// what it, or the new leader, has stored yet.
    pub fn must_agree(&self, node: NodeId, state: State) -> bool {
        !self.has_skipped
            && self.loss_excused_before.is_none_or(|epoch| {
                let has_joined =
                    self.partition.leader_epoch >= epoch && self.partition.isr.contains(&node);
                let by_leader = self.partition.leader.map_or(0, |leader| self.state(leader).stored);
                (state.leads || has_joined)
                    && state.epoch >= epoch
                    && state.high_watermark <= state.stored.min(by_leader.max(self.committed_end()))
            })
    }

    pub fn has_left(&self, node: NodeId) -> bool {
        self.left_at.contains_key(&node)
    }

    pub fn on_change(&mut self, topic: &Topic, new: &Partition) {
        let old = std::mem::replace(&mut self.partition, new.clone());
        let allows_unclean = is_set(topic, "unclean.leader.election.enable", "true");
        let may_be_unclean =
            std::mem::replace(&mut self.allows_unclean, allows_unclean) || allows_unclean;
        if new.epoch < old.epoch {
            return self.on_restored_metadata();
        }
        if new.unclean_epoch > old.unclean_epoch {
            ensure!(may_be_unclean, "no unclean election is unasked", "{}", self.name);
            self.excuse_loss(new.unclean_epoch);
        } else if old.complete().next().is_none() && !old.absent.is_empty() {
            // The directory that is back may be the whole one, which `on_swap` has not doubted.
            let is_restored =
                |node: &NodeId| self.has_lost_records && !old.complete().any(|it| it == *node);
            self.behind.extend(new.complete().filter(is_restored).collect::<Vec<_>>());
            // After an earlier loss, replicas may have committed different records at one offset.
            let has_one_past = self.loss_excused_before.is_none();
            let mut successors =
                new.replicas.iter().filter(|&&it| has_one_past || new.leader == Some(it));
            let is_kept = successors.any(|&node| self.holds_committed(node));
            if self.has_lost_records && new.leader.is_some() && !is_kept {
                self.excuse_loss(new.leader_epoch);
            }
        }
        let leavers = old.replicas.iter().filter(|node| !new.replicas.contains(node));
        self.left_at.extend(leavers.map(|&node| (node, new.leader_epoch)));
        // A replica becomes the only copy before the controller has heard of its loss.
        if let [node] = new.replicas[..]
            && old.replicas != new.replicas
            && let Some(seen) = self.seen.get_mut(&node).filter(|seen| seen.is_excused)
        {
            seen.is_left_alone = true;
            self.excuse_loss(LeaderEpoch(new.leader_epoch.0 + 1));
        }
        self.compare_rejoined();
        self.check_electable();
        self.behind.retain(|node| new.replicas.contains(node));
    }

    /// Starts over from whatever the leader of `epoch` holds.
    fn excuse_loss(&mut self, epoch: LeaderEpoch) {
        self.loss_excused_before = Some(epoch);
        self.committed.clear();
        self.producers.values_mut().for_each(|known| *known = None);
        self.seen.values_mut().for_each(|seen| seen.compared = 0);
    }

    /// A fault has taken records from this replica that it may have reported as stored.
    pub fn on_loss(&mut self, node: NodeId) {
        self.has_lost_records = true;
        self.seen.insert(node, Seen { is_excused: true, ..Seen::default() });
        if self.partition.replicas == [node] {
            self.excuse_loss(LeaderEpoch(self.partition.leader_epoch.0 + 1));
        }
    }

    /// As [`Self::on_loss`], where neither the node nor the controller can tell.
    pub fn on_unnoticed_loss(&mut self, node: NodeId) {
        self.on_loss(node);
        self.behind.insert(node);
    }

    /// The node has another directory, and nothing is lost of the one that it had.
    pub fn on_swap(&mut self, node: NodeId) {
        self.seen.insert(node, Seen { is_excused: true, ..Seen::default() });
    }

    /// The metadata has forgotten which replicas were in sync, or held the partition at all.
    pub fn on_restored_metadata(&mut self) {
        let nodes: Vec<_> = self.seen.keys().chain(&self.partition.replicas).copied().collect();
        nodes.into_iter().for_each(|node| self.on_unnoticed_loss(node));
        self.excuse_loss(LeaderEpoch(self.leaders.keys().next_back().map_or(0, |last| last.0) + 1));
    }

    /// `end` is `None` if recovery found no log.
    pub fn on_recovery(&mut self, node: NodeId, end: Option<Offset>) {
        let Some(seen) = self.seen.get_mut(&node).filter(|_| !self.is_deleted) else { return };
        let (name, stored, end) = (&self.name, seen.state.stored, end.unwrap_or(0));
        let may_have_deleted = self.left_at.get(&node).is_some_and(|&at| seen.led_by < at);
        ensure!(
            end >= stored || seen.is_excused || may_have_deleted,
            "what is stored survives a restart",
            "{name} on node {node} had stored {stored} and recovers {end}"
        );
        seen.compared = 0;
    }

    pub fn on_produced(&mut self, bytes: Bytes) -> Rc<Batch> {
        let batch = Rc::new(Batch::parse(bytes));
        self.produced.insert(batch.bytes.slice(PRODUCED_FROM..), batch.clone());
        batch
    }

    /// A leader has appended this batch.
    pub fn on_append(&mut self, header: &BatchHeader, bytes: &[u8]) {
        let (name, base) = (&self.name, header.base_offset());
        // The older protocol names a topic, so a batch may reach another one of that name.
        let is_unlisted = self.is_internal || header.is_transactional();
        let batch =
            self.produced.get(&bytes[PRODUCED_FROM..]).cloned().or_else(|| {
                is_unlisted.then(|| Rc::new(Batch::parse(Bytes::copy_from_slice(bytes))))
            });
        ensure!(batch.is_some(), "only what was produced is appended", "{name} at {base}");
        let batch = batch.unwrap();
        let is_first = batch.appends.replace(batch.appends.get() + 1) == 0;
        ensure!(
            is_first || batch.numbering.is_some(),
            "no record is duplicated or reordered",
            "{name} at {base}: a batch that was sent once is appended again"
        );
        if let Some((connection, serial)) = batch.sent_once.get() {
            ensure!(
                self.last_appended.insert(connection, serial) < Some(serial),
                "no record is duplicated or reordered",
                "{name} at {base}: the batch was sent before the last one of its connection"
            );
        }
        self.written.insert((header.leader_epoch(), base), batch);
    }

    /// Checks a replica that has changed. Returns the number of batches that it has committed.
    pub fn observe(&mut self, (node, process): (NodeId, u64), state: State, log: &Log) -> usize {
        let name = &self.name;
        if state.leads {
            let first = *self.leaders.entry(state.epoch).or_insert((node, process));
            ensure!(
                first == (node, process),
                "one leader per epoch",
                "{name}: node {node} leads epoch {}, as a process of node {} did",
                state.epoch,
                first.0
            );
        }
        ensure!(
            state.start <= self.deletable,
            "only retention or a request deletes records",
            "{name} on node {node} starts at {}",
            state.start
        );
        self.start = self.start.max(state.start);
        if state.end > i32::MAX.into() && !std::mem::replace(&mut self.has_skipped, true) {
            ensure!(
                self.has_lost_records || self.has_left(node),
                "only a loss skips offsets",
                "{name}"
            );
            self.excuse_loss(LeaderEpoch(i32::MAX));
        }

        let seen = self.seen.entry(node).or_default();
        seen.state = state;
        seen.led_by = seen.led_by.max(state.epoch);
        // The replica has a role, so the controller has seen its registration.
        seen.is_excused &= state.epoch < LeaderEpoch(0);
        if !seen.is_excused && std::mem::take(&mut seen.is_left_alone) {
            // Had it registered before it was left alone, the awaited epoch would never come.
            let current = self.partition.leader_epoch;
            self.loss_excused_before = self.loss_excused_before.map(|epoch| epoch.min(current));
        }
        if seen.epochs != *log.epochs() {
            seen.epochs = log.epochs().clone();
        }
        if self.behind.contains(&node) {
            self.follow_replica_behind(node, state, log);
        }
        let commits = self.compare(node);
        self.compare_rejoined();
        self.check_electable();
        commits
    }

    /// A leader that is behind has lost records for good only once it has other records at their
    /// offsets. Until then, a follower that has them takes over.
    fn follow_replica_behind(&mut self, node: NodeId, state: State, log: &Log) {
        let has_appended = log.epochs().last() == Some(state.epoch);
        let epochs = (state.start..state.end).filter_map(|at| Some((at, log.epochs().at(at)?)));
        let has_other_records = || {
            epochs
                .clone()
                .any(|(at, epoch)| self.committed_at(at).is_some_and(|it| it.epoch != epoch))
        };
        if state.leads
            && (has_appended || self.loss_excused_before.is_some() || has_other_records())
        {
            if self.loss_excused_before < Some(state.epoch) {
                self.excuse_loss(state.epoch);
            }
        } else if state.epoch == self.partition.leader_epoch
            && self.partition.isr.contains(&node)
            && self.must_agree(node, state)
            && self.holds_committed(node)
            // A deposed leader may yet commit what this one once reported.
            && self.seen.values().all(|seen| !seen.state.leads || seen.state.epoch == state.epoch)
        {
            self.behind.remove(&node);
        }
    }

    /// After an excused loss, a replica can rejoin the ISR with no change of its own state.
    fn compare_rejoined(&mut self) {
        if self.loss_excused_before.is_some() {
            for node in self.partition.isr.clone() {
                self.compare(node);
            }
        }
    }

    /// Compares what is new below the replica's high watermark, if it must agree with the history.
    fn compare(&mut self, node: NodeId) -> usize {
        let state = self.state(node);
        let compared = if self.must_agree(node, state) { state.high_watermark } else { 0 };
        let Some(seen) = self.seen.get_mut(&node) else { return 0 };
        let from = std::mem::replace(&mut seen.compared, compared).max(state.start);
        // A copy that begins in a gap of a compacted log has no epoch there.
        let claims: Vec<_> =
            (from..compared).filter_map(|at| Some((at, seen.epochs.at(at)?))).collect();
        claims.into_iter().filter(|&(at, epoch)| self.commit(node, at, epoch)).count()
    }

    /// Compares one record below a high watermark. True if it begins a newly committed batch.
    fn commit(&mut self, node: NodeId, offset: Offset, epoch: LeaderEpoch) -> bool {
        let name = &self.name;
        if let Some(known) = self.committed_at(offset) {
            ensure!(
                known.epoch == epoch,
                "logs are equal below the high watermark",
                "{name} at {offset}: node {node} has epoch {epoch}, but {} was committed",
                known.epoch
            );
            return false;
        }
        let latest = self.written.range((epoch, 0)..=(epoch, offset)).next_back();
        let written = latest
            .map(|(&(_, base), batch)| Written { epoch, base, batch: batch.clone() })
            .filter(|written| offset < written.base + written.batch.records.len() as Offset);
        ensure!(
            written.is_some(),
            "logs are equal below the high watermark",
            "{name} at {offset}: node {node} has a record that epoch {epoch} never wrote"
        );
        let begun = written.as_ref().filter(|written| written.base == offset);
        let is_first = begun.inspect(|written| self.check_sequence(written)).is_some();
        self.committed.resize(self.committed.len().max(offset as usize + 1), None);
        self.committed[offset as usize] = written;
        is_first
    }

    /// As in Kafka, a producer may start anywhere in a log that has others' records, and a log
    /// may forget a producer's batch with its records.
    fn check_sequence(&mut self, written: &Written) {
        let Written { base, batch, .. } = written;
        if self.loss_excused_before.is_none() {
            self.producer_epochs.check((&self.name, self.start), written);
        }
        let is_numbered = !self.is_internal && batch.marker.is_none();
        let Some((producer, sequence)) = batch.numbering.filter(|_| is_numbered) else { return };
        let is_strict = self.loss_excused_before.is_none() && !batch.header().is_transactional();
        let is_first = sequence == 0 || (*base == 0 && is_strict);
        let first = is_first.then(|| (0, Vec::new()));
        let known =
            self.producers.entry((producer, batch.header().producer_epoch())).or_insert(first);
        let Some((next, bases)) = known.as_mut() else {
            return;
        };
        if sequence == *next {
            *next += batch.records.len() as i32;
            return bases.push((sequence, *base));
        }
        let witness = bases.iter().rfind(|(earlier, _)| *earlier <= sequence);
        // If only damaged logs in the ISR have the batch, the retry may be its one readable copy.
        let is_unreadable = |at| {
            let members = || self.partition.complete().filter_map(|node| self.seen.get(&node));
            let holders = || members().filter(|seen| seen.state.stored > at);
            holders().next().is_some() && holders().all(|seen| seen.state.is_damaged)
        };
        // An unclean election may take a damaged log, which does not know the batches in its holes.
        let leader = self.partition.leader.and_then(|node| self.seen.get(&node));
        let has_holes =
            leader.is_some_and(|it| it.state.is_damaged && self.loss_excused_before.is_some());
        ensure!(
            witness.is_some_and(|&(_, at)| at < self.start || is_unreadable(at) || has_holes),
            "no record is duplicated or reordered",
            "{} at {base}: producer {producer} has sequence {sequence} where {next} is due",
            self.name
        );
        *known = None;
    }

    fn holds_committed(&self, node: NodeId) -> bool {
        let Some(Some(last)) = self.committed.last() else { return true };
        let end = self.committed_end();
        self.seen.get(&node).is_some_and(|Seen { state, epochs, .. }| {
            state.stored >= end && (state.start >= end || epochs.at(end - 1) == Some(last.epoch))
        })
    }

    /// Whoever the controller could elect must have stored every committed record.
    fn check_electable(&mut self) {
        let is_excused = |node| self.seen.get(&node).is_some_and(|seen| seen.is_excused);
        let mut lacking = self.partition.complete().filter(|&node| !self.holds_committed(node));
        let Some(node) = lacking.find(|&node| !is_excused(node) && !self.behind.contains(&node))
        else {
            return;
        };
        ensure!(
            self.is_deleted || !self.behind.is_empty(),
            "every electable replica holds the committed records",
            "{}: they end at {}, but node {node} has {:?}",
            self.name,
            self.committed_end(),
            self.seen.get(&node).map(|seen| (seen.state, &seen.epochs))
        );
        self.behind.insert(node);
    }

    /// `node` tells a client that its batch is at `base`. It knew of `epoch` when it was asked.
    pub fn on_ack(
        &mut self,
        (node, epoch): (NodeId, LeaderEpoch),
        acks: Acks,
        (base, batch): (Offset, &Rc<Batch>),
    ) {
        let mut places = self.written.iter().filter(|((_, at), _)| *at == base);
        let written_in = places.find(|(_, it)| Rc::ptr_eq(it, batch)).map(|((epoch, _), _)| *epoch);
        // The leader that answers is no older than either.
        let epoch = written_in.map_or(epoch, |written_in| written_in.max(epoch));
        if acks == Acks::Leader {
            ensure!(
                written_in.is_some() || self.has_skipped,
                "an acknowledged record is where its answer says",
                "{}: node {node} acknowledges {base}",
                self.name
            );
            return self.leader_acks.push((base, batch.clone()));
        }
        let end = base + batch.records.len() as Offset;
        let is_excused = self.has_skipped
            || self.loss_excused_before.is_some_and(|at| {
                epoch < at || base < self.start || !self.must_agree(node, self.state(node))
            });
        ensure!(
            is_excused || self.holds(end - 1, batch),
            "an acknowledged record is committed",
            "{}: node {node} acknowledges {base}..{end}, and {} are committed",
            self.name,
            self.committed_end()
        );
    }

    pub fn holds(&self, offset: Offset, batch: &Rc<Batch>) -> bool {
        self.committed_at(offset).is_some_and(|written| Rc::ptr_eq(&written.batch, batch))
    }
}
