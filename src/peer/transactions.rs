//! Markers and verifications between brokers, as `schemas/transactions.fbs` lays them out.

use flatbuffers::WIPOffset;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::flat::{self, Builder, Malformed, read};
use super::generated::transactions_generated as fb;
use crate::ids::{ClusterId, LeaderEpoch, NodeId, PartitionId, TopicId};
use crate::wire::Output;
use crate::wire::marker::Marker;

/// Opens the connection. As a Kafka request's length it would be negative.
pub const PREAMBLE: [u8; 4] = [0xC0, b'L', b'T', 1];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hello {
    pub cluster: ClusterId,
    pub caller: NodeId,
    pub incarnation: u64,
    pub shard: usize,
    pub generation: u64,
    pub callee: NodeId,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Marker(MarkerWrite),
    Verification(Verification),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MarkerWrite {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub marker: Marker,
    pub raises_epoch: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verification {
    pub transactional_id: StrBytes,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub adds: bool,
    pub partitions: Vec<PartitionId>,
}

/// The epoch of the coordinator that verified the partitions, or that sent the marker.
pub type Answer = Result<i32, ResponseError>;

fn uuid_to(id: Uuid) -> fb::Uuid {
    fb::Uuid::new(id.as_u64_pair().0, id.as_u64_pair().1)
}

fn partition_to(id: &PartitionId) -> fb::Partition {
    fb::Partition::new(&uuid_to(id.topic.0), id.index)
}

fn partition_from(id: &fb::Partition) -> PartitionId {
    let topic = TopicId(Uuid::from_u64_pair(id.topic().high(), id.topic().low()));
    PartitionId { topic, index: id.index() }
}

fn frame<T>(output: &mut Output, root: impl FnOnce(&mut Builder) -> WIPOffset<T>) {
    let mut builder = Builder::with_capacity(512);
    let root = root(&mut builder);
    builder.finish_minimal(root);
    output.frame(|output| output.push(builder.finished_data()));
}

pub fn encode_hello(hello: &Hello, output: &mut Output) {
    output.push(&PREAMBLE);
    let args = fb::HelloArgs {
        cluster: Some(&uuid_to(hello.cluster.0)),
        caller: hello.caller.0,
        incarnation: hello.incarnation,
        shard: hello.shard as u32,
        generation: hello.generation,
        callee: hello.callee.0,
    };
    frame(output, |b| fb::Hello::create(b, &args));
}

pub fn decode_hello(bytes: &[u8]) -> Result<Hello, Malformed> {
    let hello = read::<fb::Hello>(bytes)?;
    Ok(Hello {
        cluster: ClusterId(Uuid::from_u64_pair(hello.cluster().high(), hello.cluster().low())),
        caller: NodeId(hello.caller()),
        incarnation: hello.incarnation(),
        shard: hello.shard() as usize,
        generation: hello.generation(),
        callee: NodeId(hello.callee()),
    })
}

/// Each call comes with a number, which its answer repeats.
pub fn encode_calls(calls: &[(u64, Call)], output: &mut Output) {
    let (mut markers, mut verifications) = (Vec::new(), Vec::new());
    for (number, call) in calls {
        match call {
            Call::Marker(write) => markers.push(fb::Marker::new(
                *number,
                &partition_to(&write.partition),
                write.marker.producer_id,
                write.leader_epoch.0,
                write.marker.coordinator_epoch,
                write.marker.producer_epoch,
                write.marker.commits,
                write.raises_epoch,
            )),
            Call::Verification(asked) => verifications.push((*number, asked)),
        }
    }
    frame(output, |b| {
        let verifications = flat::tables(b, verifications, |b, (call, asked)| {
            let args = fb::VerificationArgs {
                call,
                transactional_id: Some(b.create_string(&asked.transactional_id)),
                producer_id: asked.producer_id,
                producer_epoch: asked.producer_epoch,
                adds: asked.adds,
                partitions: Some(
                    b.create_vector_from_iter(asked.partitions.iter().map(partition_to)),
                ),
            };
            fb::Verification::create(b, &args)
        });
        let markers = Some(b.create_vector(&markers));
        fb::Calls::create(b, &fb::CallsArgs { markers, verifications: Some(verifications) })
    });
}

pub fn decode_calls(bytes: &[u8]) -> Result<Vec<(u64, Call)>, Malformed> {
    let calls = read::<fb::Calls>(bytes)?;
    let markers = calls.markers().iter().map(|it| {
        let marker = Marker {
            producer_id: it.producer_id(),
            producer_epoch: it.producer_epoch(),
            coordinator_epoch: it.coordinator_epoch(),
            commits: it.commits(),
        };
        let (partition, leader_epoch) =
            (partition_from(it.partition()), LeaderEpoch(it.leader_epoch()));
        let write =
            MarkerWrite { partition, leader_epoch, marker, raises_epoch: it.raises_epoch() };
        Ok((it.call(), Call::Marker(write)))
    });
    let verifications = calls.verifications().iter().map(|it| {
        if it.transactional_id().len() > i16::MAX as usize {
            return Err(Malformed::Value("transactional id"));
        }
        let asked = Verification {
            transactional_id: StrBytes::from_string(it.transactional_id().to_owned()),
            producer_id: it.producer_id(),
            producer_epoch: it.producer_epoch(),
            adds: it.adds(),
            partitions: it.partitions().iter().map(partition_from).collect(),
        };
        Ok((it.call(), Call::Verification(asked)))
    });
    markers.chain(verifications).collect()
}

pub fn encode_answers(answers: &[(u64, Answer)], output: &mut Output) {
    let each = answers.iter().map(|&(call, answer)| match answer {
        Ok(coordinator_epoch) => fb::Answer::new(call, coordinator_epoch, 0),
        Err(error) => fb::Answer::new(call, -1, error.code()),
    });
    frame(output, |b| {
        let answers = Some(b.create_vector_from_iter(each));
        fb::Answers::create(b, &fb::AnswersArgs { answers })
    });
}

pub fn decode_answers(bytes: &[u8]) -> Result<Vec<(u64, Answer)>, Malformed> {
    let each = read::<fb::Answers>(bytes)?.answers().iter().map(|it| {
        (
            it.call(),
            ResponseError::try_from_code(it.error()).map_or(Ok(it.coordinator_epoch()), Err),
        )
    });
    Ok(each.collect())
}
