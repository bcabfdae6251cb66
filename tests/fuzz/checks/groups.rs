//! A record of `__consumer_offsets` is skipped, or gives a group that can go on and be loaded again.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use corelane::config::{GroupConfig, NodeConfig};
use corelane::coordinator::group::Coordinator;
use corelane::coordinator::{Activity, Loader, StateMachine, TurnContext};
use corelane::ids::{Offset, TopicId};
use corelane::wire::consumer_protocol::{self, Assignment};
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::{Input, Outcome, in_proportion, within};

const TOPIC: Uuid = Uuid::from_u128(7);
const OFFSET: i64 = 424_242;
const LONGEST_SESSION: Duration = Duration::from_millis(i32::MAX as u64);

static CONFIG: LazyLock<GroupConfig> =
    LazyLock::new(|| NodeConfig::from_pairs(&[]).unwrap().groups);

/// A key and a value in every version that Kafka has written, and what loading it must show.
static SAMPLES: LazyLock<Vec<([Vec<u8>; 2], String)>> = LazyLock::new(|| {
    let offsets = (0..=4).map(|version| (offset(version), OFFSET.to_string()));
    let groups = (0..=4).map(|version| (group(version), "second-host".to_owned()));
    let shown = ["group_epoch: 6", "third-host", "partitions: [3]"].map(str::to_owned);
    let shared = share_group().into_iter().zip(["group_epoch: 8", "start: 21"].map(str::to_owned));
    offsets.chain(groups).chain(consumer_group().into_iter().zip(shown)).chain(shared).collect()
});

struct Fields {
    bytes: Vec<u8>,
    is_flexible: bool,
}

impl Fields {
    fn new(version: i16) -> Self {
        Self { bytes: version.to_be_bytes().to_vec(), is_flexible: version == 4 }
    }

    fn length(&mut self, length: usize, width: usize) {
        match self.is_flexible {
            true => self.bytes.put_u8(length as u8 + 1),
            false => self.bytes.put_uint(length as u64, width),
        }
    }

    fn texts(&mut self, texts: &[&str]) {
        for text in texts {
            self.length(text.len(), 2);
            self.bytes.put_slice(text.as_bytes());
        }
    }

    fn put_if(&mut self, is_present: bool, field: &[u8]) {
        self.bytes.put_slice(if is_present { field } else { &[] });
    }
}

fn offset(version: i16) -> [Vec<u8>; 2] {
    let (mut key, mut value) = (Fields::new(version.min(1)), Fields::new(version));
    key.texts(&["g", "t"]);
    key.bytes.put_i32(3);
    value.bytes.put_i64(OFFSET);
    value.put_if(version >= 3, &5_i32.to_be_bytes());
    value.texts(&["note"]);
    value.bytes.put_i64(0);
    value.put_if(version == 1, &1000_i64.to_be_bytes());
    value.put_if(version == 4, &[&[1, 0, 16], &TOPIC.as_bytes()[..]].concat());
    [key.bytes, value.bytes]
}

fn group(version: i16) -> [Vec<u8>; 2] {
    let (mut key, mut value) = (Fields::new(2), Fields::new(version));
    key.texts(&["g"]);
    value.texts(&["consumer"]);
    value.bytes.put_i32(6);
    value.texts(&["range", "a"]);
    value.put_if(version >= 2, &0_i64.to_be_bytes());
    value.length(2, 4);
    for (id, host) in [("a", "first-host"), ("b", "second-host")] {
        value.texts(&[id, id][..if version >= 3 { 2 } else { 1 }]);
        value.texts(&["client", host]);
        value.put_if(version >= 1, &30_000_i32.to_be_bytes());
        value.bytes.put_i32(10_000);
        let share = Assignment::from([("t".to_owned(), vec![3])]);
        for bytes in [consumer_protocol::subscription(&["t"]), consumer_protocol::assignment(share)]
        {
            value.length(bytes.len(), 4);
            value.bytes.put(bytes);
        }
        value.put_if(version == 4, &[0]);
    }
    value.put_if(version == 4, &[0]);
    [key.bytes, value.bytes]
}

/// The records of a group of the `consumer` protocol, of its member, and of what that one holds.
fn consumer_group() -> [[Vec<u8>; 2]; 3] {
    let flexible = || Fields { is_flexible: true, ..Fields::new(0) };
    let [mut group, mut member, mut held] = [(); 3].map(|()| flexible());
    group.bytes.put_slice(&[0, 0, 0, 6, 0]);
    member.texts(&["instance", "rack", "client", "third-host"]);
    member.length(1, 4);
    member.texts(&["t", "t.*"]);
    member.bytes.put_i32(30_000);
    member.texts(&["range"]);
    // One tagged field, number 10,000, with a session timeout of 65,536 ms.
    member.bytes.put_slice(&[1, 0x90, 0x4e, 4, 0, 1, 0, 0]);
    held.bytes.put_slice(&[0, 0, 0, 6, 0, 0, 0, 5, 0]);
    held.length(1, 4);
    held.bytes.put_slice(TOPIC.as_bytes());
    held.length(1, 4);
    held.bytes.put_i32(3);
    held.bytes.put_u8(0);
    held.length(0, 4);
    held.bytes.put_u8(0);
    [(3, group), (5, member), (8, held)].map(|(kind, value)| {
        let mut key = Fields::new(kind);
        key.texts(&["c", "a"][..if kind == 3 { 1 } else { 2 }]);
        [key.bytes, value.bytes]
    })
}

/// The records of a share group, and of its state in a partition.
fn share_group() -> [[Vec<u8>; 2]; 2] {
    let [mut group_key, mut group, mut key, mut state] = [3, 0, 10_000, 0].map(Fields::new);
    group_key.texts(&["s"]);
    // An epoch, and the empty tagged field number 10,001.
    group.bytes.put_slice(&[0, 0, 0, 8, 1, 0x91, 0x4e, 0]);
    key.texts(&["s"]);
    key.bytes.put_slice(TOPIC.as_bytes());
    key.bytes.put_i32(3);
    // A leader epoch, the topic's first size, a token and a sequence. Offsets 21 and 22 of 30 have
    // had one delivery.
    state.bytes.put_bytes(1, 4 + 4 + 8 + 8);
    state.bytes.put_slice(&[0, 0, 0, 5, 2, 60, 42, 4, 2]);
    [[group_key.bytes, group.bytes], [key.bytes, state.bytes]]
}

#[derive(Clone)]
struct Log(Vec<Bytes>);

impl TurnContext for Log {
    fn append(&mut self, batch: Bytes) -> Result<Offset, ResponseError> {
        self.0.push(batch);
        Ok(self.replicated())
    }

    fn leadership(&self) -> corelane::coordinator::Leadership {
        unreachable!("groups do not ask")
    }

    fn topic_name(&self, _: TopicId) -> Option<StrBytes> {
        Some("t".into())
    }

    fn batch_bytes_max(&self) -> usize {
        1 << 20
    }

    fn is_only_replica(&self) -> bool {
        false
    }

    fn replicated(&self) -> Offset {
        self.0.len() as Offset
    }

    fn topic_id(&self, _: &str) -> Option<TopicId> {
        Some(TopicId(TOPIC))
    }

    fn random_id(&mut self) -> Uuid {
        Uuid::nil()
    }

    fn spare_bytes(&self, _: Activity) -> usize {
        usize::MAX
    }

    fn warn(&self, _: &'static str, _: std::fmt::Arguments<'_>) {}
}

impl Log {
    /// Also returns how many records were skipped.
    fn load(&mut self, now: Instant) -> (Coordinator, usize) {
        let mut loader = Loader::<Coordinator>::default();
        for batch in &self.0 {
            // A member takes about 300 bytes in memory, and each byte may claim one.
            within(400 * batch.len() + (32 << 10), || loader.replay(batch).unwrap());
        }
        let skipped = loader.skipped();
        (loader.finish(CONFIG.clone(), now, 0, self), skipped)
    }

    /// All that clients can see, once what is due has been done.
    fn view(&mut self, coordinator: &mut Coordinator, now: Instant, now_ms: i64) -> String {
        coordinator.turn(now, now_ms, self);
        let (mut turn, mut view) = (coordinator.turn(now, now_ms, self), String::new());
        for listed in turn.list(&Default::default()) {
            if let Some(mut group) = turn.shares().describe(&listed.group_id) {
                group.assignment_epoch = 0;
                let positions = turn.shares().positions(&listed.group_id).map(|(all, _)| all);
                view += &format!("{group:?} {positions:?}\n");
                continue;
            }
            let offsets: Vec<_> = turn.offsets(&listed.group_id).collect();
            if let Some(mut group) = turn.describe_consumer(&listed.group_id) {
                // Targets are not stored, so a successor has others until the next heartbeat.
                group.assignment_epoch = 0;
                view += &format!("{group:?} {offsets:?}\n");
                continue;
            }
            let group = turn.describe(&listed.group_id).unwrap();
            view += &format!("{group:?} {offsets:?}\n");
            for member in &group.members {
                let (metadata, share) = (&member.member_metadata, &member.member_assignment);
                in_proportion(metadata, || consumer_protocol::owned_partitions(metadata));
                if let Some(read) =
                    in_proportion(share, || consumer_protocol::assigned_partitions(share))
                {
                    let written = consumer_protocol::assignment(read.clone());
                    assert_eq!(consumer_protocol::assigned_partitions(&written), Some(read));
                }
            }
        }
        view
    }
}

pub fn check(input: &mut Input) -> Outcome {
    let (sound, shown) = input.pick(&SAMPLES);
    let mut record = sound.clone();
    let part = &mut record[input.below(4).min(1)];
    *part = input.damaged(part);
    let is_tombstone = input.below(16) == 15;
    let [key, value] = &record;
    let batch = |key, value| BatchBuilder::new(Codec::None).push(0, Some(key), value, &[]).finish();
    let [other_key, other_value] = &input.pick(&SAMPLES).0;
    // A member's records count only beside each other and their group's.
    let mut beside = BatchBuilder::new(Codec::None);
    beside.push(0, Some(other_key), Some(other_value), &[]);
    let families = [consumer_group().to_vec(), share_group().to_vec()];
    let related = families.iter().filter(|family| family.contains(sound)).flatten();
    for [key, value] in related.filter(|it| *it != sound) {
        beside.push(0, Some(key), Some(value), &[]);
    }
    let mut log =
        Log(vec![beside.finish(), batch(key, Some(&value[..]).filter(|_| !is_tombstone))]);

    let mut now = Instant::now();
    let (mut coordinator, skipped) = log.load(now);
    let view = log.view(&mut coordinator, now, 0);
    if skipped > 0 {
        let mut without = Log(log.0[..1].to_vec());
        let (mut unharmed, _) = without.load(now);
        assert_eq!(view, without.view(&mut unharmed, now, 0));
    } else if record == *sound && !is_tombstone {
        assert!(view.contains(shown), "{shown} is missing from {view}");
    }
    // First every session ends, and then the offsets expire.
    for now_ms in [0, 1 << 40] {
        now += LONGEST_SESSION;
        let view = log.view(&mut coordinator, now, now_ms);
        let mut copy = log.clone();
        let (mut successor, skipped_again) = copy.load(now);
        assert_eq!((copy.view(&mut successor, now, now_ms), skipped_again), (view, skipped));
    }
    Outcome::of(record == *sound, skipped == 0)
}
