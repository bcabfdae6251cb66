//! The metrics by topic, by user and by error.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use tokio::sync::Mutex;

use super::exposition::Exposition;
use super::node::LocalNode;
use super::series::Series;
use crate::shard::traffic_totals;
use crate::wire::error_name;
use crate::wire::traffic::{Counts, Table};

const TOPICS_MAX: usize = 1000;
const USERS_MAX: usize = 200;

/// Its name by topic and by user, its help, and its value.
type Counter = ([&'static str; 2], &'static str, fn(&Counts) -> u64);

#[rustfmt::skip]
const COUNTERS: [Counter; 6] = [
    (["corelane_topic_in_bytes_total", "corelane_user_in_bytes_total"], "Bytes from clients.", |it| it.bytes_in),
    (["corelane_topic_out_bytes_total", "corelane_user_out_bytes_total"], "Bytes to clients.", |it| it.bytes_out),
    (["corelane_topic_in_records_total", "corelane_user_in_records_total"], "Records appended.", |it| it.records_in),
    (["corelane_topic_out_records_total", "corelane_user_out_records_total"], "Records fetched.", |it| it.records_out),
    (["corelane_topic_requests_total", "corelane_user_requests_total"], "Requests.", |it| it.requests),
    (["corelane_topic_errors_total", "corelane_user_errors_total"], "Requests refused, wholly or in part.", |it| it.errors),
];
const THROTTLED: [&str; 2] =
    ["corelane_topic_throttled_seconds_total", "corelane_user_throttled_seconds_total"];

/// By topic and by user. A scrape holds the lock while it asks, so that answers apply in order.
pub(super) struct TrafficMetrics(Mutex<[Series; 2]>);

impl Default for TrafficMetrics {
    fn default() -> Self {
        Self(Mutex::new([TOPICS_MAX, USERS_MAX].map(Series::new)))
    }
}

impl TrafficMetrics {
    pub async fn render(&self, node: &LocalNode) -> Result<String> {
        let mut all = self.0.lock().await;
        let shards = node.ask_shards(traffic_totals).await?;
        if shards.is_empty() {
            return Ok(String::new());
        }
        // One series is always there, so that queries for a ratio have a result.
        let first = (ApiKey::Produce as i16, ResponseError::UnknownServerError.code());
        let (mut errors, mut tables) = (BTreeMap::from([(first, 0)]), [vec![], vec![]]);
        for shard in shards {
            shard.errors.into_iter().for_each(|(key, n)| *errors.entry(key).or_default() += n);
            tables[0].push(shard.topics);
            tables[1].push(shard.users);
        }
        let mut out = Exposition::new();
        for (at, (series, tables)) in all.iter_mut().zip(tables).enumerate() {
            series.update(Table::merge(tables));
            let label = |name: &str| vec![(["topic", "user"][at], name.to_owned())];
            let samples = || series.iter().map(|(name, counts)| (label(name), counts));
            for (names, help, value) in COUNTERS {
                out.add(names[at], help, samples().map(|(label, it)| (label, value(it) as f64)));
            }
            let times =
                samples().map(|(label, it)| (label, Duration::from_micros(it.throttled_us)));
            out.add_seconds(THROTTLED[at], "Time that quotas have paused connections.", times);
        }
        let errors = errors.into_iter().filter_map(|((key, code), count)| {
            let request = format!("{:?}", ApiKey::try_from(key).ok()?);
            let error = error_name(ResponseError::try_from_code(code)?);
            Some((vec![("request", request), ("error", error)], count as f64))
        });
        out.add("corelane_request_errors_total", "Replies that had this error.", errors);
        Ok(out.finish())
    }
}
