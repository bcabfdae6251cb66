//! A member of the `consumer` protocol (KIP-848). It keeps reading the partitions that stay.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::cluster::{LOOKUP_TIMEOUT, topic_name};
use super::coordinator_link::{CoordinatorLink, REBALANCE_TIMEOUT, Starts, TOPICS_MAX_AGE};
use super::groups::{Offsets, check_group, group_id};
use super::{Client, Result, Subscription};
use crate::wire::member_epoch::{JOINING, LEAVING};

/// Each partition by its topic's id.
pub(super) type Partitions = BTreeSet<(Uuid, i32)>;

pub(super) fn after(interval_ms: i32) -> Instant {
    Instant::now() + Duration::from_millis(interval_ms.max(0) as u64)
}

pub struct ConsumerMember {
    link: CoordinatorLink,
    subscription: Subscription,
    assignor: Option<StrBytes>,
    id: StrBytes,
    epoch: i32,
    /// The names that the subscription matched, and when.
    topics: Option<(Vec<String>, Instant)>,
    /// What the coordinator last said, and what the caller last took on.
    assigned: Partitions,
    owned: Partitions,
    heartbeat_at: Instant,
}

impl ConsumerMember {
    pub fn new(
        client: Client,
        group: String,
        subscription: Subscription,
        assignor: Option<String>,
    ) -> Self {
        Self {
            link: CoordinatorLink::new(client, group),
            subscription,
            assignor: assignor.map(Into::into),
            id: Uuid::new_v4().to_string().into(),
            epoch: JOINING,
            topics: None,
            assigned: Partitions::new(),
            owned: Partitions::new(),
            heartbeat_at: Instant::now(),
        }
    }

    pub fn time_to_heartbeat(&self) -> Duration {
        self.heartbeat_at.saturating_duration_since(Instant::now())
    }

    /// Joins, or stays in the group. Returns false if it has lost its place and its partitions.
    pub fn heartbeat(&mut self) -> Result<bool> {
        if self.topics.as_ref().is_none_or(|(_, seen)| seen.elapsed() > TOPICS_MAX_AGE) {
            self.topics = Some((self.subscription.names(&mut self.link.client)?, Instant::now()));
        }
        let names = self.topics.iter().flat_map(|(names, _)| names).map(|name| topic_name(name));
        let owned: Vec<_> = self.owned.iter().collect();
        let owned = owned.chunk_by(|a, b| a.0 == b.0).map(|run| {
            let indexes = run.iter().map(|(_, index)| *index).collect();
            TopicPartitions::default().with_topic_id(run[0].0).with_partitions(indexes)
        });
        // With every field filled in, each reply has the assignment, and none can be missed.
        let request = (self.request(self.epoch))
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_subscribed_topic_names(Some(names.collect()))
            .with_server_assignor(self.assignor.clone())
            .with_topic_partitions(Some(owned.collect()));
        let reply = self.link.call(&request, LOOKUP_TIMEOUT, &|| true)?;
        let error = (reply.error_code, reply.error_message.as_ref());
        if !self.link.check_heartbeat(error, self.epoch == JOINING)? {
            (self.epoch, self.assigned, self.owned) = (JOINING, [].into(), [].into());
            return Ok(false);
        }
        (self.epoch, self.heartbeat_at) = (reply.member_epoch, after(reply.heartbeat_interval_ms));
        if let Some(assignment) = reply.assignment {
            let topics = assignment.topic_partitions.iter();
            let each = topics.flat_map(|it| it.partitions.iter().map(|&at| (it.topic_id, at)));
            self.assigned = each.collect();
        }
        Ok(true)
    }

    pub fn has_new_assignment(&self) -> bool {
        self.assigned != self.owned
    }

    /// The caller must have committed, and must read only these partitions from now on. Those of a
    /// topic that it has yet to hear of are left to a later call.
    pub fn take_assignment(&mut self) -> Result<Starts> {
        let topics = self.link.client.topics()?;
        let name_of = |id| topics.iter().find(|topic| topic.id == id).map(|it| it.name.clone());
        let known =
            self.assigned.iter().filter_map(|&(id, at)| Some(((id, at), (name_of(id)?, at))));
        let (owned, names): (Partitions, Vec<_>) = known.unzip();
        let starts = self.link.starts(names.into_iter())?;
        if owned != self.owned {
            (self.owned, self.heartbeat_at) = (owned, Instant::now());
        }
        Ok(starts)
    }

    /// One try at committing offsets.
    pub fn commit(&mut self, offsets: &Offsets) -> Result<()> {
        self.link.commit((&self.id, self.epoch), offsets)
    }

    /// Leaves the group, so that the others need not wait for its session to end.
    pub fn leave(&mut self) -> Result<()> {
        if self.epoch == JOINING {
            return Ok(());
        }
        let reply = self.link.call(&self.request(LEAVING), LOOKUP_TIMEOUT, &|| true)?;
        check_group(reply.error_code, &self.link.group)
    }

    fn request(&self, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(group_id(&self.link.group))
            .with_member_id(self.id.clone())
            .with_member_epoch(epoch)
    }
}
