//! The members of a share group. They check that a record whose accept or reject was confirmed is
//! not delivered again, and they end only once every record has been delivered and acknowledged.
//!
//! The delivery limit is too high to be reached, so only retention and compaction may skip a record.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

use corelane::coordinator::group::partition_for;
use corelane::ids::{NodeId, OFFSETS_TOPIC, Offset, PartitionId};
use corelane::metadata::ConfigTarget;
use corelane::wire::batch;
use kafka_protocol::messages::share_fetch_request::{
    AcknowledgementBatch, FetchPartition, FetchTopic,
};
use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::{
    GroupId, ShareFetchRequest, ShareFetchResponse, ShareGroupHeartbeatRequest, TopicName,
};

use super::admin::{NAMES, setting_of};
use super::counts::Event;
use super::member::{REQUEST_TIMEOUT, find_coordinator};
use super::world::World;
use crate::sim::{Client, ensure};

pub const LOCK_MS: &str = "300";
const GROUP: &str = "sharers";
const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;
const RENEW: i8 = 4;
const FORGET: i8 = -1;

#[derive(Default)]
struct Ledger {
    /// Those for which an accept or a reject was sent.
    finished: BTreeSet<Offset>,
    confirmed_at: BTreeMap<Offset, Instant>,
    /// The node that last delivered any.
    served_by: Option<NodeId>,
}

pub struct ShareGroup {
    world: Rc<World>,
    reads_committed: bool,
    ledgers: RefCell<BTreeMap<PartitionId, Ledger>>,
    /// Partitions that a fault may have cost records, at any time.
    excused: RefCell<BTreeSet<PartitionId>>,
    is_done: Cell<bool>,
}

impl ShareGroup {
    pub fn start(world: &Rc<World>) {
        let (ledgers, excused, is_done) = Default::default();
        let reads_committed = world.one_in(2);
        let group =
            Rc::new(Self { world: world.clone(), reads_committed, ledgers, excused, is_done });
        for at in 0..2 {
            let name = format!("member {at} of the share group, which must get every record,");
            world.start_client(name, group.clone().consume());
        }
        world.start_client("the share group's subscriber".into(), group.subscribe());
    }

    fn settings(&self) -> [(&'static str, &'static str); 2] {
        let level = if self.reads_committed { "read_committed" } else { "read_uncommitted" };
        [("share.auto.offset.reset", "earliest"), ("share.isolation.level", level)]
    }

    /// A group may start only in the topics to which some member subscribes. This is the only member,
    /// and ends once it is assigned every partition.
    async fn subscribe(self: Rc<Self>) {
        let world = &self.world;
        let join = ShareGroupHeartbeatRequest::default()
            .with_group_id(GroupId(GROUP.into()))
            .with_member_id("subscriber".into())
            .with_subscribed_topic_names(Some(NAMES.map(|name| TopicName(name.into())).into()));
        let mut has_settled = false;
        while !(self.is_done.get() && has_settled) {
            if world.image().group_configs.get(GROUP).is_none_or(|own| own.len() < 2) {
                for (key, value) in self.settings() {
                    world.submit(setting_of(ConfigTarget::Group(GROUP.into()), key, value));
                }
            }
            if let Some(node) = find_coordinator(world, GROUP).await
                && let Some(mut client) = Client::connect(&world.tcp, node).await
            {
                client.version = Some(1);
                let reply = client.call(&join, REQUEST_TIMEOUT, |it| it.assignment).await.flatten();
                let (topics, image) = (reply.map(|it| it.topic_partitions), world.image());
                let assigned = topics.map(|all| all.iter().map(|it| it.partitions.len()).sum());
                let wanted = image.partitions().filter(|&(id, _)| !world.history(id).is_internal);
                has_settled = assigned == Some(wanted.count());
            }
            world.sleep(100..600).await;
        }
    }

    /// Whether neither the partition nor the group's state can have lost anything.
    fn is_sound(&self, id: PartitionId) -> bool {
        let (world, mut excused) = (&self.world, self.excused.borrow_mut());
        let Some(topic) = world.image().topic_named(OFFSETS_TOPIC).cloned() else { return false };
        let index = partition_for(GROUP, topic.partitions.len());
        let logs = [id, PartitionId { topic: topic.id, index }];
        excused.extend(logs.into_iter().filter(|&id| !world.history(id).is_whole()));
        !world.has_corrupted_records.get()
            && !world.quorum.is_restored.get()
            && logs.iter().all(|id| !excused.contains(id))
    }

    fn first_missing(&self, id: PartitionId) -> Option<Offset> {
        let (is_sound, history) = (self.is_sound(id), self.world.history(id));
        let mut ledgers = self.ledgers.borrow_mut();
        let finished = &ledgers.entry(id).or_default().finished;
        let is_due = |&offset: &Offset| match self.reads_committed {
            true => history.is_visible(offset),
            false => history.committed_at(offset).is_some_and(|it| it.batch.marker.is_none()),
        };
        let kept = (history.start..history.committed_end()).take_while(|_| is_sound);
        let mut missing = kept.filter(|offset| !finished.contains(offset)).filter(is_due);
        missing.find(|&offset| !history.is_expendable(offset, true))
    }

    async fn consume(self: Rc<Self>) {
        let world = &self.world;
        while !self.is_done.get() {
            world.sleep(5..60).await;
            let all = world.image().partitions().map(|(id, _)| id).collect::<Vec<_>>().into_iter();
            let mut wanted: Vec<_> = all.filter(|&id| !world.history(id).is_internal).collect();
            if world.faults_are_over.get() {
                wanted.retain(|&id| self.first_missing(id).is_some());
                self.is_done.set(self.is_done.get() || wanted.is_empty());
            }
            if !wanted.is_empty() {
                self.clone().hold_session(world.among(&wanted)).await;
            }
        }
    }

    async fn hold_session(self: Rc<Self>, id: PartitionId) -> Option<()> {
        let (world, node) = (&self.world, self.world.guess_leader(id)?);
        let mut client = Client::connect(&world.tcp, node).await?;
        let shards = &world.process(node)?.shards.clone();
        let mut known =
            shards.iter().map(|it| it.image().group_configs.get(GROUP).map(|own| own.len()));
        known.all(|count| count == Some(self.settings().len())).then_some(())?;
        client.version = Some(2);
        let (member, mut held) = (world.next_serial().to_string(), Vec::new());
        for epoch in 0..world.among(&[2, 6, 20]) {
            let verdicts = self.decide(&mut held);
            let finishing = verdicts.iter().filter(|(_, kind)| [ACCEPT, REJECT].contains(kind));
            let finishing: Vec<_> = finishing.map(|&(offset, _)| offset).collect();
            self.ledgers.borrow_mut().entry(id).or_default().finished.extend(&finishing);
            let request = (self.request(id, &verdicts))
                .with_member_id(Some(member.clone().into()))
                .with_share_session_epoch(epoch);
            let (group, sent) = (self.clone(), world.clock.now());
            let check = move |response: ShareFetchResponse| {
                let mut all = response.responses.into_iter().flat_map(|topic| topic.partitions);
                let data = all.next()?;
                group.check((id, node), sent, &finishing, &data);
                Some(data)
            };
            let data = client.call(&request, REQUEST_TIMEOUT, check).await??;
            (data.error_code == 0).then_some(())?;
            held.retain(|_| data.acknowledge_error_code == 0);
            held.extend(
                data.acquired_records.iter().flat_map(|it| it.first_offset..=it.last_offset),
            );
            // It dies with its records in a fault, so that only what was stored can bring them back.
            let to_fault = world.next_fault.get().saturating_duration_since(world.clock.now());
            if !world.faults_are_over.get() && !held.is_empty() && to_fault < world.millis(0..300) {
                let request = request.with_topics(Vec::new()).with_share_session_epoch(epoch + 1);
                client.call(&request, REQUEST_TIMEOUT, drop).await;
                world.clock.sleep(to_fault + world.millis(1..50)).await;
                return None;
            } else if !world.faults_are_over.get() {
                world.sleep(if world.one_in(12) { 100..500 } else { 0..20 }).await;
            }
        }
        Some(())
    }

    /// Leaves in `held` what it renews. It forgets some records, whose locks must then end.
    fn decide(&self, held: &mut Vec<Offset>) -> Vec<(Offset, i8)> {
        let mixes: [&[i8]; 4] =
            [&[ACCEPT], &[ACCEPT, REJECT, RELEASE], &[ACCEPT, RENEW], &[ACCEPT, FORGET]];
        let kinds =
            if self.world.faults_are_over.get() { mixes[0] } else { self.world.among(&mixes) };
        held.sort_unstable();
        held.dedup();
        let verdicts = held.drain(..).map(|offset| (offset, self.world.among(kinds)));
        let verdicts: Vec<_> = verdicts.filter(|(_, kind)| *kind != FORGET).collect();
        held.extend(verdicts.iter().filter(|(_, kind)| *kind == RENEW).map(|(offset, _)| offset));
        verdicts
    }

    fn request(&self, id: PartitionId, verdicts: &[(Offset, i8)]) -> ShareFetchRequest {
        let batches = verdicts.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| {
            AcknowledgementBatch::default()
                .with_first_offset(run[0].0)
                .with_last_offset(run[run.len() - 1].0)
                .with_acknowledge_types(run.iter().map(|(_, kind)| *kind).collect())
        });
        let partition = FetchPartition::default().with_partition_index(id.index);
        let partition = partition.with_acknowledgement_batches(batches.collect());
        let topic =
            FetchTopic::default().with_topic_id(id.topic.0).with_partitions(vec![partition]);
        let request = ShareFetchRequest::default().with_group_id(Some(GroupId(GROUP.into())));
        let request = request.with_topics(vec![topic]);
        if verdicts.iter().any(|(_, kind)| *kind == RENEW) {
            return request.with_is_renew_ack(true).with_max_bytes(0);
        }
        let is_hurried = self.world.faults_are_over.get();
        (request.with_max_wait_ms(100).with_min_bytes(1))
            .with_max_records(if is_hurried { 500 } else { self.world.among(&[1, 5, 500]) })
            .with_batch_size(500)
            .with_share_acquire_mode(self.world.among(&[0, 1]))
    }

    /// A fetch that was sent before a confirmation may have been answered before it too.
    fn check(
        &self,
        (id, node): (PartitionId, NodeId),
        sent: Instant,
        finishing: &[Offset],
        data: &PartitionData,
    ) {
        let (world, is_sound) = (&self.world, self.is_sound(id));
        let (history, mut ledgers) = (world.history(id), self.ledgers.borrow_mut());
        let ledger = ledgers.entry(id).or_default();
        for &offset in finishing.iter().filter(|_| data.acknowledge_error_code == 0) {
            ledger.confirmed_at.entry(offset).or_insert(world.clock.now());
            world.count(Event::SharedRecordsFinished);
        }
        let batches = batch::batches(data.records.as_deref().unwrap_or_default());
        let served: Vec<_> = batches.map(|(it, _)| it.base_offset()..it.next_offset()).collect();
        for range in data.acquired_records.iter().filter(|_| is_sound) {
            for offset in range.first_offset..=range.last_offset {
                let place = format_args!("{} at {offset}, from node {node}", history.name);
                let is_finished = ledger.confirmed_at.get(&offset).is_some_and(|&at| at < sent);
                ensure!(!is_finished, "a finished record is not delivered again", "{place}");
                let is_served = served.iter().any(|batch| batch.contains(&offset));
                ensure!(is_served, "an acquired record is in the reply", "{place}");
                let is_hidden = self.reads_committed && history.is_aborted(offset);
                ensure!(
                    !is_hidden,
                    "a read_committed share group gets no aborted record",
                    "{place}"
                );
            }
            if range.delivery_count > 1 {
                world.count(Event::SharedRecordsRedelivered);
            }
            if ledger.served_by.replace(node).is_some_and(|last| last != node) {
                world.count(Event::SharesReloaded);
            }
        }
    }
}
