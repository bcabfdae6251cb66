//! ShareFetch: acknowledges records, and waits for others to acquire.
//!
//! A fetch first asks its partitions what they can offer. It has the state of those that it chooses
//! stored, together with its acknowledgements, and only then reads and acquires. So a busy consumer
//! costs one write for each fetch, and no records are held in memory during that write.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::FutureExt as _;
use kafka_protocol::ResponseError::{InvalidRequest, ShareSessionLimitReached, UnknownServerError};
use kafka_protocol::messages::ShareFetchRequest;

use super::acknowledgements::{Acknowledgements, partitions_of};
use super::delivery::{Limits, deliver};
use super::member::Member;
use super::owner::{self, Asking};
use super::sessions::{CLOSING, OPENING, ShareSessions};
use crate::api::context::{Context, refusal};
use crate::api::records::metering::{Served, count_read};
use crate::api::records::redirect::leader_hint;
use crate::coordinator::share::{Offer, Plan};
use crate::ids::{PartitionId, TopicId};
use crate::metadata::{QuotaKind, Refusal};
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};
use crate::wire::TopicKey;
use crate::wire::share_fetch::{PartitionResponse, Response};

/// The other mode lets a fetch take the rest of a batch beyond its limit on records.
const RECORD_LIMIT: i8 = 1;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    sessions: &ShareSessions<R>,
    (cx, connection): (&Context, &Rc<Connection>),
    request: ShareFetchRequest,
) -> Response {
    let deadline = shard.runtime.now() + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let mut response = match serve(shard, sessions, (cx, connection), request, deadline).await {
        Ok(response) => response,
        Err(Refusal { error, message }) => {
            if error == ShareSessionLimitReached {
                // The client asks again at once.
                connection.wait_until(shard.runtime.sleep_until(deadline)).await;
            }
            connection.meter.notes().add_error(Some(error));
            return Response { error: Some((error, message)), ..Response::default() };
        }
    };
    let mut bytes = 0;
    for (id, partition) in &mut response.partitions {
        let (at, endpoints) = ((&TopicKey::Id(id.topic), id.index), &mut response.node_endpoints);
        partition.current_leader =
            leader_hint(shard, &connection.listener, at, partition.error, endpoints);
        bytes += partition.records.iter().map(Bytes::len).sum::<usize>();
    }
    shard.meters.fetched_bytes.add(bytes);
    response.throttle_time_ms =
        shard.quotas.charge((connection, &cx.client_id), QuotaKind::Fetch, bytes);
    let partitions = response.partitions.iter().map(served);
    count_read((shard, connection), response.throttle_time_ms, partitions);
    response
}

fn served((id, partition): (&PartitionId, &PartitionResponse)) -> Served<TopicKey> {
    let acquired = partition.acquired.iter().map(|it| (it.offsets.end - it.offsets.start) as u64);
    Served {
        topic: TopicKey::Id(id.topic),
        index: id.index,
        bytes: partition.records.iter().map(|part| part.len() as u64).sum(),
        records: acquired.sum(),
        error: partition.error.or(partition.acknowledge_error.as_ref().map(|(error, _)| *error)),
    }
}

async fn serve<R: Runtime>(
    shard: &Rc<Shard<R>>,
    sessions: &ShareSessions<R>,
    (cx, connection): (&Context, &Rc<Connection>),
    request: ShareFetchRequest,
    deadline: Instant,
) -> Result<Response, Refusal> {
    let ShareFetchRequest {
        share_session_epoch: epoch, max_records, min_bytes, is_renew_ack, ..
    } = request;
    let member = Member::of(shard, (cx, connection), (request.group_id, request.member_id))?;
    let mut named: BTreeMap<_, _> = partitions_of!(request.topics).collect();
    if is_renew_ack && [max_records, min_bytes, request.max_bytes, request.max_wait_ms] != [0; 4] {
        return Err(refusal(InvalidRequest, "A fetch that renews locks must have limits of 0."));
    } else if epoch == OPENING && named.values().any(|asked| !asked.is_empty()) {
        return Err(refusal(
            InvalidRequest,
            "A fetch that opens a session must acknowledge nothing.",
        ));
    }
    sessions.advance(&member, epoch)?;
    let forgotten = request.forgotten_topics_data.into_iter().flat_map(|forgotten| {
        let topic = TopicId(forgotten.topic_id);
        forgotten.partitions.into_iter().map(move |index| PartitionId { topic, index })
    });
    let added = sessions.change_partitions((&member, cx), named.keys().copied(), forgotten)?;
    named.retain(|_, asked| !asked.is_empty());
    let acknowledgements = Acknowledgements::apply((shard, cx), &member, named, is_renew_ack).await;

    let allowance = shard.quotas.fetch_allowance((connection, &cx.client_id));
    let max_bytes = (request.max_bytes.max(0) as usize).min(shard.config.fetch_max_bytes);
    let limits = Limits {
        max_bytes: max_bytes.min(allowance),
        is_strict: request.share_acquire_mode == RECORD_LIMIT,
    };
    let mut fetch = Fetch {
        shard,
        sender: (cx, connection),
        member: &member,
        max_records: max_records.into(),
        min_bytes: (min_bytes.max(0) as usize).min(limits.max_bytes),
        deadline,
        partitions: added.iter().map(|&id| (id, PartitionResponse::default())).collect(),
        added,
        acknowledgements,
    };
    if epoch == CLOSING {
        fetch.partitions.clear();
        sessions.close(&member);
    } else if max_records > 0
        && allowance > 0
        && let Some(last) = fetch.acquire(sessions.partitions(&member), limits).await
    {
        sessions.note_served(&member, last);
    }
    let Fetch { mut partitions, acknowledgements, .. } = fetch;
    for (id, outcome) in acknowledgements.finish(shard, &member).await {
        partitions.entry(id).or_default().acknowledge_error =
            outcome.err().map(|it| (it.error, it.message));
    }
    Ok(Response { lock_timeout_ms: member.lock_timeout_ms(), partitions, ..Response::default() })
}

struct Fetch<'a, R: Runtime> {
    shard: &'a Rc<Shard<R>>,
    sender: (&'a Context, &'a Rc<Connection>),
    member: &'a Member,
    max_records: i64,
    min_bytes: usize,
    deadline: Instant,
    /// Those that are new to the session, and have not been asked yet.
    added: BTreeSet<PartitionId>,
    acknowledgements: Acknowledgements,
    partitions: BTreeMap<PartitionId, PartitionResponse>,
}

/// What the partitions have offered.
struct Offers {
    /// Cut to the fetch's limit on records, which may leave the last few with none.
    plans: Vec<(PartitionId, Plan)>,
    is_enough: bool,
    /// The client must go elsewhere for some partition.
    is_urgent: bool,
    is_busy: bool,
    ask_again_at: Instant,
}

impl<R: Runtime> Fetch<'_, R> {
    /// Returns the last of `all` that has had its turn, if any had records.
    async fn acquire(&mut self, all: Vec<PartitionId>, limits: Limits) -> Option<PartitionId> {
        let (shard, (_, connection)) = (self.shard, self.sender);
        // Those whose state has just been stored.
        let mut chosen = Vec::new();
        loop {
            connection.forget_changes();
            let has_chosen = !chosen.is_empty();
            let offers = self.ask(if has_chosen { &chosen } else { &all }, has_chosen).await;
            let is_over =
                offers.is_urgent || all.is_empty() || shard.runtime.now() >= self.deadline;
            if connection.has_ended() {
                return None;
            } else if has_chosen && !offers.plans.is_empty() {
                let delivered =
                    deliver((shard, connection), self.member, &offers.plans, limits).await;
                // Only the first with records may exceed its plan's size, so one that got none
                // after that must go first next time.
                let each = offers.plans.iter().zip(&delivered);
                let served = each.map(|(&(id, _), it)| (!it.acquired.is_empty()).then_some(id));
                let last = served.skip_while(Option::is_none).map_while(|id| id).last();
                let mut has_failed = false;
                for (&(id, _), partition) in offers.plans.iter().zip(delivered) {
                    has_failed |= partition.error.is_some();
                    if partition.error.is_some() || !partition.acquired.is_empty() {
                        self.partitions.insert(id, partition);
                    }
                }
                if last.is_some() || has_failed || is_over {
                    return last;
                }
                chosen.clear();
            } else if !offers.plans.is_empty() && (offers.is_enough || is_over) {
                let wanted = offers.plans.iter().filter(|(_, plan)| plan.records > 0);
                let wanted = wanted.map(|&(id, _)| id).collect();
                chosen = self.acknowledgements.store(shard, self.member, wanted).await;
                if chosen.is_empty() && is_over {
                    return None;
                }
            } else if is_over {
                return None;
            } else if has_chosen && !offers.is_busy {
                chosen.clear();
            } else {
                let timer = connection.wait_until(shard.runtime.sleep_until(offers.ask_again_at));
                connection.partition_change().or(timer).await;
            }
        }
    }

    /// The ACLs are checked each time, so that a waiting fetch stops when its ACL is deleted.
    async fn ask(&mut self, ids: &[PartitionId], reserves: bool) -> Offers {
        let (added, deadline) = (std::mem::take(&mut self.added), self.deadline);
        let asking = ids.iter().map(|id| {
            (
                *id,
                Asking {
                    reserves,
                    wants_more: self.min_bytes > 1,
                    is_new: added.contains(id),
                    deadline,
                },
            )
        });
        let answers =
            self.member.on_owners((self.shard, Some(self.sender.0)), asking, owner::offer).await;
        let mut offers = Offers {
            plans: Vec::new(),
            is_enough: false,
            is_urgent: false,
            is_busy: false,
            ask_again_at: deadline,
        };
        let (mut left, mut bytes) = (self.max_records, 0usize);
        for (&id, answer) in ids.iter().zip(answers) {
            let (error, retry_at) = match answer {
                Ok(Offer::Records(mut plan)) => {
                    // Stopping short of it makes it the first of the next fetch.
                    let must_wait = plan.is_alone && !offers.plans.is_empty();
                    plan.records = if must_wait { 0 } else { plan.records.min(left) };
                    left = if plan.is_alone { 0 } else { left - plan.records };
                    bytes = bytes.saturating_add(plan.record_bytes());
                    offers.plans.push((id, plan));
                    (None, None)
                }
                Ok(Offer::Busy(until)) => {
                    offers.is_busy = true;
                    (None, Some(until))
                }
                Ok(Offer::Nothing(until)) => (None, until),
                Ok(Offer::Refused(error, until)) => (Some(error), Some(until)),
                Err(error) => {
                    // A shard that lacks memory gains nothing from being asked again at once.
                    offers.is_urgent |= error != UnknownServerError;
                    (Some(error), None)
                }
            };
            offers.ask_again_at = offers.ask_again_at.min(retry_at.unwrap_or(deadline));
            if error.is_some() || self.partitions.contains_key(&id) {
                self.partitions.entry(id).or_default().error = error;
            }
        }
        Offers { is_enough: left == 0 || bytes >= self.min_bytes, ..offers }
    }
}
