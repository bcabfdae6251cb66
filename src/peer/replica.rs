//! Replication messages as `schemas/replication.fbs` lays them out.

use std::time::Duration;

use flatbuffers::{Push, Vector, WIPOffset};
use uuid::Uuid;

use super::flat::{Builder, Malformed, read};
use super::generated::replication_generated as fb;
use crate::ids::{BrokerEpoch, ClusterId, LeaderEpoch, NodeId, PartitionId, TopicId};
use crate::log::EpochEnd;
use crate::replication::message::{
    Divergence, Fetch, FromFollower, Hello, LeaderState, Objection, Part, Payload, Status,
    Subscribe,
};
use crate::wire::Output;

/// Opens a follower's connection. As a Kafka request's length it would be negative.
pub const PREAMBLE: [u8; 4] = [0xC0, b'L', b'R', 2];
pub const HELLO_BYTES_MAX: usize = 1024;
/// Room for a subscription to every partition of the largest cluster.
pub const MESSAGE_BYTES_MAX: usize = 64 << 20;

/// Keeps its buffer from one message to the next.
#[derive(Default)]
pub struct Encoder(Builder);

fn uuid_to(id: Uuid) -> fb::Uuid {
    let (high, low) = id.as_u64_pair();
    fb::Uuid::new(high, low)
}

fn uuid_from(id: &fb::Uuid) -> Uuid {
    Uuid::from_u64_pair(id.high(), id.low())
}

fn saturate(value: impl TryInto<u32>) -> u32 {
    value.try_into().unwrap_or(u32::MAX)
}

impl Encoder {
    fn vector<T: Push + Copy>(
        &mut self,
        items: impl Iterator<Item = T>,
    ) -> Option<WIPOffset<Vector<'static, T::Output>>> {
        let items: Vec<T> = items.collect();
        (!items.is_empty()).then(|| self.0.create_vector(&items))
    }

    fn finish<T>(&mut self, root: WIPOffset<T>, output: &mut Output) {
        self.0.finish_minimal(root);
        output.frame(|output| output.push(self.0.finished_data()));
        self.0.reset();
    }

    pub fn hello(&mut self, hello: &Hello, output: &mut Output) {
        output.push(&PREAMBLE);
        let args = fb::HelloArgs {
            cluster: Some(&uuid_to(hello.cluster.0)),
            follower: hello.follower.0,
            broker_epoch: hello.broker_epoch.0,
            incarnation: hello.incarnation,
            leader: hello.leader.0,
            shard: saturate(hello.shard),
        };
        let root = fb::Hello::create(&mut self.0, &args);
        self.finish(root, output);
    }

    pub fn follower_message(&mut self, message: &FromFollower, output: &mut Output) {
        let subscribe = message.subscribe.iter().map(|s| {
            let (topic, last_epoch) =
                (uuid_to(s.partition.topic.0), s.last_epoch.map_or(-1, |e| e.0));
            fb::Subscribe::new(
                s.id,
                &topic,
                s.from,
                s.partition.index,
                s.leader_epoch.0,
                last_epoch,
            )
        });
        let fetch = message.fetch.map(|Fetch { max_wait, max_bytes, partition_max_bytes }| {
            fb::Fetch::new(
                saturate(max_wait.as_millis()),
                saturate(max_bytes),
                saturate(partition_max_bytes),
            )
        });
        let statuses = message
            .statuses
            .iter()
            .map(|(id, it)| fb::Status::new(*id, it.compacted_end, it.is_full, it.has_readers));
        let objections = message.objections.iter().map(|it| {
            let PartitionId { topic, index } = it.partition;
            fb::Objection::new(&uuid_to(topic.0), it.cut, index, it.leader_epoch.0, it.is_committed)
        });
        let args = fb::FromFollowerArgs {
            statuses: self.vector(statuses),
            objections: self.vector(objections),
            unsubscribe: self.vector(message.unsubscribe.iter().copied()),
            subscribe: self.vector(subscribe),
            stored: self.vector(
                message.stored.iter().map(|(id, held)| fb::Stored::new(*id, held.start, held.end)),
            ),
            fetch: fetch.as_ref(),
        };
        let root = fb::FromFollower::create(&mut self.0, &args);
        self.finish(root, output);
    }

    /// Queues the reply's table, then its records by reference.
    pub fn fetch_reply(&mut self, parts: Vec<Part>, output: &mut Output) {
        let records = parts.iter().filter_map(|part| match &part.payload {
            Payload::Records { from, log_start, high_watermark, records } => {
                Some(fb::Records::new(
                    part.subscription,
                    *from,
                    *log_start,
                    *high_watermark,
                    saturate(records.len),
                ))
            }
            _ => None,
        });
        let divergences = parts.iter().filter_map(|part| match part.payload {
            Payload::Diverged(divergence) => Some((part.subscription, divergence)),
            _ => None,
        });
        let diverged =
            divergences.clone().map(|(id, it)| fb::Diverged::new(id, it.at.end, it.at.epoch.0));
        // The feature level may have risen between the first and the last.
        let leaders = divergences.map_while(|(_, divergence)| divergence.leader);
        let leaders =
            leaders.map(|it| fb::LeaderState::new(it.high_watermark, it.yields_to_longer));
        let tombstones = parts.iter().filter_map(|part| match part.payload {
            Payload::Tombstones { bound, removed_below } => {
                Some(fb::Tombstones::new(part.subscription, bound, removed_below))
            }
            _ => None,
        });
        let args = fb::FetchReplyArgs {
            records: self.vector(records),
            diverged: self.vector(diverged),
            leader_states: self.vector(leaders),
            tombstones: self.vector(tombstones),
        };
        let root = fb::FetchReply::create(&mut self.0, &args);
        self.finish(root, output);
        for part in parts {
            if let Payload::Records { records, .. } = part.payload {
                records.parts.into_iter().for_each(|bytes| output.push_shared(bytes));
            }
        }
    }
}

pub fn decode_hello(bytes: &[u8]) -> Result<Hello, Malformed> {
    let hello = read::<fb::Hello>(bytes)?;
    Ok(Hello {
        cluster: ClusterId(uuid_from(hello.cluster())),
        follower: NodeId(hello.follower()),
        broker_epoch: BrokerEpoch(hello.broker_epoch()),
        incarnation: hello.incarnation(),
        leader: NodeId(hello.leader()),
        shard: hello.shard() as usize,
    })
}

pub fn decode_follower_message(bytes: &[u8]) -> Result<FromFollower, Malformed> {
    let message = read::<fb::FromFollower>(bytes)?;
    let subscribe = message.subscribe().into_iter().flatten().map(|s| {
        let last_epoch = (s.last_epoch() >= 0).then_some(LeaderEpoch(s.last_epoch()));
        if s.start() < 0 {
            return Err(Malformed::Value("offset"));
        }
        Ok(Subscribe {
            id: s.id(),
            partition: PartitionId { topic: TopicId(uuid_from(s.topic())), index: s.partition() },
            leader_epoch: LeaderEpoch(s.leader_epoch()),
            from: s.start(),
            last_epoch,
        })
    });
    let statuses = message.statuses().into_iter().flatten().map(|it| {
        let (is_full, has_readers) = (it.is_full(), it.has_readers());
        (it.subscription(), Status { compacted_end: it.compacted_end(), is_full, has_readers })
    });
    let objections = message.objections().into_iter().flatten().map(|it| Objection {
        partition: PartitionId { topic: TopicId(uuid_from(it.topic())), index: it.partition() },
        leader_epoch: LeaderEpoch(it.leader_epoch()),
        cut: it.cut(),
        is_committed: it.is_committed(),
    });
    Ok(FromFollower {
        statuses: statuses.collect(),
        objections: objections.collect(),
        unsubscribe: message.unsubscribe().into_iter().flatten().collect(),
        subscribe: subscribe.collect::<Result<_, _>>()?,
        stored: message
            .stored()
            .into_iter()
            .flatten()
            .map(|s| (s.subscription(), s.log_start()..s.end()))
            .collect(),
        fetch: message.fetch().map(|fetch| Fetch {
            max_wait: Duration::from_millis(fetch.max_wait_ms().into()),
            max_bytes: fetch.max_bytes() as usize,
            partition_max_bytes: fetch.partition_max_bytes() as usize,
        }),
    })
}

/// The parts of a reply, in the order in which their records follow it.
pub fn decode_fetch_reply(bytes: &[u8]) -> Result<Vec<Part<usize>>, Malformed> {
    let reply = read::<fb::FetchReply>(bytes)?;
    let records = reply.records().into_iter().flatten().map(|part| {
        let (from, high_watermark, records) =
            (part.start(), part.high_watermark(), part.length() as usize);
        Part {
            subscription: part.subscription(),
            payload: Payload::Records {
                from,
                log_start: part.log_start(),
                high_watermark,
                records,
            },
        }
    });
    let mut leaders = reply.leader_states().into_iter().flatten().map(|it| LeaderState {
        high_watermark: it.high_watermark(),
        yields_to_longer: it.yields_to_longer(),
    });
    let diverged = reply.diverged().into_iter().flatten().map(|part| {
        let at = EpochEnd { epoch: LeaderEpoch(part.epoch()), end: part.end() };
        let payload = Payload::Diverged(Divergence { at, leader: leaders.next() });
        Part { subscription: part.subscription(), payload }
    });
    let tombstones = reply.tombstones().into_iter().flatten().map(|part| {
        let payload =
            Payload::Tombstones { bound: part.bound(), removed_below: part.removed_below() };
        Part { subscription: part.subscription(), payload }
    });
    Ok(tombstones.chain(records).chain(diverged).collect())
}
