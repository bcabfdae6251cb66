//! Clients of the `consumer` protocol, and the topics that they read.

use std::collections::BTreeSet;

use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::offsets::commit_request;
use super::*;
use crate::config::Overrides;

pub(super) const PARTITIONS: i32 = 4;

#[derive(Default)]
pub(super) struct Topics {
    version: u64,
    ids: TopicIds,
    sizes: BTreeMap<TopicId, i32>,
    pub hidden: Option<&'static str>,
    pub settings: Option<Overrides>,
}

impl Topics {
    pub fn of(topics: &BTreeMap<&'static str, TopicId>) -> Self {
        let mut all = Self::default();
        topics.keys().for_each(|name| all.set(name, PARTITIONS));
        all
    }

    /// Ids count from 1, in the order of creation. A size of 0 deletes the topic.
    pub fn set(&mut self, name: &str, size: i32) {
        self.version += 1;
        if size == 0 {
            self.ids.remove(name);
        } else if let Some(id) = self.ids.get(name) {
            self.sizes.insert(*id, size);
        } else {
            let id = TopicId(Uuid::from_u128(self.sizes.len() as u128 + 1));
            self.ids.insert(name.into(), id);
            self.sizes.insert(id, size);
        }
    }
}

impl Catalog for Topics {
    fn version(&self) -> u64 {
        self.version
    }

    fn topic_ids(&self) -> &TopicIds {
        &self.ids
    }

    fn partition_count(&self, topic: TopicId) -> i32 {
        self.sizes[&topic]
    }

    fn may_describe(&self, topic: &str) -> bool {
        self.hidden != Some(topic)
    }

    fn group_settings(&self, _: &str) -> Option<&Overrides> {
        self.settings.as_ref()
    }
}

/// It owns whatever it was last assigned, and reports that in its next heartbeat.
#[derive(Clone)]
pub(super) struct Consumer {
    /// What it sends when it joins.
    pub joining: ConsumerGroupHeartbeatRequest,
    pub epoch: i32,
    /// By the number of the topic.
    pub owned: BTreeSet<(u128, i32)>,
    is_reported: bool,
    pub interval_ms: i32,
}

impl Consumer {
    pub fn new(id: &str) -> Self {
        let joining = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GroupId(GROUP))
            .with_member_id(id.to_owned().into())
            .with_rebalance_timeout_ms(REBALANCE_MS as i32)
            .with_subscribed_topic_names(Some(vec![TopicName("t".into())]));
        Self { joining, epoch: 0, owned: BTreeSet::new(), is_reported: false, interval_ms: 0 }
    }

    pub fn of_instance(id: &str, instance: &'static str) -> Self {
        let mut consumer = Self::new(id);
        consumer.joining.instance_id = Some(instance.into());
        consumer
    }

    pub fn matching(id: &str, pattern: &'static str) -> Self {
        let mut consumer = Self::new(id);
        consumer.joining.subscribed_topic_names = None;
        consumer.joining.subscribed_topic_regex = Some(pattern.into());
        consumer
    }

    pub fn indexes(&self) -> Vec<i32> {
        self.owned.iter().map(|&(_, index)| index).collect()
    }

    pub fn topics(&self) -> BTreeSet<u128> {
        self.owned.iter().map(|&(topic, _)| topic).collect()
    }

    /// With every field, as after an error.
    pub fn full_request(&self) -> ConsumerGroupHeartbeatRequest {
        let owned = self.owned.iter().map(|&(topic, index)| {
            let topic = TopicPartitions::default().with_topic_id(Uuid::from_u128(topic));
            topic.with_partitions(vec![index])
        });
        let request = self.joining.clone().with_member_epoch(self.epoch);
        request.with_topic_partitions(Some(owned.collect()))
    }

    /// With nothing but who it is.
    pub fn bare_request(&self, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GroupId(GROUP))
            .with_member_id(self.joining.member_id.clone())
            .with_instance_id(self.joining.instance_id.clone())
            .with_member_epoch(epoch)
    }
}

impl World {
    pub(super) fn send_beat(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<Beat, ResponseError> {
        let sender = Joiner { version: 1, client_id: "client".into(), client_host: "/host".into() };
        let is_share = self.is_share;
        check_heartbeat(1, request, &self.config.consumer)
            .and_then(|()| {
                self.with_catalog(|turn, all| match is_share {
                    true => turn.shares().heartbeat(sender, request, all),
                    false => turn.consumer_heartbeat(sender, request, all),
                })
            })
            .map_err(|Refused(error, _)| error)
    }

    pub(super) fn try_beat(&mut self, consumer: &mut Consumer) -> Result<(), ResponseError> {
        let request = match consumer.is_reported {
            true => consumer.bare_request(consumer.epoch),
            false => consumer.full_request(),
        };
        consumer.is_reported = false;
        let Beat { response, written } = self.send_beat(&request)?;
        self.turn();
        answered(written)?;
        (consumer.epoch, consumer.interval_ms) =
            (response.member_epoch, response.heartbeat_interval_ms);
        let assigned = response.assignment.map(|assignment| {
            let topics = assignment.topic_partitions.into_iter();
            let each = |(id, all): (u128, Vec<_>)| all.into_iter().map(move |index| (id, index));
            topics.flat_map(|it| each((it.topic_id.as_u128(), it.partitions))).collect()
        });
        consumer.is_reported = assigned.as_ref().is_none_or(|it| *it == consumer.owned);
        if let Some(assigned) = assigned {
            consumer.owned = assigned;
        }
        Ok(())
    }

    #[track_caller]
    pub(super) fn beat(&mut self, consumer: &mut Consumer) {
        assert_eq!(self.try_beat(consumer), Ok(()));
    }

    /// Enough rounds of heartbeats for any one change.
    #[track_caller]
    pub(super) fn converge(&mut self, consumers: &mut [Consumer]) {
        for _ in 0..4 {
            consumers.iter_mut().for_each(|consumer| self.beat(consumer));
            self.pass(consumers[0].interval_ms as u64);
        }
        assert_eq!(self.described().group_state.as_str(), "Stable");
    }

    pub(super) fn pair(&mut self) -> [Consumer; 2] {
        let mut pair = ["a", "b"].map(Consumer::new);
        self.converge(&mut pair);
        pair
    }

    pub(super) fn depart(&mut self, consumer: &Consumer, epoch: i32) {
        let beat = self.send_beat(&consumer.bare_request(epoch)).unwrap();
        assert_eq!(beat.response.member_epoch, epoch);
    }

    #[track_caller]
    pub(super) fn described(&mut self) -> DescribedGroup {
        self.turn().describe_consumer(&GROUP).expect("it is a consumer group")
    }

    /// Commits the first `partitions` of `t`.
    pub(super) fn commit_at(
        &mut self,
        consumer: &Consumer,
        epoch: i32,
        partitions: i32,
    ) -> Result<(), ResponseError> {
        let request = commit_request("t", partitions, 1)
            .with_member_id(consumer.joining.member_id.clone())
            .with_generation_id_or_member_epoch(epoch);
        self.turn().commit(9, &request).map(drop)
    }
}
