//! Markers, verifications and the state of share groups between brokers, as
//! `schemas/transactions.fbs` lays them out.

use bytes::Bytes;
use flatbuffers::WIPOffset;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::flat::{self, Builder, Malformed, read};
use super::generated::transactions_generated as fb;
use crate::ids::{ClusterId, LeaderEpoch, NodeId, Offset, PartitionId, TopicId};
use crate::wire::Output;
use crate::wire::marker::Marker;
use crate::wire::share_state::{State, StateReply, StateRequest};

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
    Share(ShareCall),
    /// Asks for the high watermark.
    End(PartitionId),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ShareCall {
    /// The group's partition of the offsets topic.
    pub coordinator: PartitionId,
    pub group: StrBytes,
    pub requests: Vec<StateRequest>,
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

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Of the coordinator that verified the partitions, or that sent the marker.
    CoordinatorEpoch(i32),
    Share(Vec<StateReply>),
    End(Offset),
}

pub type Answer = Result<Outcome, ResponseError>;

/// Keeps a message below its limit, even if each call or answer is as large as it can be.
pub const MESSAGE_CALLS_MAX: usize = 128;

fn state_to(b: &mut Builder, state: &State) -> WIPOffset<fb::ShareState<'static>> {
    let (&State { token, sequence, .. }, snapshot) = (state, Some(flat::bytes(b, &state.snapshot)));
    fb::ShareState::create(b, &fb::ShareStateArgs { token, sequence, snapshot })
}

fn state_from(state: fb::ShareState<'_>) -> State {
    let snapshot = Bytes::copy_from_slice(state.snapshot().bytes());
    State { token: state.token(), sequence: state.sequence(), snapshot }
}

/// A longer id could not be stored.
fn id_from(id: &str, what: &'static str) -> Result<StrBytes, Malformed> {
    (id.len() <= i16::MAX as usize).then(|| id.to_owned().into()).ok_or(Malformed::Value(what))
}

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
    let (mut markers, mut verifications, mut shares, mut ends) = (vec![], vec![], vec![], vec![]);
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
            Call::Share(asked) => shares.push((*number, asked)),
            Call::End(id) => ends.push(fb::EndCall::new(*number, &partition_to(id))),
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
        let shares = flat::tables(b, shares, |b, (call, asked)| {
            let requests = flat::tables(b, &asked.requests, |b, request| {
                let args = fb::ShareRequestArgs {
                    partition: Some(&partition_to(&request.partition)),
                    leader_epoch: request.leader_epoch.0,
                    write: request.write.as_ref().map(|state| state_to(b, state)),
                };
                fb::ShareRequest::create(b, &args)
            });
            let args = fb::ShareCallArgs {
                call,
                coordinator: Some(&partition_to(&asked.coordinator)),
                group: Some(b.create_string(&asked.group)),
                requests: Some(requests),
            };
            fb::ShareCall::create(b, &args)
        });
        let args = fb::CallsArgs {
            markers: Some(b.create_vector(&markers)),
            verifications: Some(verifications),
            shares: Some(shares),
            ends: Some(b.create_vector(&ends)),
        };
        fb::Calls::create(b, &args)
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
        let asked = Verification {
            transactional_id: id_from(it.transactional_id(), "transactional id")?,
            producer_id: it.producer_id(),
            producer_epoch: it.producer_epoch(),
            adds: it.adds(),
            partitions: it.partitions().iter().map(partition_from).collect(),
        };
        Ok((it.call(), Call::Verification(asked)))
    });
    let shares = calls.shares().iter().map(|it| {
        let requests = it.requests().iter().map(|request| StateRequest {
            partition: partition_from(request.partition()),
            leader_epoch: LeaderEpoch(request.leader_epoch()),
            write: request.write().map(state_from),
        });
        let (coordinator, group) =
            (partition_from(it.coordinator()), id_from(it.group(), "group id")?);
        Ok((it.call(), Call::Share(ShareCall { coordinator, group, requests: requests.collect() })))
    });
    let ends =
        calls.ends().iter().map(|it| Ok((it.call(), Call::End(partition_from(it.partition())))));
    markers.chain(verifications).chain(shares).chain(ends).collect()
}

pub fn encode_answers(answers: &[(u64, Answer)], output: &mut Output) {
    let (mut plain, mut shares, mut ends) = (vec![], vec![], vec![]);
    for &(call, ref answer) in answers {
        match answer {
            Ok(Outcome::CoordinatorEpoch(epoch)) => plain.push(fb::Answer::new(call, *epoch, 0)),
            Ok(Outcome::Share(replies)) => shares.push((call, replies)),
            Ok(Outcome::End(offset)) => ends.push(fb::EndAnswer::new(call, *offset)),
            Err(error) => plain.push(fb::Answer::new(call, -1, error.code())),
        }
    }
    frame(output, |b| {
        let shares = flat::tables(b, shares, |b, (call, replies)| {
            let replies = flat::tables(b, replies, |b, reply| {
                let state = reply.as_ref().ok().map(|state| state_to(b, state));
                let error = reply.as_ref().err().map_or(0, |error| error.code());
                fb::ShareReply::create(b, &fb::ShareReplyArgs { state, error })
            });
            fb::ShareAnswer::create(b, &fb::ShareAnswerArgs { call, replies: Some(replies) })
        });
        let (answers, ends) = (Some(b.create_vector(&plain)), Some(b.create_vector(&ends)));
        fb::Answers::create(b, &fb::AnswersArgs { answers, shares: Some(shares), ends })
    });
}

pub fn decode_answers(bytes: &[u8]) -> Result<Vec<(u64, Answer)>, Malformed> {
    let all = read::<fb::Answers>(bytes)?;
    let plain = all.answers().iter().map(|it| {
        let granted = Ok(Outcome::CoordinatorEpoch(it.coordinator_epoch()));
        (it.call(), ResponseError::try_from_code(it.error()).map_or(granted, Err))
    });
    let shares = all.shares().iter().map(|it| {
        let replies = it.replies().iter().map(|reply| {
            let error = ResponseError::try_from_code(reply.error());
            reply.state().map(state_from).ok_or(error.unwrap_or(ResponseError::UnknownServerError))
        });
        (it.call(), Ok(Outcome::Share(replies.collect())))
    });
    let ends = all.ends().iter().map(|it| (it.call(), Ok(Outcome::End(it.high_watermark()))));
    Ok(plain.chain(shares).chain(ends).collect())
}
