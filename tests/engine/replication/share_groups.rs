//! A share group whose coordinator is on node A.

use std::sync::Arc;
use std::time::Duration;

use corelane::config::Overrides;
use corelane::coordinator::share::UNFINISHED_MAX;
use corelane::ids::{Lane, NodeId, OFFSETS_TOPIC, Offset, PartitionId};
use corelane::log::TICK;
use corelane::metadata::{BrokerStatus, FeatureLevel, Partition, Topic};
use kafka_protocol::ResponseError::{
    InvalidRecordState, InvalidRequest, ShareSessionLimitReached, UnsupportedVersion,
};
use kafka_protocol::messages::share_fetch_request::{
    AcknowledgementBatch, FetchPartition, FetchTopic,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::cluster::{A, ALL, B, Cluster, NEVER, TIMEOUT};
use super::transactions::marker;
use crate::sim::{Client, batch, produce_request};

const GROUP: &str = "g";
const ACCEPT: i8 = 1;
const EARLIEST: (&str, &str) = ("share.auto.offset.reset", "earliest");

/// A partition, an offset in it, and the delivery count.
type Delivered = (i32, Offset, i16);

/// A connection. Dropping it ends its sessions.
struct Member {
    client: Option<Client>,
    session_epoch: i32,
}

impl Member {
    fn call<R: Request + 'static>(
        &mut self,
        cluster: &mut Cluster,
        version: i16,
        request: R,
    ) -> R::Response {
        let mut client = self.client.take().unwrap();
        client.version = Some(version);
        let answer = cluster.machines[&A].executor.spawn(async move {
            let response = client.call(&request, NEVER, |response| response).await;
            (client, response.unwrap())
        });
        cluster.settle();
        loop {
            if let Some((client, response)) = answer.take() {
                self.client = Some(client);
                return response;
            }
            cluster.pass(TICK);
        }
    }

    fn fetching(
        &mut self,
        cluster: &Cluster,
        indexes: impl IntoIterator<Item = i32>,
    ) -> ShareFetchRequest {
        let partitions =
            indexes.into_iter().map(|index| FetchPartition::default().with_partition_index(index));
        let topic = FetchTopic::default().with_topic_id(cluster.id().topic.0);
        self.session_epoch += 1;
        ShareFetchRequest::default()
            .with_group_id(Some(GroupId(GROUP.into())))
            .with_member_id(Some("member".into()))
            .with_share_session_epoch(self.session_epoch - 1)
            .with_max_wait_ms(500)
            .with_min_bytes(1)
            .with_max_records(100)
            .with_topics(vec![topic.with_partitions(partitions.collect())])
    }

    /// From every partition.
    fn fetch(&mut self, cluster: &mut Cluster) -> Vec<Delivered> {
        let request =
            self.fetching(cluster, 0..cluster.image.partition_count_of(cluster.id().topic));
        delivered(self.call(cluster, 1, request))
    }

    /// Gives the error code.
    fn accept(&mut self, cluster: &mut Cluster, index: i32, first: Offset, count: i64) -> i16 {
        let mut request = self.fetching(cluster, [index]).with_max_records(0);
        request.topics[0].partitions[0].acknowledgement_batches.push(
            AcknowledgementBatch::default()
                .with_first_offset(first)
                .with_last_offset(first + count - 1)
                .with_acknowledge_types(vec![ACCEPT; count as usize]),
        );
        self.call(cluster, 1, request).responses[0].partitions[0].acknowledge_error_code
    }
}

fn delivered(response: ShareFetchResponse) -> Vec<Delivered> {
    assert_eq!(response.error_code, 0);
    let mut all = Vec::new();
    for partition in response.responses.iter().flat_map(|topic| &topic.partitions) {
        assert_eq!(partition.error_code, 0);
        for range in &partition.acquired_records {
            let offsets = range.first_offset..=range.last_offset;
            all.extend(offsets.map(|at| (partition.partition_index, at, range.delivery_count)));
        }
    }
    all
}

impl Cluster {
    fn sharing(settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(1);
        let own: Overrides =
            settings.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        cluster.image.set_group_configs(GROUP.into(), Arc::new(own));
        cluster.create_on_a(OFFSETS_TOPIC, 2, Lane(0));
        assert_eq!(cluster.share_beat(0), 0);
        cluster
    }

    fn member(&mut self, node: NodeId) -> Member {
        self.settle();
        Member { client: self.with_client(node, async |client| client).take(), session_epoch: 0 }
    }

    fn share_beat(&mut self, epoch: i32) -> i16 {
        let request = ShareGroupHeartbeatRequest::default()
            .with_group_id(GroupId(GROUP.into()))
            .with_member_id("member".into())
            .with_member_epoch(epoch)
            .with_subscribed_topic_names(Some(vec![TopicName("t".into())]));
        self.member(A).call(self, 1, request).error_code
    }

    fn grow_to(&mut self, count: usize) {
        let mut topic = Topic::clone(&self.image.topics[&self.id().topic]);
        let (replicas, isr) = (vec![A], vec![A]);
        topic
            .partitions
            .resize(count, Partition { replicas, isr, leader: Some(A), ..Partition::default() });
        self.image.insert_topic(Arc::new(topic));
        self.publish();
        self.pass(2 * TICK);
    }

    fn enqueue(&mut self, index: i32, value: &str) {
        let id = PartitionId { index, ..self.id() };
        let request = produce_request(&[(id, batch(self.clock.now_ms(), value))], -1, TIMEOUT);
        let leader = self.image.partition(id).unwrap().leader.unwrap();
        let response = self.member(leader).call(self, 13, request);
        assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    }
}

#[test]
fn a_group_starts_at_the_end_but_misses_nothing_of_a_partition_that_is_added_later() {
    let cluster = &mut Cluster::sharing(&[]);
    cluster.grow_to(2);
    (0..2).for_each(|index| cluster.enqueue(index, "old"));
    let mut member = cluster.member(A);
    let first_only = member.fetching(cluster, [0]);
    assert_eq!(delivered(member.call(cluster, 1, first_only)), []);
    assert_eq!(member.fetch(cluster), []);
    cluster.grow_to(3);
    cluster.enqueue(2, "new");
    assert_eq!(member.fetch(cluster), [(2, 0, 1)]);
    cluster.enqueue(1, "new");
    assert_eq!(member.fetch(cluster), [(1, 1, 1)]);
}

#[test]
fn a_group_can_start_some_time_ago() {
    let cluster = &mut Cluster::sharing(&[("share.auto.offset.reset", "by_duration:PT1S")]);
    cluster.enqueue(0, "old");
    cluster.pass(Duration::from_secs(2));
    cluster.enqueue(0, "recent");
    assert_eq!(cluster.member(A).fetch(cluster), [(0, 1, 1)]);
}

#[test]
fn a_read_committed_group_waits_for_an_open_transaction() {
    let cluster = &mut Cluster::sharing(&[EARLIEST, ("share.isolation.level", "read_committed")]);
    cluster.enqueue(0, "before");
    assert_eq!(cluster.transact(0, 0), Ok(1));
    cluster.enqueue(0, "behind");
    let mut member = cluster.member(A);
    assert_eq!(member.fetch(cluster), [(0, 0, 1)]);
    assert_eq!(cluster.mark(marker(0, true), false), Some(Ok(())));
    assert_eq!(member.fetch(cluster), [(0, 1, 1), (0, 2, 1)]);
}

#[test]
fn a_record_that_crashes_its_consumers_costs_no_other_partition_a_record() {
    for poisoned in 0..2 {
        let cluster = &mut Cluster::sharing(&[EARLIEST]);
        cluster.grow_to(2);
        (0..2).for_each(|index| cluster.enqueue(index, "job"));
        // So that both are loaded when the first fetch chooses.
        let mut member = cluster.member(A);
        let opening = member.fetching(cluster, 0..2).with_min_bytes(i32::MAX);
        assert_eq!(delivered(member.call(cluster, 1, opening)), [(0, 0, 1), (1, 0, 1)]);
        drop(member);
        let (mut member, mut crashes, mut done) = (cluster.member(A), 1, Vec::new());
        while let all @ [(index, offset, _), ..] = &member.fetch(cluster)[..] {
            if all.iter().any(|it| it.0 == poisoned) {
                drop(member);
                (member, crashes) = (cluster.member(A), crashes + 1);
            } else {
                assert_eq!(member.accept(cluster, *index, *offset, 1), 0);
                done.push(*index);
            }
        }
        assert_eq!((done, crashes), (vec![1 - poisoned], 5));
    }
}

#[test]
fn a_large_batch_is_not_starved_by_busy_neighbours() {
    let cluster = &mut Cluster::sharing(&[EARLIEST]);
    cluster.grow_to(3);
    (0..3).for_each(|index| cluster.enqueue(index, "small"));
    let mut member = cluster.member(A);
    let opening = member.fetching(cluster, 0..3).with_min_bytes(i32::MAX);
    assert_eq!(delivered(member.call(cluster, 1, opening)).len(), 3);
    cluster.enqueue(1, &"large".repeat(20_000));
    let fetches = [(); 2].map(|()| {
        [0, 2].into_iter().for_each(|index| cluster.enqueue(index, "small"));
        member.fetch(cluster)
    });
    assert_eq!(fetches, [vec![(0, 1, 1), (2, 1, 1)], vec![(0, 2, 1), (1, 1, 1), (2, 2, 1)]]);
}

#[test]
fn a_waiting_fetch_gets_a_record_when_its_lock_times_out_and_not_before() {
    let cluster = &mut Cluster::sharing(&[EARLIEST, ("share.record.lock.duration.ms", "15000")]);
    cluster.enqueue(0, "job");
    let (mut slow, mut other, start) = (cluster.member(A), cluster.member(A), cluster.clock.now());
    assert_eq!(slow.fetch(cluster), [(0, 0, 1)]);
    let request = other.fetching(cluster, [0]).with_member_id(Some("other".into()));
    assert_eq!(delivered(other.call(cluster, 1, request.with_max_wait_ms(30_000))), [(0, 0, 2)]);
    assert_eq!((cluster.clock.now() - start).as_secs(), 15);
}

#[test]
fn a_session_that_ends_on_a_deposed_leader_uses_up_no_delivery() {
    let cluster = &mut Cluster::sharing(&[EARLIEST]);
    cluster.enqueue(0, "job");
    let mut member = cluster.member(A);
    assert_eq!(member.fetch(cluster), [(0, 0, 1)]);
    cluster.elect(B, &ALL);
    drop(member);
    cluster.pass(Duration::from_secs(1));
    assert_eq!(cluster.member(B).fetch(cluster), [(0, 0, 1)]);
}

#[test]
fn records_that_take_the_offsets_of_lost_ones_are_delivered() {
    let cluster = &mut Cluster::sharing(&[EARLIEST]);
    cluster.enqueue(0, "kept");
    cluster.lose_power(B);
    cluster.set_followers(BrokerStatus::Fenced);
    cluster.set_isr(&[A]);
    cluster.enqueue(0, "lost");
    let mut member = cluster.member(A);
    assert_eq!(member.fetch(cluster), [(0, 0, 1), (0, 1, 1)]);
    assert_eq!(member.accept(cluster, 0, 0, 2), 0);
    cluster.start(B);
    cluster.elect_uncleanly(B);
    cluster.pass(Duration::from_secs(1));
    cluster.enqueue(0, "new");
    assert_eq!(cluster.member(B).fetch(cluster), [(0, 1, 1)]);
}

#[test]
fn a_leader_that_still_has_the_old_state_follows_a_reset() {
    use alter_share_group_offsets_request::*;
    let cluster = &mut Cluster::sharing(&[EARLIEST]);
    cluster.enqueue(0, "job");
    let mut member = cluster.member(A);
    assert_eq!(member.fetch(cluster), [(0, 0, 1)]);
    assert_eq!((member.accept(cluster, 0, 0, 1), cluster.share_beat(-1)), (0, 0));
    let topic = AlterShareGroupOffsetsRequestTopic::default()
        .with_topic_name(TopicName("t".into()))
        .with_partitions(vec![AlterShareGroupOffsetsRequestPartition::default()]);
    let reset = AlterShareGroupOffsetsRequest::default().with_group_id(GroupId(GROUP.into()));
    assert_eq!(member.call(cluster, 0, reset.with_topics(vec![topic])).error_code, 0);
    assert_eq!(cluster.member(A).fetch(cluster), [(0, 0, 1)]);
}

#[test]
fn one_connection_gets_few_sessions_few_unknown_partitions_and_no_endless_acknowledgement() {
    let cluster = &mut Cluster::sharing(&[EARLIEST]);
    let (mut member, full) = (cluster.member(A), ShareSessionLimitReached.code());
    let mut open = |id: i32, partitions: i32| {
        let request = member.fetching(cluster, 0..partitions).with_share_session_epoch(0);
        member.call(cluster, 1, request.with_member_id(Some(id.to_string().into()))).error_code
    };
    assert_eq!([open(0, 130), open(0, 129)], [full, 0]);
    assert_eq!([1, 2, 3, 4, 5, 6, 7, 8].map(|id| open(id, 0)), [0, 0, 0, 0, 0, 0, 0, full]);

    cluster.enqueue(0, "job");
    let mut member = cluster.member(A);
    assert_eq!(member.fetch(cluster), [(0, 0, 1)]);
    assert_eq!(member.accept(cluster, 0, 0, 1), 0);
    // Below the limit, the owner finds that the member does not hold them.
    let codes =
        [UNFINISHED_MAX, UNFINISHED_MAX + 1].map(|count| member.accept(cluster, 0, 0, count));
    assert_eq!(codes, [InvalidRecordState.code(), InvalidRequest.code()]);
}

#[test]
fn the_new_kinds_of_group_need_feature_level_2() {
    let cluster = &mut Cluster::new(1);
    cluster.image.feature_level = FeatureLevel::V1;
    cluster.create_on_a(OFFSETS_TOPIC, 2, Lane(0));
    let mut member = cluster.member(A);
    let fetch = member.fetching(cluster, [0]);
    let joining = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_member_id("member".into())
        .with_rebalance_timeout_ms(60_000)
        .with_subscribed_topic_names(Some(vec![TopicName("t".into())]))
        .with_topic_partitions(Some(Vec::new()));
    let codes = [
        cluster.share_beat(0),
        member.call(cluster, 1, fetch).error_code,
        member.call(cluster, 1, joining).error_code,
    ];
    assert_eq!(codes, [UnsupportedVersion.code(); 3]);
}
