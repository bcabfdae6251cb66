//! The table of topics, and a topic's page.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hyper::StatusCode;
use maud::{Markup, html};

use super::records::{self, Answer};
use super::table::{Table, has};
use super::text::{condition, condition_name, count, few, link, name, nodes, rank};
use super::{Content, Context, groups, traffic};
use crate::client::health::Kind;
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{Partition, Topic, topic_names};
use crate::monitoring::traffic_survey::Traffic;

pub struct Summary<'a> {
    topic: &'a Topic,
    worst: Option<Kind>,
    /// The records that the slowest follower lacks, summed over the partitions.
    lag: u64,
}

impl<'a> Summary<'a> {
    fn of(cx: &Context, topic: &'a Topic) -> Self {
        let name = |index| (topic.name.to_string(), index);
        let troubles = cx.health.verdict.troubles.range(name(0)..=name(i32::MAX));
        let id = |index| PartitionId { topic: topic.id, index };
        let lags = cx.findings.follower_lags.range(id(0)..=id(i32::MAX));
        Self { topic, worst: troubles.map(|it| *it.1).min(), lag: lags.map(|it| it.1).sum() }
    }

    fn in_sync(&self) -> String {
        let sum = |of: fn(&Partition) -> usize| self.topic.partitions.iter().map(of).sum::<usize>();
        let (isr, replicas) = (sum(|it| it.isr.len()), sum(|it| it.replicas.len()));
        format!("{} of {}", count(isr as u64), count(replicas as u64))
    }

    fn leaders(&self) -> Markup {
        let mut led = BTreeMap::<NodeId, u64>::new();
        for leader in self.topic.partitions.iter().filter_map(|it| it.leader) {
            *led.entry(leader).or_default() += 1;
        }
        let mut led = Vec::from_iter(led);
        led.sort_by_key(|&(_, partitions)| Reverse(partitions));
        few(led.iter().map(|it| html! { (it.0) span.note { "\u{a0}×" (count(it.1)) } }))
    }
}

/// Those in trouble first.
pub fn table(cx: &Context) -> Table<'_, Summary<'_>> {
    let mut topics: Vec<_> = cx.image.topics.values().map(|it| Summary::of(cx, it)).collect();
    topics.sort_by_key(|&Summary { topic, worst, .. }| {
        (rank(worst), topic_names::is_internal(&topic.name), &topic.name)
    });
    Table::new("topics", "Topics", topics)
        .search("Find a topic or state", |it, sought| {
            has(&it.topic.name, sought) || condition_name(it.worst) == sought
        })
        .text("Topic", |it| link("topic", &it.topic.name))
        .text("State", |it| condition(it.worst))
        .text("Leaders", Summary::leaders)
        .text("Replicas in sync", |it| html! { (it.in_sync()) })
        .count("Partitions", |it| it.topic.partitions.len() as u64)
        .count("Follower lag", |it| it.lag)
}

pub fn one(cx: &Context, sought: &str, traffic: &Traffic, answer: Option<&Answer>) -> Content {
    let Some(topic) = cx.image.topic_named(sought) else {
        let words = html! {
            "No topic is named " b { (name(sought)) } ". " a href="topics" { "See all topics" } "."
        };
        return Content::notice(StatusCode::NOT_FOUND, "Unknown topic", words);
    };
    let summary = Summary::of(cx, topic);
    let facts = [("Replicas in sync", summary.in_sync())];
    let body = html! {
        h2 #subject { span.note { "Topic " } (topic.name) " " (condition(summary.worst)) }
        (traffic::totals(traffic, Some(&topic.name), &facts))
        (records::render(cx, topic, answer))
        (groups::table(cx, Some(&topic.name)).brief().render(&cx.query))
        (partitions(cx, topic))
    };
    let refusal = answer.and_then(|(_, outcome)| outcome.as_ref().err());
    let status = refusal.map_or(StatusCode::OK, |refusal| refusal.status);
    Content {
        status,
        title: topic.name.to_string(),
        has_form: true,
        ..Content::new("Topics", body)
    }
}

struct Row<'a> {
    index: i32,
    partition: &'a Partition,
    trouble: Option<Kind>,
    lag: u64,
}

fn partitions(cx: &Context, topic: &Topic) -> Markup {
    let rows = topic.partitions_by_id().map(|(id, partition)| Row {
        index: id.index,
        partition,
        trouble: cx.health.verdict.troubles.get(&(topic.name.to_string(), id.index)).copied(),
        lag: cx.findings.follower_lags.get(&id).copied().unwrap_or(0),
    });
    let mut rows: Vec<_> = rows.collect();
    // Not by lag, or under load the rows would change pages at every refresh.
    rows.sort_by_key(|row| rank(row.trouble));
    Table::new("partitions", "Partitions", rows)
        .search("Find a number or state", |row, sought| {
            sought.parse() == Ok(row.index) || condition_name(row.trouble).contains(sought)
        })
        .text("Partition", |row| html! { (row.index) })
        .text("State", |row| condition(row.trouble))
        .text("Leader", |row| html! { (nodes(row.partition.leader.as_slice())) })
        .text("Replicas", |row| html! { (nodes(&row.partition.replicas)) })
        .text("ISR", |row| html! { (nodes(&row.partition.isr)) })
        .count("Follower lag", |row| row.lag)
        .render(&cx.query)
}
