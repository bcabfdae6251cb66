//! Incremental fetch sessions.

use kafka_protocol::messages::fetch_request::{FetchPartition, ForgottenTopic};

use super::fetch::{BATCH_BYTES, fetch_of, wanted};
use super::produce::fill;
use super::text;
use super::topics::Topic;
use crate::side::Side;

pub fn incremental(side: &mut Side, version: i16) {
    if version < 7 {
        return;
    }
    let (topic, missing) = (&Topic::new(side, "a", 3, &[]), &Topic::missing());
    fill(side, topic, 0, 1);
    let request = |id, epoch, parts: &[(&Topic, FetchPartition)]| {
        fetch_of(version, parts).with_session_id(id).with_session_epoch(epoch)
    };
    let forgetting = |partitions: &[i32]| {
        let forgotten = ForgottenTopic::default().with_partitions(partitions.into());
        vec![match version {
            ..13 => forgotten.with_topic(text(&topic.name)),
            _ => forgotten.with_topic_id(topic.id),
        }]
    };
    let both = [(topic, wanted(0, 0)), (topic, wanted(1, 0))];
    side.call("an unknown session", version, &request(12345, 1, &both));
    side.call("an epoch without a session", version, &request(0, 1, &both));
    side.call("epoch -2", version, &request(0, -2, &both));
    side.call("opening with no partitions", version, &request(0, 0, &[]));
    let id = side.call("opening", version, &request(0, 0, &both)).unwrap().session_id;
    side.call("an offset that has not moved", version, &request(id, 1, &[]));
    side.call("nothing new", version, &request(id, 2, &[(topic, wanted(0, 3))]));
    side.call("an old epoch", version, &request(id, 2, &[]));
    side.call("a skipped epoch", version, &request(id, 9, &[]));
    fill(side, topic, 1, 2);
    side.call("new records", version, &request(id, 3, &[]));
    side.call(
        "an added partition",
        version,
        &request(id, 4, &[(topic, wanted(2, 0)), (topic, wanted(1, 6))]),
    );
    (0..3).for_each(|partition| fill(side, topic, partition, 1));
    for epoch in 5..9 {
        side.call("taking turns", version, &request(id, epoch, &[]).with_max_bytes(BATCH_BYTES));
    }
    side.call(
        "forgetting",
        version,
        &request(id, 9, &[]).with_forgotten_topics_data(forgetting(&[0, 7])),
    );
    side.call(
        "adding errors",
        version,
        &request(id, 10, &[(topic, wanted(1, 99)), (missing, wanted(0, 0))]),
    );
    side.call("errors that last", version, &request(id, 11, &[]));
    side.call("an error mended", version, &request(id, 12, &[(topic, wanted(1, 9))]));
    let other = if version < 13 { 13 } else { 12 };
    side.call("another way to name topics", other, &request(id, 13, &[]));

    let next = side.call("replacing", version, &request(id, 0, &both)).unwrap().session_id;
    side.call("a replaced session", version, &request(id, 13, &[]));
    side.call(
        "forgetting all",
        version,
        &request(next, 1, &[]).with_forgotten_topics_data(forgetting(&[0, 1])),
    );
    side.call("an emptied session", version, &request(next, 2, &[]));
    let last = side.call("opening", version, &request(0, 0, &both)).unwrap().session_id;
    side.call("closing", version, &request(last, -1, &both));
    side.call("a closed session", version, &request(last, 1, &[]));
}
