//! Who takes a write, when it is acknowledged, and when consumers see it.

use std::time::Duration;

use kafka_protocol::ResponseError::{
    InvalidRequiredAcks, NotEnoughReplicas, NotLeaderOrFollower, RequestTimedOut,
};
use rdkafka::error::RDKafkaErrorCode;

use crate::support::{
    ALL, BY_NAME, Flow, LATEST, Layout, MAX_TIMESTAMP, PATIENCE, Producer, batch_of, fetch_request,
    produce_request, values_in,
};

#[test]
fn only_the_leader_serves_and_the_others_name_it() {
    let cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[1, 2], &[]);
    let leader_port = cluster.connect_leader("orders", 0).stream.peer_addr().unwrap().port();
    let (follower, bystander) = (2, 3);
    for broker in [follower, bystander] {
        let mut other = cluster.connect(broker);
        let reply = other.call(BY_NAME, &produce_request("orders", 0, 1, batch_of(&["astray"])));
        let write = &reply.responses[0].partition_responses[0];
        assert_eq!(write.error_code, NotLeaderOrFollower.code());
        assert_eq!(write.current_leader.leader_id, 1);
        assert_eq!(reply.node_endpoints[0].port, i32::from(leader_port));

        let mut request = fetch_request("orders", 0, 0, PATIENCE);
        request.topics[0].topic_id = other.metadata(&["orders"]).topics[0].topic_id;
        let reply = other.call(16, &request);
        let read = &reply.responses[0].partitions[0];
        assert_eq!(read.error_code, NotLeaderOrFollower.code());
        assert_eq!(read.current_leader.leader_id, 1);
        assert_eq!(other.offset_at("orders", 0, LATEST), Err(NotLeaderOrFollower));

        // Without a reply, closing is the only way to send the client elsewhere.
        other.send_produce("orders", 0, 0, batch_of(&["astray"]));
        assert!(other.gets_closed());
    }
    Producer::new(&cluster.address(bystander), &[]).write("orders", 0, &["redirected"]);
    assert_eq!(cluster.values("orders", 0), ["redirected"]);
}

#[test]
fn acks_0_is_stored_and_gets_no_reply() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    leader.send_produce("orders", 0, 0, batch_of(&["unanswered"]));
    // Replies come in order, and this call checks that the first one is its own.
    assert_eq!(leader.produce("orders", 0, 1, &["answered"]), Ok(1));
    assert_eq!(leader.produce("orders", 0, 2, &["no such level"]), Err(InvalidRequiredAcks));

    let producer = cluster.producer(&["acks=0"]);
    producer.write("orders", 0, &["from a real client"]);
    let values: Vec<_> =
        cluster.consumer("orders", 0).read(3).into_iter().map(|r| r.value).collect();
    assert_eq!(values, ["unanswered", "answered", "from a real client"]);
}

#[test]
fn acks_all_and_consumers_wait_for_the_whole_isr_and_acks_1_does_not() {
    let cluster = Layout::combined(3).proxied().with("replica.lag.time.max.ms=600000").start();
    // Two copies would meet the minimum, and still are not the whole ISR.
    cluster.create_topic_on("orders", &[1, 2, 3], &["min.insync.replicas=2"]);
    let mut leader = cluster.connect_leader("orders", 0);
    assert_eq!(leader.produce("orders", 0, ALL, &["everywhere"]), Ok(0));

    cluster.set_flow(3, 1, Flow::Stall);
    assert_eq!(leader.produce("orders", 0, 1, &["one"]), Ok(1));
    let impatient =
        produce_request("orders", 0, ALL, batch_of(&["timed out"])).with_timeout_ms(200);
    let reply = leader.call(BY_NAME, &impatient);
    assert_eq!(reply.responses[0].partition_responses[0].error_code, RequestTimedOut.code());
    let mut writer = cluster.connect(1);
    let waiting = writer.send_produce("orders", 0, ALL, batch_of(&["all"]));

    let above = leader.fetch("orders", 0, 1, Duration::from_millis(200)).unwrap();
    assert_eq!((above.high_watermark, values_in(&above)), (1, vec![]));
    assert_eq!(leader.offset_at("orders", 0, MAX_TIMESTAMP).map(|(at, _)| at < 1), Ok(true));
    let consumer = cluster.consumer("orders", 0);
    assert_eq!(consumer.watermarks("orders", 0), (0, 1));
    assert_eq!(consumer.read_to_end().len(), 1);
    assert!(!writer.has_reply());

    cluster.set_flow(3, 1, Flow::Pass);
    assert_eq!(writer.produced(waiting), Ok(3));
    let values: Vec<_> = consumer.read(3).into_iter().map(|record| record.value).collect();
    assert_eq!(values, ["one", "timed out", "all"]);
}

#[test]
fn below_min_isr_acks_all_is_refused_and_nothing_is_written() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[1, 2], &["min.insync.replicas=2"]);
    cluster.producer(&[]).write("orders", 0, &["before"]);
    cluster.kill(2);
    cluster.wait_for_isr("orders", &[1]);

    let mut leader = cluster.connect_leader("orders", 0);
    assert_eq!(leader.produce("orders", 0, ALL, &["refused"]), Err(NotEnoughReplicas));
    let producer = cluster.producer(&["retries=0"]);
    producer.send("orders", Some(0), None, "refused");
    assert_eq!(producer.flush(), [Err(RDKafkaErrorCode::NotEnoughReplicas)]);
    assert_eq!(leader.produce("orders", 0, 1, &["one copy"]), Ok(1));
    assert_eq!(cluster.values("orders", 0), ["before"]);

    cluster.start(2);
    cluster.wait_for_isr("orders", &[1, 2]);
    assert_eq!(leader.produce("orders", 0, ALL, &["after"]), Ok(2));
    assert_eq!(cluster.values("orders", 0), ["before", "one copy", "after"]);
}
