//! What a real client would hide: held requests, late ones, and the newer protocol of KIP-890.

use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::{
    DescribeTransactionsRequest, EndTxnRequest, FindCoordinatorRequest, InitProducerIdRequest,
    ProduceRequest, TransactionalId,
};

use super::{STATE_TOPIC, expect_committed, small};
use crate::support::{
    ALL, Cluster, Connection, Layout, now_ms, numbered, produce_request, wait_for, wait_until,
};

/// The first version of Produce that adds its partitions to the transaction.
const ADDING: i16 = 12;

#[derive(Clone, Copy)]
struct Session {
    id: i64,
    epoch: i16,
}

fn name() -> TransactionalId {
    TransactionalId("payments".into())
}

fn connect_coordinator(cluster: &Cluster) -> Connection {
    let find = FindCoordinatorRequest::default().with_key_type(1).with_key(name().0);
    let mut any = cluster.connect(cluster.running_brokers()[0]);
    wait_until("there is a coordinator", || any.call(3, &find).error_code == 0);
    cluster.connect(cluster.leader(STATE_TOPIC, 0))
}

fn phase(cluster: &Cluster) -> String {
    let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![name()]);
    let state = connect_coordinator(cluster).call(0, &request).transaction_states.remove(0);
    state.transaction_state.to_string()
}

impl Session {
    fn start(cluster: &Cluster) -> Self {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(name()))
            .with_transaction_timeout_ms(300_000);
        let reply = wait_for("the coordinator has loaded", || {
            Some(connect_coordinator(cluster).call(5, &request)).filter(|it| it.error_code == 0)
        });
        Self { id: reply.producer_id.0, epoch: reply.producer_epoch }
    }

    fn batch(self, topic: &str, sequence: i32, value: &str) -> ProduceRequest {
        let mut builder = BatchBuilder::new(Codec::None);
        builder.producer(self.id, self.epoch, sequence).transactional();
        builder.push(now_ms(), None, Some(value.as_bytes()), &[]);
        produce_request(topic, 0, ALL, builder.finish()).with_transactional_id(Some(name()))
    }

    fn commit(&mut self, coordinator: &mut Connection) {
        let request = EndTxnRequest::default()
            .with_transactional_id(name())
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch);
        let reply = coordinator.call(5, &request.with_committed(true));
        assert_eq!((reply.error_code, reply.producer_epoch), (0, self.epoch + 1));
        self.epoch += 1;
    }
}

fn error_of(
    leader: &mut Connection,
    version: i16,
    batch: &ProduceRequest,
) -> Option<ResponseError> {
    leader.call(version, batch).responses[0].partition_responses[0].error_code.err()
}

/// Two brokers, of which the coordinator leads `near` and the other `far`.
fn two_brokers() -> (Cluster, Session, [i32; 2]) {
    let layout = small(Layout::separate(2, 1)).with("transaction.state.log.replication.factor=1");
    let cluster = layout.start();
    let session = Session::start(&cluster);
    let coordinator = cluster.leader(STATE_TOPIC, 0);
    cluster.create_topic_on("near", &[coordinator], &[]);
    cluster.create_topic_on("far", &[3 - coordinator], &[]);
    (cluster, session, [coordinator, 3 - coordinator])
}

#[test]
fn back_to_back_transactions_with_pipelined_batches_meet_no_error() {
    let (cluster, mut session, _) = two_brokers();
    let (mut coordinator, values) = (connect_coordinator(&cluster), numbered("order", 0..60));
    let mut leaders = ["near", "far"].map(|topic| (topic, cluster.connect_leader(topic, 0)));
    for values in values.chunks(3) {
        for (topic, leader) in &mut leaders {
            let batches = (0..).zip(values).map(|(at, value)| session.batch(topic, at, value));
            let sent: Vec<_> = batches.map(|batch| leader.send(ADDING, &batch).unwrap()).collect();
            for id in sent {
                leader.produced(id).unwrap();
            }
        }
        session.commit(&mut coordinator);
    }
    ["near", "far"].into_iter().for_each(|topic| expect_committed(&cluster, (topic, 0), &values));
}

#[test]
fn a_batch_outside_a_transaction_is_refused_and_holds_no_reader_back() {
    let (cluster, mut session, _) = two_brokers();
    let (first, mut far) = (session, cluster.connect_leader("far", 0));
    let batch = first.batch("far", 0, "stray");
    assert_eq!(error_of(&mut far, 10, &batch), Some(InvalidTxnState));
    assert_eq!(error_of(&mut far, 11, &batch), Some(TransactionAbortable));
    let nameless = batch.clone().with_transactional_id(None);
    assert_eq!(error_of(&mut far, ADDING, &nameless), Some(TransactionalIdAuthorizationFailed));

    let mut near = cluster.connect_leader("near", 0);
    assert_eq!(error_of(&mut near, ADDING, &first.batch("near", 0, "order")), None);
    session.commit(&mut connect_coordinator(&cluster));
    assert_eq!(error_of(&mut far, ADDING, &batch), Some(InvalidProducerEpoch));
    assert_eq!(far.produce("far", 0, ALL, &["plain"]), Ok(0));
    expect_committed(&cluster, ("far", 0), &["plain"]);
}

#[test]
fn a_marker_reaches_a_broker_that_was_down_from_a_coordinator_that_has_restarted() {
    let (mut cluster, mut session, [coordinator, other]) = two_brokers();
    for topic in ["near", "far"] {
        let batch = session.batch(topic, 0, "order");
        assert_eq!(error_of(&mut cluster.connect_leader(topic, 0), ADDING, &batch), None);
    }
    cluster.kill(other);
    session.commit(&mut connect_coordinator(&cluster));
    let (mut near, next) = (cluster.connect(coordinator), session.batch("near", 0, "next"));
    assert_eq!(error_of(&mut near, ADDING, &next), Some(NotEnoughReplicas));
    assert_eq!(phase(&cluster), "PrepareCommit");
    cluster.kill(coordinator);
    cluster.start_all();
    ["near", "far"].into_iter().for_each(|it| expect_committed(&cluster, (it, 0), &["order"]));
    wait_until("the transaction is complete", || phase(&cluster) == "CompleteCommit");
}

#[test]
fn a_transaction_ends_although_one_of_its_topics_was_deleted() {
    let (cluster, mut session, _) = two_brokers();
    for topic in ["far", "near"] {
        let batch = session.batch(topic, 0, "order");
        assert_eq!(error_of(&mut cluster.connect_leader(topic, 0), ADDING, &batch), None);
    }
    cluster.run("topics --delete --topic far");
    session.commit(&mut connect_coordinator(&cluster));
    wait_until("the transaction is complete", || phase(&cluster) == "CompleteCommit");
    expect_committed(&cluster, ("near", 0), &["order"]);
}

#[test]
fn a_slow_request_to_the_coordinator_names_the_disk_or_the_follower() {
    let layout = small(Layout::separate(2, 1)).with("transaction.state.log.replication.factor=2");
    let cluster = layout.with("replica.straggler.time.max.ms=60000").gated().start();
    Session::start(&cluster);
    let request = InitProducerIdRequest::default()
        .with_transactional_id(Some(name()))
        .with_transaction_timeout_ms(300_000);
    let write = |it: &mut Connection| assert_eq!(it.call(5, &request).error_code, 0);
    crate::traffic::check_blame(&cluster, (cluster.leader(STATE_TOPIC, 0), STATE_TOPIC), write);
}
