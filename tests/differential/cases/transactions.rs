//! The requests of transactions, in both protocols of KIP-890.

use corelane::wire::batch::Codec;
use kafka_protocol::ResponseError::ConcurrentTransactions;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::*;

use super::fetch::{fetch_of, wanted};
use super::membership::Member;
use super::produce::produce_to;
use super::topics::{Topic, id_of};
use super::{offsets, text};
use crate::batches::{past_ms, timed};
use crate::side::Side;

/// Longer than the whole run.
const TIMEOUT_MS: i32 = 900_000;
/// The last version of EndTxn that leaves the epoch as it is.
const OLDER_END: i16 = 4;

/// A topic's name, and indexes in it.
type Partitions<'a> = (&'a str, &'a [i32]);

#[derive(Clone)]
struct Session {
    name: String,
    id: i64,
    epoch: i16,
}

fn init_of(name: &str) -> InitProducerIdRequest {
    InitProducerIdRequest::default()
        .with_transactional_id(Some(text(name)))
        .with_transaction_timeout_ms(TIMEOUT_MS)
}

fn description(names: &[&str]) -> DescribeTransactionsRequest {
    let names = names.iter().map(|name| text(name));
    DescribeTransactionsRequest::default().with_transactional_ids(names.collect())
}

impl Session {
    /// In epoch 1, so that there is an earlier one.
    fn new(side: &mut Side, suffix: &str) -> Self {
        let name = side.name(suffix);
        side.wait_until("it has loaded", (5, &init_of(&name)), |reply| reply.error_code == 0);
        let reply = side.call("a second producer", 5, &init_of(&name)).unwrap();
        Self { name, id: reply.producer_id.0, epoch: reply.producer_epoch }
    }

    /// What else a request might claim to be.
    fn impostors(&self) -> [(&'static str, Self); 5] {
        [
            ("an empty transactional id", Self { name: String::new(), ..self.clone() }),
            ("an unknown transactional id", Self { name: "missing".into(), ..self.clone() }),
            ("another producer id", Self { id: 1 << 60, ..self.clone() }),
            ("an earlier epoch", Self { epoch: self.epoch - 1, ..self.clone() }),
            ("a later epoch", Self { epoch: self.epoch + 1, ..self.clone() }),
        ]
    }

    fn adding(&self, topics: &[Partitions]) -> AddPartitionsToTxnRequest {
        let topics = topics.iter().map(|&(name, indexes)| {
            AddPartitionsToTxnTopic::default().with_name(text(name)).with_partitions(indexes.into())
        });
        AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.name))
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(topics.collect())
    }

    fn adding_group(&self, group: &str) -> AddOffsetsToTxnRequest {
        AddOffsetsToTxnRequest::default()
            .with_transactional_id(text(&self.name))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(text(group))
    }

    fn ending(&self, commits: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(text(&self.name))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commits)
    }

    fn writing(&self, side: &Side, version: i16, topic: &Topic, sequence: i32) -> ProduceRequest {
        let mut batch = timed(Codec::None, &[past_ms(side)]);
        batch.producer(self.id, self.epoch, sequence).transactional();
        produce_to(version, &[(topic, 0, batch.finish())])
            .with_transactional_id(Some(text(&self.name)))
    }

    /// Opens a transaction with one record in partition 0.
    fn write(&self, side: &mut Side, topic: &Topic, sequence: i32) {
        side.call("a partition", 3, &self.adding(&[(&topic.name, &[0])]));
        let request = self.writing(side, 11, topic, sequence);
        side.call_for_outcome("a batch in a transaction", 11, &request);
    }

    /// Waits until the markers are written, and compares the state.
    fn look(&self, side: &mut Side, case: &str) {
        let request = description(&[&self.name]);
        side.wait_until("the markers are written", (0, &request), |reply| {
            !reply.transaction_states[0].transaction_state.starts_with("Prepare")
        });
        side.call(case, 0, &request);
    }

    fn end(&mut self, side: &mut Side, version: i16, commits: bool) {
        let reply = side.call("an open transaction", version, &self.ending(commits)).unwrap();
        self.epoch = self.epoch.max(reply.producer_epoch);
        self.look(side, "after its end");
    }
}

fn look_at_log(side: &mut Side, topic: &Topic) {
    let all = fetch_of(12, &[(topic, wanted(0, 0))]);
    side.call("records and markers", 12, &all);
    side.call("committed records", 12, &all.with_isolation_level(1));
}

pub fn init(side: &mut Side, version: i16) {
    let (topic, session) = (Topic::new(side, "a", 1, &[]), Session::new(side, "a"));
    let request = init_of(&session.name);
    for timeout_ms in [-1, 0, TIMEOUT_MS + 1] {
        let request = request.clone().with_transaction_timeout_ms(timeout_ms);
        side.call(&format!("a timeout of {timeout_ms}"), version, &request);
    }
    session.write(side, &topic, 0);
    // Kafka has the client ask again while it aborts.
    side.wait_until("the abort is over", (version, &request), |reply| {
        reply.error_code != ConcurrentTransactions.code()
    });
    session.look(side, "after a new producer has come");
    look_at_log(side, &topic);
    let reply = side.call("a third producer", version, &request).unwrap();
    let known = |it: &Session| {
        init_of(&it.name).with_producer_id(it.id.into()).with_producer_epoch(it.epoch)
    };
    if version >= 3 {
        let session = Session { epoch: reply.producer_epoch, ..session };
        for (case, impostor) in &session.impostors()[2..] {
            side.call(case, version, &known(impostor));
        }
        side.call("its own epoch", version, &known(&session));
        side.call("the same again", version, &known(&session));
        let name = side.name("expired");
        side.call("an id that has expired", version, &known(&Session { name, ..session }));
    }
}

pub fn add_partitions(side: &mut Side, version: i16) {
    let (Topic { name, .. }, session) = (&Topic::new(side, "a", 3, &[]), Session::new(side, "a"));
    for (case, impostor) in session.impostors() {
        side.call(case, version, &impostor.adding(&[(name, &[0])]));
    }
    let cases: [(&str, &[Partitions]); 6] = [
        ("a missing partition", &[(name, &[0, 3, -1])]),
        ("a missing topic", &[(name, &[0]), ("missing", &[0])]),
        ("an internal topic", &[(name, &[0]), ("__consumer_offsets", &[0])]),
        ("one partition", &[(name, &[1])]),
        ("the same twice", &[(name, &[1, 1])]),
        ("no topics", &[]),
    ];
    for (case, topics) in cases {
        side.call(case, version, &session.adding(topics));
        session.look(side, &format!("after {case}"));
    }
}

pub fn add_offsets(side: &mut Side, version: i16) {
    let session = Session::new(side, "a");
    for (case, it) in session.impostors().into_iter().chain([("a group", session.clone())]) {
        side.call(case, version, &it.adding_group("billing"));
    }
    session.look(side, "with a group");
}

pub fn produce(side: &mut Side, version: i16) {
    let (topic, mut session) = (Topic::new(side, "a", 1, &[]), Session::new(side, "a"));
    let send = |side: &mut Side, case: &str, session: &Session, sequence| {
        let request = session.writing(side, version, &topic, sequence);
        side.call_for_outcome(case, version, &request);
    };
    for (case, impostor) in &session.impostors()[1..] {
        send(side, &format!("a transaction with {case}"), impostor, 0);
    }
    send(side, "a partition that was not added", &session, 0);
    side.call("a partition", 3, &session.adding(&[(&topic.name, &[0])]));
    send(side, "a partition that was added", &session, 0);
    send(side, "a second batch in a transaction", &session, 1);
    let plain =
        timed(Codec::None, &[past_ms(side)]).producer(session.id, session.epoch, 2).finish();
    let plain = produce_to(version, &[(&topic, 0, plain)]);
    side.call_for_outcome("a plain batch in a transaction", version, &plain);
    look_at_log(side, &topic);
    let late = session.clone();
    session.end(side, if version >= 12 { 5 } else { OLDER_END }, version % 2 == 0);
    send(side, "a batch after its transaction", &late, 2);
    look_at_log(side, &topic);
}

pub fn commit_offsets(side: &mut Side, version: i16) {
    let (Topic { name, .. }, mut session) =
        (&Topic::new(side, "a", 2, &[]), Session::new(side, "a"));
    let request = |it: &Session, member: &Member, offsets: &[(&str, i32, i64)]| {
        let topics = offsets.iter().map(|&(name, index, offset)| {
            let partition = TxnOffsetCommitRequestPartition::default()
                .with_partition_index(index)
                .with_committed_offset(offset);
            TxnOffsetCommitRequestTopic::default()
                .with_name(text(name))
                .with_topic_id(id_of(name))
                .with_partitions(vec![partition])
        });
        TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&it.name))
            .with_producer_id(it.id.into())
            .with_producer_epoch(it.epoch)
            .with_group_id(text(&member.group))
            .with_member_id(text(&member.id))
            .with_generation_id_or_member_epoch(member.generation)
            .with_group_instance_id(member.instance.map(text))
            .with_topics(topics.collect())
    };
    let (simple, one) = (Member::of(&side.name("simple")), [(name.as_str(), 0, 5)]);
    for (case, impostor) in &session.impostors()[1..] {
        side.call(case, version, &request(impostor, &simple, &one));
    }
    side.call("a group that was not added", version, &request(&session, &simple, &one));
    let fetch = offsets::fetch_of(7, &simple.group, Some(&[(name, &[0, 1])]));
    for (commits, offset) in [(true, 10), (false, 20)] {
        side.call("a group", 3, &session.adding_group(&simple.group));
        let offsets = [(name.as_str(), 0, offset), (name, 2, 1), ("missing", 0, 1)];
        side.call("an offset", version, &request(&session, &simple, &one));
        side.call("missing partitions", version, &request(&session, &simple, &offsets));
        side.call("a pending offset", 7, &fetch);
        side.call("only stable offsets", 7, &fetch.clone().with_require_stable(true));
        session.end(side, if version >= 5 { 5 } else { OLDER_END }, commits);
        side.call("after its transaction", 7, &fetch.clone().with_require_stable(true));
    }
    if version >= 3 {
        for (case, member) in Member::stable(side, "members").variants().into_iter().skip(1) {
            side.call("a group", 3, &session.adding_group(&member.group));
            side.call(case, version, &request(&session, &member, &one));
        }
    }
}

pub fn end(side: &mut Side, version: i16) {
    let (topic, mut session) = (Topic::new(side, "a", 1, &[]), Session::new(side, "a"));
    side.call("a commit of nothing", version, &session.ending(true));
    for (sequence, commits) in [(0, true), (i32::from(version <= OLDER_END), false)] {
        session.write(side, &topic, sequence);
        for (case, impostor) in session.impostors() {
            side.call(case, version, &impostor.ending(commits));
        }
        let before = session.clone();
        session.end(side, version, commits);
        side.call("the same again", version, &before.ending(commits));
        side.call("the other outcome", version, &before.ending(!commits));
        look_at_log(side, &topic);
    }
    side.call("a commit after an abort", version, &session.ending(true));
    side.call("an abort of nothing", version, &session.ending(false));
    session.look(side, "after an abort of nothing");

    let name = side.name("slow");
    let request = init_of(&name).with_transaction_timeout_ms(1);
    let reply = side.call("a short timeout", 5, &request).unwrap();
    let slow = Session { name, id: reply.producer_id.0, epoch: reply.producer_epoch };
    side.call("a partition", 3, &slow.adding(&[(&topic.name, &[0])]));
    side.wait_until("it has timed out", (0, &description(&[&slow.name])), |reply| {
        &*reply.transaction_states[0].transaction_state == "CompleteAbort"
    });
    slow.look(side, "after its timeout");
    side.call("a commit after its timeout", version, &slow.ending(true));
    side.call("an abort after its timeout", version, &slow.ending(false));
}

pub fn write_markers(side: &mut Side, version: i16) {
    let (topic, session) = (Topic::new(side, "a", 1, &[]), Session::new(side, "a"));
    session.write(side, &topic, 0);
    let newer = ("the transaction's own epoch, in the newer protocol", 1, 0, &*topic.name, 0);
    let cases = [
        ("a missing partition", 1, 0, &*topic.name, 1),
        ("a missing topic", 1, 0, "missing", 0),
        ("an earlier epoch", 0, 0, &topic.name, 0),
        ("an abort", 1, 3, &topic.name, 0),
        ("the same again", 1, 3, &topic.name, 0),
        ("an earlier coordinator", 1, 2, &topic.name, 0),
    ];
    for asked @ (case, epoch, coordinator_epoch, name, index) in
        [newer].into_iter().filter(|_| version >= 2).chain(cases)
    {
        let place = WritableTxnMarkerTopic::default().with_name(text(name));
        let marker = WritableTxnMarker::default()
            .with_producer_id(session.id.into())
            .with_producer_epoch(epoch)
            .with_coordinator_epoch(coordinator_epoch)
            .with_transaction_version(if asked == newer { 2 } else { 0 })
            .with_topics(vec![place.with_partition_indexes(vec![index])]);
        side.call(case, version, &WriteTxnMarkersRequest::default().with_markers(vec![marker]));
    }
    side.call("no markers", version, &WriteTxnMarkersRequest::default());
    look_at_log(side, &topic);
}

pub fn describe(side: &mut Side, version: i16) {
    let Session { name, .. } = &Session::new(side, "a");
    side.call("no ids", version, &description(&[]));
    side.call("odd ids", version, &description(&[name, "missing", "", name]));
}

pub fn describe_producers(side: &mut Side, version: i16) {
    let (topic, mut session) = (Topic::new(side, "a", 2, &[]), Session::new(side, "a"));
    let request = |name: &str, indexes: &[i32]| {
        let topic = describe_producers_request::TopicRequest::default().with_name(text(name));
        DescribeProducersRequest::default()
            .with_topics(vec![topic.with_partition_indexes(indexes.into())])
    };
    side.call("a missing partition", version, &request(&topic.name, &[2]));
    side.call("a missing topic", version, &request("missing", &[0]));
    for (end_version, sequence) in [(OLDER_END, 0), (5, 1)] {
        session.write(side, &topic, sequence);
        side.call("an open transaction", version, &request(&topic.name, &[0, 1]));
        session.end(side, end_version, true);
        side.call("after a marker", version, &request(&topic.name, &[0]));
    }
}

pub fn list(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 1, &[]);
    let [idle, open] = ["idle", "open"].map(|suffix| Session::new(side, suffix));
    open.write(side, &topic, 0);
    let all = ListTransactionsRequest::default;
    side.call("all", version, &all());
    for states in [&["Ongoing"][..], &["Empty", "ongoing", "Dead"], &["x"]] {
        let request = all().with_state_filters(states.iter().map(|state| text(state)).collect());
        side.call(&format!("states {states:?}"), version, &request);
    }
    side.call("a producer", version, &all().with_producer_id_filters(vec![idle.id.into()]));
    if version >= 1 {
        side.call("older than an hour", version, &all().with_duration_filter(3_600_000));
    }
    for pattern in [".*-open", "open", "", "("].into_iter().filter(|_| version >= 2) {
        let request = all().with_transactional_id_pattern(Some(text(pattern)));
        side.call(&format!("the pattern {pattern:?}"), version, &request);
    }
}
