//! Produce. Its appends start as the request is read, so that pipelined ones share a commit.

use std::collections::VecDeque;
use std::future::{poll_fn, ready};
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use kafka_protocol::ResponseError;
use smallvec::SmallVec;

use super::metering::{Written, count_write, meter_of};
use super::redirect::leader_hint;
use crate::api::access::{CLUSTER, check_topic, transactional_id};
use crate::api::transactions::verification::{Unverified, Writer};
use crate::coordinator::transaction::Producer;
use crate::ids::{Offset, PartitionId};
use crate::metadata::{Action, topic_names};
use crate::replication::{Acks, AppendOptions, Appended, BatchSequence, Origin, PendingAcks};
use crate::runtime::Runtime;
use crate::security::Caller;
use crate::shard::{
    AppendResult, Appending, Close, Connection, ReadTime, Reply, Shard, Share, TopicMeter,
    WriteTimes,
};
use crate::wire::batch::{self, BatchHeader};
use crate::wire::produce::{PartitionResponse, Request, Response, TopicResponse, ZSTD_FROM};
use crate::wire::validate::Rejection;
use crate::wire::{RequestHeader, TopicKey, mirror};

/// The rejections from one shard may take this many bytes more than its batches did.
const EXPLANATION_BYTES: usize = 2 << 10;
/// About what a partition takes in a reply.
const PARTITION_REPLY_BYTES: usize = 40;
const ABORTABLE_FROM: i16 = 11;
/// From this version on, a transactional request adds its partitions to the transaction.
const ADDS_FROM: i16 = 12;

/// The topic's and the partition's place in the request, and so in the response.
type Place = (u32, u32);

/// The batches of a request that go to one shard.
type Batches = SmallVec<[(Place, PartitionId, Bytes); 1]>;

/// Each shard's index, with its batches.
type ByShard = SmallVec<[(usize, Batches); 1]>;

/// For each topic of the request, unless there is no such topic.
type TopicMeters = SmallVec<[Option<Rc<TopicMeter>>; 1]>;

/// What one shard did with its batches, and the times of the one that it acknowledged last.
type Outcomes = (SmallVec<[Outcome; 1]>, Option<WriteTimes>);

struct Outcome {
    place: Place,
    size: Written,
    /// A rejection comes with the log start to report.
    result: Result<Appended, Box<(Rejection, Offset)>>,
    /// Why a batch that was appended is not acknowledged.
    failure: Option<ResponseError>,
}

pub(in crate::api) fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    connection: &Rc<Connection>,
    (header, read): (&RequestHeader, ReadTime),
    request: Request,
    throttle_time_ms: i32,
) -> Reply {
    let &RequestHeader { version, correlation_id, .. } = header;
    let acks = match request.acks {
        0 => Ok(Acks::None),
        1 => Ok(Acks::Leader),
        -1 => Ok(Acks::All),
        mirror::ACKS if is_of_mirror(shard, connection, &request) => Ok(Acks::All),
        mirror::ACKS => Err(ResponseError::ClusterAuthorizationFailed),
        _ => Err(ResponseError::InvalidRequiredAcks),
    };
    let (now, is_mirror) = (read.at, request.acks == mirror::ACKS);
    let client = Origin::Client { zstd_allowed: version >= ZSTD_FROM };
    let options = AppendOptions {
        acks: acks.unwrap_or(Acks::All),
        origin: if is_mirror { Origin::Mirror } else { client },
        now,
        now_ms: read.wall_clock_ms,
        deadline: now + Duration::from_millis(request.timeout_ms.max(0) as u64),
    };
    let writer = request.transactional_id.as_ref();
    let writer = writer.and_then(|id| writer_of(shard, &connection.auth.caller(), id, version));
    let may_transact = writer.is_some() || is_mirror;
    let (mut response, meters, by_shard, unrouted) =
        split(shard, (&connection.auth.caller(), may_transact), request, acks.err());
    connection.note_owners(by_shard.iter().map(|&(owner, _)| owner));
    response.throttle_time_ms = throttle_time_ms;
    let throttled_us = connection.meter.throttled_us(throttle_time_ms);
    let notices = note_refusals(shard, unrouted, now);
    let call = |(target, batches)| {
        let writer = writer.clone();
        shard.call(target, move |owner| append(owner, batches, &options, writer))
    };
    let mut calls = by_shard.into_iter().map(call);
    // Nearly every request is for one shard, and then needs no list.
    let (mut first, mut others) = (calls.next(), calls.collect::<Vec<_>>());

    let (shard, connection) = (shard.clone(), connection.clone());
    Box::pin(async move {
        for notice in notices {
            notice.await;
        }
        // By reference, or this future would have room for three copies of a call.
        for call in first.iter_mut().chain(&mut others) {
            let (outcomes, times) = call.await;
            note_slowest(&connection, (&response, &meters), &outcomes, times);
            for outcome in outcomes {
                if let (Ok(_), Some(topic)) = (&outcome.result, &meters[outcome.place.0 as usize]) {
                    count_write((&shard, &connection), topic, outcome.size);
                }
                outcome.fill_in(&mut response);
            }
        }
        count_request((&shard, &connection), (&response, meters), throttled_us);
        if options.acks == Acks::None {
            // Closing the connection is the only way to make such a producer look for the leader.
            let error =
                response.topics.iter().flat_map(|topic| &topic.partitions).find_map(|p| p.error);
            return error.map_or(Ok(()), |error| {
                Err(Close::because(format!("a write with acks=0 failed: {error}")))
            });
        }
        merge_topics(&mut response.topics);
        for TopicResponse { topic, partitions } in &mut response.topics {
            for partition in partitions {
                let (at, endpoints) = ((&*topic, partition.index), &mut response.node_endpoints);
                partition.current_leader =
                    leader_hint(&shard, &connection.listener, at, partition.error, endpoints);
            }
        }
        let bytes = reply_bytes(&response);
        if !shard.memory.may_reply(&connection.memory, bytes) {
            Box::pin(shard.memory.reserve(&connection.memory, Share::Replies, bytes)).await;
        }
        response.encode(correlation_id, version, &mut connection.output.borrow_mut());
        Ok(())
    })
}

/// Notes one shard's partition and times for the request, unless another shard was done later.
#[inline]
fn note_slowest(
    connection: &Connection,
    (response, meters): (&Response, &TopicMeters),
    outcomes: &[Outcome],
    times: Option<WriteTimes>,
) {
    let mut notes = connection.meter.notes();
    let ended =
        |times: Option<WriteTimes>| times.map(|it| (it.settled.at.is_none(), it.settled.at));
    if notes.write.is_none() || ended(times) > ended(notes.write) {
        let (topic, partition) = outcomes[times.map_or(0, |it| it.settled.number)].place;
        let index = response.topics[topic as usize].partitions[partition as usize].index;
        notes.partition = meters[topic as usize].as_ref().map(|it| (it.name.clone(), index));
        notes.write = times;
    }
}

#[inline]
fn count_request<R: Runtime>(
    (shard, connection): (&Shard<R>, &Connection),
    (response, meters): (&Response, TopicMeters),
    throttled_us: u64,
) {
    for (topic, meter) in response.topics.iter().zip(meters) {
        let mut has_failed = false;
        for error in topic.partitions.iter().filter_map(|partition| partition.error) {
            connection.meter.notes().add_error(Some(error));
            has_failed = true;
        }
        let Some(meter) = meter else { continue };
        shard.traffic.count_for_topic(&meter, |counts| {
            counts.requests += 1;
            counts.errors += u64::from(has_failed);
            counts.throttled_us += throttled_us;
        });
    }
}

/// Whether the request writes at given offsets, and its caller may do that.
#[inline]
pub(in crate::api) fn is_of_mirror<R: Runtime>(
    shard: &Shard<R>,
    connection: &Connection,
    request: &Request,
) -> bool {
    request.acks == mirror::ACKS
        && shard.access.authorize(&connection.auth.caller(), Action::ALTER, CLUSTER)
}

/// `None` unless the caller may write in the transactions of `id`.
fn writer_of<R: Runtime>(
    shard: &Shard<R>,
    caller: &Caller,
    id: &str,
    version: i16,
) -> Option<Box<Writer>> {
    shard.access.authorize(caller, Action::WRITE, transactional_id(id)).then(|| {
        Box::new(Writer {
            // A copy, or a verification would keep the whole receive buffer.
            transactional_id: id.to_owned().into(),
            adds: version >= ADDS_FROM,
            knows_abortable: version >= ABORTABLE_FROM,
        })
    })
}

fn reply_bytes(response: &Response) -> usize {
    let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
    let errors = partitions.flat_map(|partition| &partition.record_errors);
    let count: usize = response.topics.iter().map(|topic| topic.partitions.len()).sum();
    count * PARTITION_REPLY_BYTES + errors.map(|(_, text)| text.len()).sum::<usize>()
}

/// Tells every shard of batches for partitions that this one does not know yet. Any shard may come
/// to own those, and must not let a later batch overtake the refused one.
fn note_refusals<R: Runtime>(
    shard: &Rc<Shard<R>>,
    refused: Vec<BatchSequence>,
    now: Instant,
) -> Vec<impl Future<Output = ()> + use<R>> {
    let targets = if refused.is_empty() { 0 } else { shard.config.shard_cores.len() };
    let tell = |target| {
        let refused = refused.clone();
        shard.call(target, move |other| {
            refused.into_iter().for_each(|batch| other.replicas().note_refusal(batch, now));
            ready(())
        })
    };
    (0..targets).map(tell).collect()
}

/// Sorts the batches by shard, and lays out the response with the errors known so far. Also returns
/// the idempotent batches that will be sent again.
fn split<R: Runtime>(
    shard: &Shard<R>,
    (caller, may_transact): (&Caller, bool),
    request: Request,
    refusal: Option<ResponseError>,
) -> (Response, TopicMeters, ByShard, Vec<BatchSequence>) {
    let (mut meters, mut unrouted) = (TopicMeters::new(), Vec::new());
    let (mut response, mut by_shard) = (Response::default(), ByShard::new());
    for (topic_at, topic) in (0..).zip(request.topics) {
        let entry = check_topic(shard, caller, Action::WRITE, &topic.topic);
        // Only a coordinator writes to these, or its memory would no longer match its log.
        let is_internal = entry.as_ref().is_ok_and(|entry| topic_names::is_internal(&entry.name));
        let refusal = refusal.or(is_internal.then_some(ResponseError::InvalidTopicException));
        let mut partitions = SmallVec::with_capacity(topic.partitions.len());
        for (partition_at, partition) in (0..).zip(topic.partitions) {
            let routed = entry
                .as_ref()
                .map_err(|error| *error)
                .and_then(|entry| entry.route(partition.index));
            let header = BatchHeader::peek(&partition.records).filter(|_| !may_transact);
            let routed = match header.is_some_and(BatchHeader::is_transactional) {
                true => Err(ResponseError::TransactionalIdAuthorizationFailed),
                false => routed,
            };
            match routed.and_then(|(route, _)| refusal.map_or(Ok(route), Err)) {
                Ok(route) => {
                    let part = ((topic_at, partition_at), route.id, partition.records);
                    match by_shard.iter_mut().find(|(target, _)| *target == route.shard) {
                        Some((_, batches)) => batches.push(part),
                        None => by_shard.push((route.shard, Batches::from_buf([part]))),
                    }
                    partitions.push(PartitionResponse::appended(partition.index, -1, -1));
                }
                Err(error) => {
                    let batch = BatchSequence::of(&partition.records, partition.index);
                    unrouted.extend(batch.filter(|_| error.is_retriable()));
                    partitions.push(PartitionResponse::failed(partition.index, error));
                }
            }
        }
        meters.push(match &entry {
            Ok(entry) => Some(entry.meter(&shard.traffic)),
            Err(_) => meter_of(shard, &topic.topic),
        });
        let topic = match (topic.topic, entry) {
            (TopicKey::Name(_), Ok(entry)) => TopicKey::Name(entry.name.clone()),
            // A copy, or the reply would keep the whole receive buffer.
            (TopicKey::Name(name), Err(_)) => TopicKey::Name(name.to_string().into()),
            (id, _) => id,
        };
        response.topics.push(TopicResponse { topic, partitions });
    }
    (response, meters, by_shard, unrouted)
}

/// Starts the appends now. The future waits for their acknowledgements.
fn append<R: Runtime>(
    owner: Rc<Shard<R>>,
    batches: Batches,
    options: &AppendOptions,
    writer: Option<Box<Writer>>,
) -> impl Future<Output = Outcomes> + Unpin + use<R> {
    let (mut acks, mut deferred, mut unverified) =
        (PendingAcks::default(), VecDeque::new(), Vec::new());
    let spare_bytes = EXPLANATION_BYTES / batches.len();
    let append = |(number, (place, id, records)): (usize, (Place, PartitionId, Bytes))| {
        owner.meters.produced_bytes.add(records.len());
        let size = measure(&records, options.origin);
        if options.origin == Origin::Mirror {
            let result = owner.appender.append_mirrored((id, &records), options, (&acks, number));
            return Outcome {
                place,
                size,
                result: with_log_start(&owner, id, result),
                failure: None,
            };
        }
        let explanation_bytes = records.len() + spare_bytes;
        let header = writer.as_ref().and_then(|_| BatchHeader::peek(&records));
        let producer =
            header.map(|it| Producer { id: it.producer_id(), epoch: it.producer_epoch() });
        let mut defer = |result| {
            deferred.push_back((number, id, result));
            Err(Box::new((ResponseError::RequestTimedOut.into(), -1)))
        };
        let result =
            match owner.appender.append((id, records), options, (&acks, number), explanation_bytes)
            {
                Appending::Done(result) => with_log_start(&owner, id, result),
                Appending::Deferred(result) => defer(result),
                Appending::Unverified { verdict, result } => {
                    let batch = |producer| Unverified { partition: id, producer, verdict };
                    unverified.extend(producer.map(batch));
                    defer(result)
                }
            };
        Outcome { place, size, result, failure: None }
    };
    let mut outcomes: SmallVec<[Outcome; 1]> =
        batches.into_iter().enumerate().map(append).collect();
    if let Some(writer) = writer.filter(|_| !unverified.is_empty()) {
        // A task of its own, since the future below waits for the connection's earlier replies.
        owner.spawn(writer.settle(owner.clone(), unverified));
    }
    let mut appended_at = owner.meters.append_time(options.now);
    poll_fn(move |cx| {
        while let Some((number, id, result)) = deferred.front_mut() {
            if let Ok(result) = ready!(result.poll_unpin(cx)) {
                outcomes[*number].result = with_log_start(&owner, *id, result);
                appended_at = owner.meters.append_time(appended_at);
            }
            deferred.pop_front();
        }
        for (number, error) in ready!(acks.poll_unpin(cx)) {
            outcomes[number].failure = Some(error);
        }
        // Back-pressure: the request stays unanswered while this shard's logs are full, which slows
        // its producer whichever shard reads the connection.
        ready!(owner.memory.poll_room_for_appends(cx));
        let times = acks.last_settled().map(|settled| WriteTimes { appended_at, settled });
        Poll::Ready((std::mem::take(&mut outcomes), times))
    })
}

/// It holds only once the batches have passed validation.
#[inline]
fn measure(records: &[u8], origin: Origin) -> Written {
    let count = |header: &BatchHeader| header.record_count().max(0) as u32;
    let count = match origin {
        Origin::Mirror => {
            batch::batches(records).map(|it| count(it.0)).fold(0, u32::saturating_add)
        }
        _ => BatchHeader::peek(records).map_or(0, count),
    };
    Written { bytes: records.len() as u32, records: count }
}

fn with_log_start<R: Runtime>(
    owner: &Shard<R>,
    id: PartitionId,
    result: AppendResult,
) -> Result<Appended, Box<(Rejection, Offset)>> {
    result.map_err(|rejection| {
        let (replicas, store) = (owner.replicas(), owner.storage.store());
        let leading = replicas.leading(id, None).ok().filter(|_| reports_log_start(&rejection));
        Box::new((rejection, leading.map_or(-1, |(key, ..)| store[key].start())))
    })
}

/// Whether Kafka reports the log start with this rejection. A producer uses it to tell whether
/// retention is why its sequence was refused.
fn reports_log_start(rejection: &Rejection) -> bool {
    use ResponseError::{CorruptMessage, MessageTooLarge, RecordListTooLarge};
    !rejection.is_early
        && !matches!(rejection.error, CorruptMessage | MessageTooLarge | RecordListTooLarge)
}

/// Leaves one entry for each topic that has partitions.
fn merge_topics(topics: &mut SmallVec<[TopicResponse; 1]>) {
    topics.retain(|topic| !topic.partitions.is_empty());
    topics.sort_by(|a, b| a.topic.cmp(&b.topic));
    topics.dedup_by(|later, first| {
        let is_repeat = later.topic == first.topic;
        if is_repeat {
            first.partitions.append(&mut later.partitions);
        }
        is_repeat
    });
}

impl Outcome {
    fn fill_in(self, response: &mut Response) {
        let partition =
            &mut response.topics[self.place.0 as usize].partitions[self.place.1 as usize];
        match self.result {
            Ok(Appended { base, log_start, log_append_time_ms }) => {
                partition.error = self.failure;
                partition.base_offset = base;
                partition.log_start_offset = log_start;
                partition.log_append_time_ms = log_append_time_ms.unwrap_or(-1);
            }
            Err(rejected) => {
                *partition = PartitionResponse::rejected(partition.index, rejected.0);
                partition.log_start_offset = rejected.1;
            }
        }
    }
}
