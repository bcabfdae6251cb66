//! Readies the topic for a run, and watches its replicas during it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kafka_protocol::ResponseError;

use super::interrupt;
use crate::cli::tool;
use crate::client::admin::{LogEnd, NewTopic};
use crate::client::producer::{Producer, Record, Settings};
use crate::client::{Backoff, Client, Topic};

/// A thousand replicated partitions take a while to appear on a small machine.
const READY_PATIENCE: Duration = Duration::from_secs(180);

/// A node may not have heard yet of those that started just after it.
pub fn await_brokers(client: &mut Client, count: usize) -> Result<()> {
    let mut backoff = Backoff::new(READY_PATIENCE);
    while client.broker_ids().len() < count {
        interrupt::check()?;
        ensure!(backoff.pause(), "only {} of {count} brokers came up", client.broker_ids().len());
        client.refresh_brokers()?;
    }
    Ok(())
}

/// Creates the topic and returns true, or finds one that is just as asked for.
pub fn create_or_reuse(client: &mut Client, wanted: &NewTopic) -> Result<bool> {
    let name = &wanted.name;
    match client.topic_admin().create_topic(wanted) {
        Err(error) if error.code() == Some(ResponseError::TopicAlreadyExists) => {}
        outcome => return Ok(outcome.map(|_| true)?),
    }
    let topic = Backoff::new(READY_PATIENCE).retry(|| client.topic(name))?;
    let (partitions, replicas) = (topic.partitions.len(), topic.partitions[0].replicas.len());
    ensure!(
        (Some(partitions as i32), Some(replicas as i16))
            == (wanted.partitions, wanted.replication_factor),
        "topic {name} exists with {partitions} partitions of {replicas} replicas, which this \
         workload does not ask for: name another --topic"
    );
    let settings =
        client.topic_admin().topic_settings(&[name])?.into_values().next().unwrap_or_default();
    for (key, value) in &wanted.configs {
        ensure!(
            settings.get(key).is_some_and(|setting| setting.value == *value),
            "topic {name} exists without {key}={value}: name another --topic"
        );
    }
    Ok(false)
}

/// Waits until every replica works.
pub fn await_ready(client: &mut Client, name: &str) -> Result<Topic> {
    // Metadata shows a new partition in sync before its replicas exist. A write proves that they do.
    let partitions = await_full_isrs(client, name)?.partitions;
    let settings =
        Settings { idempotent: false, delivery_timeout: READY_PATIENCE, ..Settings::default() };
    let mut producer = Producer::new(client, name, settings)?;
    for partition in partitions {
        let (key, value) = (Some(b"ready".to_vec()), Some(Vec::new()));
        let record = Record { timestamp: tool::now_ms(), key, value, ..Record::default() };
        producer.push_to(partition.index, record);
    }
    producer.flush()?;
    await_full_isrs(client, name)
}

/// The offset at one end of each partition's log.
pub fn offsets(client: &mut Client, name: &str, end: LogEnd) -> Result<Vec<i64>> {
    Ok(Backoff::new(READY_PATIENCE).retry(|| {
        let topic = client.topic(name)?;
        topic
            .partitions
            .iter()
            .try_for_each(|partition| topic.leader(partition.index).map(drop))?;
        let mut ends = Vec::new();
        for (leader, led) in topic.by_leader() {
            ends.extend(client.topic_admin().offsets(&topic, leader, &led, end)?);
        }
        ends.sort_unstable();
        Ok(ends.into_iter().map(|(_, offset)| offset).collect())
    })?)
}

pub fn await_full_isrs(client: &mut Client, name: &str) -> Result<Topic> {
    let mut backoff = Backoff::new(READY_PATIENCE);
    loop {
        interrupt::check()?;
        match client.topic(name) {
            Ok(topic) => match isr_problem(&topic) {
                None => return Ok(topic),
                Some(_) if backoff.pause() => {}
                Some(isr_problem) => bail!("topic {name} did not become ready: {isr_problem}"),
            },
            Err(error) => backoff.absorb(error)?,
        }
    }
}

/// Describes a partition that lacks a leader or part of its ISR, if there is one.
pub fn isr_problem(topic: &Topic) -> Option<String> {
    topic.partitions.iter().find_map(|partition| {
        let (index, in_sync) = (partition.index, partition.isr.len());
        match partition.replicas.len() {
            _ if partition.leader.is_none() => Some(format!("partition {index} had no leader")),
            all if in_sync < all => {
                Some(format!("partition {index} had {in_sync} of {all} replicas in sync"))
            }
            _ => None,
        }
    })
}
