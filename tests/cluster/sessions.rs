//! Incremental fetch sessions.

use std::collections::BTreeSet;
use std::time::Duration;

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::{DeleteTopicsRequest, FetchRequest, FetchResponse};
use uuid::Uuid;

use crate::support::{Cluster, Connection, Layout, PATIENCE, topic_name, wait_until};

const BY_NAME: i16 = 12;
const BY_ID: i16 = 17;
/// Longer than a test waits for a reply, so that only a wake-up can end such a fetch.
const UNTIL_WOKEN: Duration = PATIENCE.saturating_mul(2);

/// A partition in a reply: its index, error code and high watermark, and whether it has records.
type Told = (i32, i16, i64, bool);

/// A consumer of the topic `t`.
struct Fetcher {
    connection: Connection,
    version: i16,
    topic_id: Uuid,
    id: i32,
    epoch: i32,
}

impl Fetcher {
    /// Opens a session at the start of the first `partitions`, and returns the first reply too.
    fn open(cluster: &Cluster, version: i16, partitions: i32) -> (Self, Vec<Told>) {
        let mut connection = cluster.connect(1);
        let topic_id = connection.metadata(&["t"]).topics[0].topic_id;
        // The shard that owns a partition may hear of it after the one that serves the connection.
        for index in 0..partitions {
            wait_until("it is led", || connection.fetch("t", index, 0, Duration::ZERO).is_ok());
        }
        let mut fetcher = Self { connection, version, topic_id, id: 0, epoch: 0 };
        let told = fetcher.poll(&(0..partitions).map(|index| (index, 0)).collect::<Vec<_>>());
        (fetcher, told)
    }

    /// The next request, which moves these partitions to these offsets.
    fn request(&mut self, moves: &[(i32, i64)], wait: Duration) -> FetchRequest {
        let partitions = moves.iter().map(|&(index, offset)| {
            let partition = FetchPartition::default().with_partition(index);
            partition.with_fetch_offset(offset).with_partition_max_bytes(1 << 20)
        });
        let topic = FetchTopic::default().with_topic(topic_name("t")).with_topic_id(self.topic_id);
        self.epoch += 1;
        FetchRequest::default()
            .with_session_id(self.id)
            .with_session_epoch(self.epoch - 1)
            .with_max_wait_ms(wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_topics(vec![topic.with_partitions(partitions.collect())])
    }

    fn take(&mut self, response: FetchResponse) -> Vec<Told> {
        assert_eq!(response.error_code, 0);
        self.id = response.session_id;
        let partitions = response.responses.into_iter().flat_map(|topic| topic.partitions);
        partitions
            .map(|p| {
                (p.partition_index, p.error_code, p.high_watermark, !p.records.unwrap().is_empty())
            })
            .collect()
    }

    fn call(&mut self, request: &FetchRequest) -> Vec<Told> {
        let response = self.connection.call(self.version, request);
        self.take(response)
    }

    fn poll(&mut self, moves: &[(i32, i64)]) -> Vec<Told> {
        let request = self.request(moves, Duration::ZERO);
        self.call(&request)
    }

    /// Parks a fetch, and returns the reply that `event` brings about.
    fn woken_by(&mut self, moves: &[(i32, i64)], event: impl FnOnce()) -> Vec<Told> {
        let request = self.request(moves, UNTIL_WOKEN);
        let sent = self.connection.send(self.version, &request).unwrap();
        event();
        let response = self.connection.receive::<FetchRequest>(self.version, sent).unwrap();
        self.take(response)
    }
}

fn write(cluster: &Cluster, partition: i32) {
    wait_until("it is written", || cluster.connect(1).produce("t", partition, -1, &["x"]).is_ok());
}

#[test]
fn a_reply_names_only_the_partitions_that_changed() {
    for version in [BY_NAME, BY_ID] {
        let cluster = Layout::combined(1).start();
        cluster.create_topic("t", 20, 1, &[]);
        let (mut fetcher, first) = Fetcher::open(&cluster, version, 20);
        assert_eq!(first, (0..20).map(|index| (index, 0, 0, false)).collect::<Vec<_>>());
        assert_eq!(fetcher.poll(&[]), []);

        // Neighbours lie on different shards.
        assert_eq!(fetcher.woken_by(&[], || write(&cluster, 6)), [(6, 0, 1, true)]);
        assert_eq!(fetcher.poll(&[]), [(6, 0, 1, true)], "it is repeated until the offset moves");
        assert_eq!(fetcher.woken_by(&[(6, 1)], || write(&cluster, 7)), [(7, 0, 1, true)]);
        assert_eq!(fetcher.poll(&[(7, 1)]), []);
        write(&cluster, 6);
        assert_eq!(fetcher.woken_by(&[], || ()), [(6, 0, 2, true)]);

        let topic = ForgottenTopic::default().with_topic(topic_name("t"));
        let forgotten = vec![topic.with_topic_id(fetcher.topic_id).with_partitions(vec![6])];
        let request = fetcher.request(&[], Duration::ZERO).with_forgotten_topics_data(forgotten);
        assert_eq!(fetcher.call(&request), []);
        assert_eq!(fetcher.connection.call(version, &request).error_code, 71);
    }
}

#[test]
fn partitions_take_turns_under_the_size_limit() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("t", 4, 1, &[]);
    (0..4).for_each(|partition| write(&cluster, partition));
    let (mut fetcher, _) = Fetcher::open(&cluster, BY_ID, 4);
    let served = (0..4).map(|_| {
        let request = fetcher.request(&[], UNTIL_WOKEN).with_max_bytes(1);
        let [(index, 0, 1, true)] = fetcher.call(&request)[..] else { panic!("not one batch") };
        index
    });
    assert_eq!(served.collect::<BTreeSet<_>>().len(), 4);
}

#[test]
fn a_session_hears_of_a_deleted_topic_and_follows_its_name() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("t", 1, 1, &[]);
    let (mut fetcher, _) = Fetcher::open(&cluster, BY_NAME, 1);
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![topic_name("t")]);
    let told = fetcher.woken_by(&[], || drop(cluster.connect(1).call(5, &delete)));
    assert!(matches!(told[..], [(0, 3 | 6, -1, false)]), "{told:?}");
    cluster.create_topic("t", 1, 1, &[]);
    wait_until("the new topic is idle", || fetcher.poll(&[]).is_empty());
    assert_eq!(fetcher.woken_by(&[], || write(&cluster, 0)), [(0, 0, 1, true)]);
}

#[test]
fn without_a_slot_a_consumer_is_served_in_full() {
    let cluster = Layout::combined(1).with("max.incremental.fetch.session.cache.slots=0").start();
    cluster.create_topic("t", 2, 1, &[]);
    let (mut fetcher, told) = Fetcher::open(&cluster, BY_ID, 2);
    assert_eq!((fetcher.id, told.len()), (0, 2));
    let request = fetcher.request(&[], Duration::ZERO);
    assert_eq!(fetcher.connection.call(BY_ID, &request).error_code, 70);
}
