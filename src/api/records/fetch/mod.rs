//! Fetch, for consumers: only below the high watermark or the last stable offset. Followers
//! replicate by a protocol of their own.

mod budget;
mod cache;
mod incremental;
mod isolation;
mod next_reads;
mod owner;
mod params;
mod racks;
mod session;

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::ready;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use kafka_protocol::ResponseError;

use self::budget::read_within_budget;
pub(in crate::api) use self::cache::SessionCache;
pub(in crate::api) use self::owner::read_failure;
use self::owner::{PartitionRead, read_on_owner};
use self::params::FetchParams;
use self::racks::Source;
use super::metering::{Served, count_read};
use super::redirect::leader_hint;
use crate::api::access::check_topic;
use crate::api::context::Context;
use crate::ids::PartitionId;
use crate::metadata::{Action, QuotaKind};
use crate::replication::{Waiter, Watcher};
use crate::runtime::Runtime;
use crate::shard::{Connection, Reply, Shard, TopicEntry};
use crate::wire::batch::HEADER_BYTES;
use crate::wire::fetch::{
    ENDPOINTS_FROM, PartitionRequest, PartitionResponse, Request, Response, TopicRequest,
    TopicResponse,
};
use crate::wire::{TOPIC_IDS_FROM, TopicKey};

pub(in crate::api) fn handle<R: Runtime>(
    shard: Rc<Shard<R>>,
    sessions: Rc<RefCell<SessionCache>>,
    connection: Rc<Connection>,
    (correlation_id, cx): (i32, Context),
    request: Request,
) -> Reply {
    let (now, version, client_id) = (shard.runtime.now(), cx.version, cx.client_id);
    let max_bytes = (request.max_bytes.max(0) as usize).min(shard.config.fetch_max_bytes);
    let params = FetchParams {
        min_bytes: request.min_bytes.max(0) as usize,
        is_replica: request.replica.is_some(),
        source: Source::of(&shard, &connection, &request),
        read_committed: request.read_committed == Some(true),
        deadline: now + Duration::from_millis(request.max_wait_ms.max(0) as u64),
        ..FetchParams::at_once(connection.watcher(), max_bytes, now)
    };
    Box::pin(async move {
        // The quota is checked only now, after the earlier fetches on this connection have been
        // charged.
        let allowance = shard.quotas.fetch_allowance((&connection, &client_id));
        let max_bytes = max_bytes.min(allowance);
        let params = FetchParams {
            max_bytes,
            shard_bytes: max_bytes,
            is_throttled: allowance == 0,
            ..params
        };
        let mut response =
            Response { read_committed: params.read_committed, ..Response::default() };
        let by_id = version >= TOPIC_IDS_FROM;
        let admission = match request.read_committed {
            Some(_) => sessions.borrow_mut().admit(&request, by_id, now),
            None => Err(ResponseError::UnknownServerError),
        };
        unwatch(&shard, sessions.borrow_mut().take_abandoned());
        let mut answers = match admission {
            Err(error) => {
                response.error = Some(error);
                // Old versions have no place for an error but the partitions.
                let is_for_each = request.read_committed.is_none() && !by_id;
                let failed = |(topic, partition): (TopicKey, PartitionRequest)| {
                    (topic, PartitionRead::failed(partition.index, error))
                };
                distinct(&request).into_iter().filter(|_| is_for_each).map(failed).collect()
            }
            Ok(None) => wait_for_enough(&shard, &connection, &request, params).await,
            Ok(Some(lease)) => {
                response.session_id = lease.id;
                incremental::wait_for_enough(
                    (&shard, &connection),
                    &lease,
                    request.min_bytes,
                    params,
                )
                .await
            }
        };
        answers.sort_by_key(|(_, served)| served.response.is_unknown());
        let bytes = answers.iter().map(|(_, served)| served.bytes).sum();
        response.throttle_time_ms =
            shard.quotas.charge((&connection, &client_id), QuotaKind::Fetch, bytes);
        connection.meter.notes().add_error(response.error);
        count_read((&shard, &connection), response.throttle_time_ms, answers.iter().map(served));
        for (topic, PartitionRead { response: mut partition, bytes, is_from_follower, .. }) in
            answers
        {
            let (at, endpoints) = ((&topic, partition.index), &mut response.node_endpoints);
            let error = partition.error.filter(|_| version >= ENDPOINTS_FROM);
            partition.current_leader =
                leader_hint(&shard, &connection.listener, at, error, endpoints);
            shard.meters.fetched_bytes.add(bytes);
            if is_from_follower {
                shard.meters.follower_fetched_bytes.add(bytes);
            }
            match response.topics.last_mut() {
                Some(last) if last.topic == topic => last.partitions.push(partition),
                _ => response.topics.push(TopicResponse { topic, partitions: [partition].into() }),
            }
        }
        if params.is_replica {
            // Brokers know each other's addresses, so Kafka sends them none.
            response.node_endpoints.clear();
        }
        response.encode(correlation_id, version, &mut connection.output.borrow_mut());
        Ok(())
    })
}

fn served((topic, read): &(TopicKey, PartitionRead)) -> Served<&TopicKey> {
    let PartitionResponse { index, error, .. } = read.response;
    let records = (read.offsets.end - read.offsets.start).max(0) as u64;
    Served { topic, index, bytes: read.bytes as u64, records, error }
}

/// Reads from leaders without waiting, within the shard's memory for replies. The caller must reply
/// or drop the records before it waits for anything but another shard.
pub(in crate::api) async fn read_now<R: Runtime>(
    (shard, connection): (&Rc<Shard<R>>, &Rc<Connection>),
    wanted: &[(TopicKey, PartitionRequest)],
    max_bytes: usize,
    read_committed: bool,
) -> Vec<PartitionResponse> {
    let params = FetchParams::at_once(connection.watcher(), max_bytes, shard.runtime.now());
    let read = async |params| {
        // The next read need not start where this one ends.
        let params = FetchParams { reads_ahead: false, ..params };
        (read_all((shard, connection), wanted, params).await, ())
    };
    let params = FetchParams { read_committed, ..params };
    let (served, ..) = read_within_budget((shard, connection), params, read).await;
    served.into_iter().map(|read| read.response).collect()
}

/// Takes back the watches of sessions that have ended or have dropped a partition. Calls to a shard
/// take effect in order, so this cannot undo a later watch from the same slot.
fn unwatch<R: Runtime>(shard: &Rc<Shard<R>>, abandoned: Vec<(u32, PartitionId)>) {
    if abandoned.is_empty() {
        return;
    }
    let watches = abandoned.into_iter().map(|(slot, partition)| {
        let (owner, _) =
            route(shard, &shard.metadata.topic(&TopicKey::Id(partition.topic)), partition.index);
        let watcher = Watcher { shard: shard.index, waiter: Waiter::Session { slot, partition } };
        (owner, (partition, watcher))
    });
    drop(shard.scatter(watches, |owner, watches| {
        watches.into_iter().for_each(|(id, watcher)| owner.replicas().unwatch(id, watcher));
        ready(Vec::<()>::new())
    }));
}

/// The request's partitions. One that is repeated has its first place and its last offset.
fn distinct(request: &Request) -> Vec<(TopicKey, PartitionRequest)> {
    let count = request.topics.iter().map(|topic| topic.partitions.len()).sum();
    let (mut wanted, mut topics) = (Vec::with_capacity(count), HashMap::new());
    for TopicRequest { topic, partitions } in &request.topics {
        let places =
            topics.entry(topic).or_insert_with(|| HashMap::with_capacity(partitions.len()));
        for partition in partitions {
            let place = *places.entry(partition.index).or_insert(wanted.len());
            match wanted.get_mut(place) {
                Some((_, earlier)) => *earlier = *partition,
                None => wanted.push((topic.clone(), *partition)),
            }
        }
    }
    wanted
}

async fn wait_for_enough<R: Runtime>(
    shard: &Rc<Shard<R>>,
    connection: &Rc<Connection>,
    request: &Request,
    params: FetchParams,
) -> Vec<(TopicKey, PartitionRead)> {
    let wanted = distinct(request);
    loop {
        connection.forget_changes();
        let read = async |params| (read_all((shard, connection), &wanted, params).await, ());
        let (served, (), bytes) = read_within_budget((shard, connection), params, read).await;
        if served.is_empty()
            || connection.has_ended()
            || is_enough(&shard.runtime, &served, bytes, request.min_bytes, params.deadline)
        {
            return wanted.into_iter().map(|(topic, _)| topic).zip(served).collect();
        }
        drop(served);
        connection
            .partition_change()
            .or(connection.wait_until(shard.runtime.sleep_until(params.deadline)))
            .await;
    }
}

fn is_enough(
    runtime: &impl Runtime,
    served: &[PartitionRead],
    bytes: usize,
    min_bytes: i32,
    deadline: Instant,
) -> bool {
    let is_urgent = |s: &PartitionRead| s.has_more || s.response.turns_away();
    bytes >= min_bytes.max(0) as usize || served.iter().any(is_urgent) || runtime.now() >= deadline
}

/// Checked before each read, so that a waiting fetch stops when its ACL is deleted.
fn readable<R: Runtime>(
    shard: &Shard<R>,
    connection: &Connection,
    topic: &TopicKey,
    params: FetchParams,
) -> Result<Rc<TopicEntry>, ResponseError> {
    let action = if params.is_replica { Action::CLUSTER_ACTION } else { Action::READ };
    check_topic(shard, &connection.auth.caller(), action, topic)
}

/// The shard to ask about a partition, and what to ask it for.
fn route<R: Runtime>(
    shard: &Shard<R>,
    topic: &Result<Rc<TopicEntry>, ResponseError>,
    index: i32,
) -> (usize, Result<PartitionId, ResponseError>) {
    match topic.as_ref().map_err(|error| *error).and_then(|topic| topic.route(index)) {
        Ok((route, _)) => (route.shard, Ok(route.id)),
        Err(error) => (shard.index, Err(error)),
    }
}

/// One result for each partition, in their order.
fn read_all<R: Runtime>(
    (shard, connection): (&Rc<Shard<R>>, &Connection),
    partitions: &[(TopicKey, PartitionRequest)],
    params: FetchParams,
) -> impl Future<Output = Vec<PartitionRead>> {
    let mut wanted = Vec::with_capacity(partitions.len());
    for of_one_topic in partitions.chunk_by(|a, b| a.0 == b.0) {
        let entry = readable(shard, connection, &of_one_topic[0].0, params);
        for (_, partition) in of_one_topic {
            let (owner, id) = route(shard, &entry, partition.index);
            wanted.push((owner, (id, *partition)));
        }
    }
    shard.scatter(wanted, move |owner, wanted| read_on_owner(owner, wanted, params))
}

/// Cuts the reply to `max_bytes`. Each shard has read up to that limit, since none knows what the
/// others found. The first partition with records keeps them whatever their size, so that the
/// consumer makes progress.
fn keep_within(served: &mut [PartitionRead], max_bytes: usize) -> usize {
    let mut total = 0;
    for partition in served.iter_mut() {
        let room = if partition.is_oversized { 0 } else { max_bytes.saturating_sub(total) };
        if total > 0 && partition.bytes > room {
            partition.cut_to(room);
        }
        total += partition.bytes;
    }
    // An empty batch does not count as records, but it must fit too.
    let mut sent = total;
    for partition in served.iter_mut().filter(|it| it.bytes == 0 && !it.response.records.is_empty())
    {
        if sent > 0 && sent + HEADER_BYTES > max_bytes {
            partition.cut_to(0);
        } else {
            sent += HEADER_BYTES;
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::records::{BatchBuilder, Codec};

    #[test]
    fn an_empty_batch_goes_only_where_it_fits_or_is_alone() {
        let batch = BatchBuilder::new(Codec::None).push(0, None, None, &[]).finish();
        let kept = |sizes: [usize; 2], max_bytes| {
            let mut served = sizes.map(|bytes| {
                let mut read = PartitionRead::failed(0, ResponseError::UnknownServerError);
                (read.bytes, read.response.records) = (bytes, vec![batch.clone()]);
                read
            });
            keep_within(&mut served, max_bytes);
            served.map(|it| it.response.records.len())
        };
        assert_eq!(
            [kept([0, 98], 1), kept([0, 98], 159), kept([0, 0], 1)],
            [[0, 1], [1, 1], [1, 0]]
        );
    }
}
