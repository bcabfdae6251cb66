//! ConsumerGroupHeartbeat, with which a member joins, reports what it owns, and leaves.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;

use super::assignment::{Held, Owned, by_topic};
use super::member::Profile;
use super::subscriptions::Subscription;
use super::{ConsumerGroup, pattern};
use crate::config::{Assignor, ConsumerConfig};
use crate::coordinator::group::catalog::Catalog;
use crate::coordinator::group::classic::{Joiner, millis};
use crate::coordinator::group::copy_text;
use crate::coordinator::group::env::{Env, Written};
use crate::ids::{PartitionId, TopicId};
use crate::wire::member_epoch::{AWAY, JOINING, LEAVING};

type Request = ConsumerGroupHeartbeatRequest;
type Response = ConsumerGroupHeartbeatResponse;

const OWN_ID_FROM: i16 = 1;
const UNCHANGED_TIMEOUT: i32 = -1;
/// The shortest heartbeat interval of a group that has not settled.
const HURRIED_INTERVAL: Duration = Duration::from_millis(20);
/// So a group that has not settled sends about 2,000 heartbeats a second at most.
const HURRIED_INTERVAL_PER_MEMBER: Duration = Duration::from_micros(500);
/// The interval is at least this fraction of the time that the group has been waiting.
const HURRY_DIVISOR: u32 = 8;

/// An error code, and a message that names the cause and the remedy.
#[derive(Debug, PartialEq)]
pub struct Refused(pub ResponseError, pub Cow<'static, str>);

impl From<ResponseError> for Refused {
    fn from(error: ResponseError) -> Self {
        let message = match error {
            UnknownMemberId => "The group has no such member. Give up all partitions and rejoin.",
            FencedMemberEpoch => "The member's epoch is wrong. Give up all partitions and rejoin.",
            FencedInstanceId => "Another member has this group.instance.id. Give each its own.",
            UnreleasedInstanceId => {
                "A member with this group.instance.id is still in the group. Stop it, or wait for \
                 its session to end."
            }
            GroupMaxSizeReached => {
                "The group is full. Raise group.consumer.max.size or group.share.max.size."
            }
            GroupIdNotFound => "No group of the consumer protocol has this id.",
            UnknownServerError => "The member could not be stored. The broker's log says why.",
            _ => "",
        };
        Self(error, message.into())
    }
}

/// A response that may be sent once `written` is.
pub struct Beat {
    pub response: Response,
    pub written: Written,
}

/// The checks that need no group.
pub fn check_heartbeat(
    version: i16,
    request: &Request,
    config: &ConsumerConfig,
) -> Result<(), Refused> {
    let is_blank = |text: &StrBytes| text.trim().is_empty();
    let (epoch, owned) = (request.member_epoch, &request.topic_partitions);
    let needs_id = version >= OWN_ID_FROM || epoch > JOINING || epoch == LEAVING;
    let subscribes =
        request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    let fault = match epoch {
        _ if needs_id && is_blank(&request.member_id) => "The member's id is empty.",
        _ if is_blank(&request.group_id) => "The group's id is empty. Set group.id.",
        _ if request.instance_id.as_ref().is_some_and(is_blank) => "group.instance.id is empty.",
        _ if request.rack_id.as_ref().is_some_and(is_blank) => "client.rack is empty.",
        JOINING if request.rebalance_timeout_ms == UNCHANGED_TIMEOUT => {
            "A member that joins must give its rebalance timeout."
        }
        JOINING if !owned.as_ref().is_some_and(Vec::is_empty) => {
            "A member that joins must give an empty list of partitions."
        }
        JOINING if !subscribes => "A member that joins must give its topics or a pattern.",
        AWAY if request.instance_id.is_none() => "Only a static member may leave with epoch -2.",
        ..AWAY => "The member's epoch is below -2.",
        _ => return check_assignor(request.server_assignor.as_deref(), config),
    };
    Err(Refused(InvalidRequest, fault.into()))
}

fn check_assignor(name: Option<&str>, config: &ConsumerConfig) -> Result<(), Refused> {
    let offered = config.assignors.iter().map(|assignor| assignor.name());
    if name.is_none_or(|name| offered.clone().any(|it| it == name)) {
        return Ok(());
    }
    let offered = offered.collect::<Vec<_>>().join(" or ");
    let message = format!("There is no such assignor. Set group.remote.assignor to {offered}.");
    Err(Refused(UnsupportedAssignor, message.into()))
}

/// The request has passed [`check_heartbeat`].
pub(in crate::coordinator::group) fn serve(
    group: &mut ConsumerGroup,
    env: &mut Env<'_>,
    catalog: &dyn Catalog,
    sender: &Joiner,
    request: &Request,
) -> Result<Beat, Refused> {
    if request.member_epoch < JOINING {
        return Ok(leave(group, env, request)?);
    }
    let id = match &request.member_id {
        id if id.is_empty() => env.context.random_id().to_string().into(),
        id => id.clone(),
    };
    let owned = request.topic_partitions.as_ref().map(|topics| {
        let each = topics.iter().flat_map(|topic| {
            let (id, indexes) = (TopicId(topic.topic_id), topic.partitions.iter());
            indexes.map(move |&index| PartitionId { topic: id, index })
        });
        each.collect::<Owned>()
    });
    let timing = group.config(env).timing(catalog.group_settings(&group.id));
    let known = identify(group, &id, request, owned.as_ref())?;
    let mut profile = updated(known.cloned().unwrap_or_default(), sender, request)?;
    profile.terms.session_timeout = timing.session_timeout;

    let id = group.admit(env, &id, profile)?;
    group.renew_session(&id, env.now);
    group.refresh_pattern(env, catalog, &id);
    group.update_targets(env, catalog);
    let has_changed = group.reconcile(env, &id, owned.as_ref())?;

    let member = group.member(&id);
    // A client fills in every field after an error, when it may have missed a reply.
    let is_full = request.rebalance_timeout_ms != UNCHANGED_TIMEOUT
        && (request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some())
        && owned.is_some();
    let tells_assignment = has_changed || is_full || request.member_epoch == JOINING;
    let interval = next_interval(group, &member.profile, timing.heartbeat_interval, env.now);
    let response = Response::default()
        .with_member_epoch(member.assignment.epoch)
        .with_heartbeat_interval_ms(interval.as_millis() as i32)
        .with_assignment(tells_assignment.then(|| listed(&member.assignment.assigned)))
        .with_member_id(Some(id));
    Ok(Beat { response, written: env.replicated_to(member.written) })
}

/// The memory that a joining member would take, or why [`serve`] would refuse it.
pub(super) fn check_joiner(
    group: &ConsumerGroup,
    env: &Env<'_>,
    sender: &Joiner,
    request: &Request,
) -> Result<usize, Refused> {
    let id = match &request.member_id {
        // As long as the id that it will be given.
        id if id.is_empty() => uuid::Uuid::nil().to_string().into(),
        id => id.clone(),
    };
    let known = identify(group, &id, request, None)?;
    let profile = updated(known.cloned().unwrap_or_default(), sender, request)?;
    Ok(group.growth(env, &id, &profile)?)
}

/// The profile that the request changes. `None` for a new member.
fn identify<'a>(
    group: &'a ConsumerGroup,
    id: &StrBytes,
    request: &Request,
    owned: Option<&Owned>,
) -> Result<Option<&'a Profile>, ResponseError> {
    let (members, instance) = (&group.members, request.instance_id.as_ref());
    if request.member_epoch != JOINING {
        let (_, member) = members.find(id, instance)?;
        let is_current = member.assignment.accepts(request.member_epoch, owned);
        return if is_current { Ok(Some(&member.profile)) } else { Err(FencedMemberEpoch) };
    }
    let holder = members.id_of_instance(instance).filter(|holder| *holder != id);
    match holder.map(|holder| group.member(holder)) {
        // A classic member cannot say that it is away.
        Some(old) if old.assignment.epoch != AWAY && !old.profile.is_classic() => {
            Err(UnreleasedInstanceId)
        }
        old => Ok(old.or(members.get(id)).map(|member| &member.profile)),
    }
}

/// A field that the request leaves out is unchanged.
fn updated(mut profile: Profile, sender: &Joiner, request: &Request) -> Result<Profile, Refused> {
    let Subscription { names: old_names, pattern: old_pattern } = &*profile.subscription;
    let (names, pattern) = (&request.subscribed_topic_names, &request.subscribed_topic_regex);
    if let Some(text) = pattern.as_ref().filter(|text| *text != old_pattern)
        && let Err(error) = pattern::compile(text)
    {
        let message = format!("The subscription's regular expression is invalid: {error}.");
        return Err(Refused(InvalidRegularExpression, message.into()));
    }
    if names.is_some() || pattern.is_some() {
        let pattern = pattern.as_ref().unwrap_or(old_pattern);
        profile.subscription = Rc::new(match names {
            Some(names) => Subscription::new(names.iter().map(|name| &name.0), pattern),
            None => Subscription::new(old_names, pattern),
        });
    }
    if request.rebalance_timeout_ms != UNCHANGED_TIMEOUT {
        profile.terms.rebalance_timeout = millis(request.rebalance_timeout_ms);
    }
    profile.terms.protocols.clear();
    let assignor = request.server_assignor.as_deref().and_then(Assignor::named);
    Ok(Profile {
        instance: request.instance_id.as_deref().map(copy_text).or(profile.instance),
        rack: request.rack_id.as_deref().map(copy_text).or(profile.rack),
        client_id: sender.client_id.clone(),
        client_host: sender.client_host.clone(),
        assignor: assignor.or(profile.assignor),
        ..profile
    })
}

/// Members learn of changes only by asking, so they ask more often until the group has settled.
fn next_interval(group: &ConsumerGroup, of: &Profile, usual: Duration, now: Instant) -> Duration {
    if group.members.subscriptions().is_resolving(&of.subscription.pattern) {
        return HURRIED_INTERVAL.min(usual);
    } else if group.is_settled() || group.target.is_put_off() {
        return usual;
    }
    let is_assigned = group.target.epoch == group.epoch && !group.target.is_stale;
    let waited = group.target.since.filter(|_| is_assigned).map(|since| now - since);
    let by_size = HURRIED_INTERVAL_PER_MEMBER * group.members.len() as u32;
    let floors = [by_size, group.target.pause(), waited.unwrap_or_default() / HURRY_DIVISOR];
    floors.into_iter().fold(HURRIED_INTERVAL, Duration::max).min(usual)
}

fn listed(partitions: &Held) -> Assignment {
    let topics = by_topic(partitions.keys()).into_iter().map(|(topic, indexes)| {
        TopicPartitions::default().with_topic_id(topic.0).with_partitions(indexes)
    });
    Assignment::default().with_topic_partitions(topics.collect())
}

fn leave(
    group: &mut ConsumerGroup,
    env: &mut Env<'_>,
    request: &Request,
) -> Result<Beat, ResponseError> {
    let (id, member) = group.members.find(&request.member_id, request.instance_id.as_ref())?;
    let id = id.clone();
    let end = match request.member_epoch {
        AWAY => {
            group.set_assignment(env, &id, member.assignment.away())?;
            group.member(&id).written
        }
        _ => group.remove(env, &id, "it left")?,
    };
    let response =
        Response::default().with_member_id(Some(id)).with_member_epoch(request.member_epoch);
    Ok(Beat { response, written: env.replicated_to(end) })
}
