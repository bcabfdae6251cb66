//! Who loads a broker: its busiest clients, users, topics and connections, and its slowest requests.
//! This is an addition to Kafka's protocol. A DescribeCluster request with a [`Query`] in the
//! tagged field [`TAG`] gets a [`Report`] back there, or `null` if its caller may not describe the
//! cluster. Both are JSON.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

pub const TAG: i32 = 110;
/// Bounds each list of a broker's reply, whatever the query asks for.
pub const ROWS_MAX: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    /// The most rows in each list.
    pub limit: usize,
    pub order: Measure,
    /// Only the rows in which some name or address contains this text.
    pub matching: String,
}

impl Default for Query {
    fn default() -> Self {
        Self { limit: 100, order: Measure::Bytes, matching: String::new() }
    }
}

impl Query {
    fn matches<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> bool {
        names.into_iter().any(|name| name.contains(&self.matching))
    }
}

/// What it means to be busy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Measure {
    Bytes,
    Requests,
    Errors,
    Throttled,
}

impl Measure {
    pub const ALL: [Self; 4] = [Self::Bytes, Self::Requests, Self::Errors, Self::Throttled];

    pub fn of(self, counts: &Counts) -> u64 {
        match self {
            Self::Bytes => counts.bytes_in.saturating_add(counts.bytes_out),
            Self::Requests => counts.requests,
            Self::Errors => counts.errors,
            Self::Throttled => counts.throttled_us,
        }
    }
}

/// A topic's bytes are those of record batches. A client's are those of whole requests and replies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts<T = u64> {
    pub bytes_in: T,
    pub bytes_out: T,
    pub records_in: T,
    /// Counted by offsets, so with transaction markers and the gaps that compaction leaves.
    pub records_out: T,
    pub requests: T,
    /// Requests that were refused, wholly or in part.
    pub errors: T,
    pub throttled_us: T,
}

impl<T: Copy> Counts<T> {
    pub fn combine<U>(&self, other: &Self, each: impl Fn(T, T) -> U) -> Counts<U> {
        Counts {
            bytes_in: each(self.bytes_in, other.bytes_in),
            bytes_out: each(self.bytes_out, other.bytes_out),
            records_in: each(self.records_in, other.records_in),
            records_out: each(self.records_out, other.records_out),
            requests: each(self.requests, other.requests),
            errors: each(self.errors, other.errors),
            throttled_us: each(self.throttled_us, other.throttled_us),
        }
    }
}

impl Counts {
    /// What was counted after the copy `earlier` was taken.
    pub fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        *self = self.combine(&more, u64::saturating_add);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// Over the last few seconds.
    pub per_second: Counts<f64>,
    /// Since its broker started, or since the broker last made room for the name.
    pub total: Counts,
}

impl Usage {
    /// Greater for the busier. Among those that are idle now, the totals decide.
    fn rank(&self, order: Measure) -> [u64; 4] {
        let rate = &self.per_second;
        let recent = rate.combine(rate, |rate, _| (rate * 1000.0) as u64);
        let (bytes, total) = (Measure::Bytes, &self.total);
        [order.of(&recent), order.of(total), bytes.of(&recent), bytes.of(total)]
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.per_second = self.per_second.combine(&more.per_second, |a, b| a + b);
        self.total += more.total;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    /// A client id, a principal such as `User:alice`, or a topic's name.
    pub name: String,
    /// A client's principal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Table {
    /// The busiest first.
    pub rows: Vec<Row>,
    /// The sum of all that has no row.
    pub others: Usage,
}

impl Table {
    pub fn sum(&self) -> Usage {
        let mut sum = self.others;
        self.rows.iter().for_each(|row| sum += row.usage);
        sum
    }

    /// Adds up the rows that have the same names.
    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Self {
        let (mut by_name, mut others) = (BTreeMap::<_, Usage>::new(), Usage::default());
        for part in parts {
            others += part.others;
            for Row { name, user, usage } in part.rows {
                *by_name.entry((name, user)).or_default() += usage;
            }
        }
        let rows = by_name.into_iter().map(|((name, user), usage)| Row { name, user, usage });
        Self { rows: rows.collect(), others }
    }

    fn select(&mut self, query: &Query) {
        self.rows.sort_by_cached_key(|row| std::cmp::Reverse(row.usage.rank(query.order)));
        let mut kept = 0;
        self.rows.retain(|row| {
            let names = [&*row.name].into_iter().chain(row.user.as_deref());
            let is_kept = kept < query.limit && query.matches(names);
            match is_kept {
                true => kept += 1,
                false => self.others += row.usage,
            }
            is_kept
        });
    }
}

/// Who is on a connection. The client chooses its id and software, so they may hold any text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub broker: i32,
    /// The client's host and port.
    pub address: String,
    pub client_id: String,
    pub user: String,
    /// Such as `librdkafka 2.12.1`. Empty if the client has not said.
    pub software: String,
}

impl Origin {
    fn names(&self) -> [&str; 4] {
        [&self.address, &self.client_id, &self.user, &self.software]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OpenConnection {
    #[serde(flatten)]
    pub origin: Origin,
    pub listener: String,
    pub age_ms: u64,
    #[serde(flatten)]
    pub usage: Usage,
}

/// Its four parts add up to `total_us`, which leaves out any wait that the client asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlowRequest {
    #[serde(flatten)]
    pub origin: Origin,
    /// Such as `Produce`.
    pub request: String,
    /// Of a write, the partition that took longest. Of a read, the one that returned most.
    pub topic: Option<String>,
    pub partition: Option<i32>,
    /// How long ago it was answered.
    pub age_ms: u64,
    pub total_us: u64,
    /// Waiting for a core, for memory, or behind the connection's earlier requests.
    pub queue_us: u64,
    pub disk_us: u64,
    /// After the leader had stored it, waiting for `follower`.
    pub replication_us: u64,
    pub follower: Option<i32>,
    /// The rest of the handling of a request that is neither Produce nor Fetch.
    pub other_us: u64,
}

/// Of one shard, one broker or the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub clients: Table,
    pub users: Table,
    pub topics: Table,
    /// The busiest first.
    pub connections: Vec<OpenConnection>,
    /// With those that are not listed.
    pub connection_count: usize,
    /// The slowest first.
    pub slow_requests: Vec<SlowRequest>,
}

impl Report {
    /// The sum of `parts`, sorted and cut as `query` asks.
    pub fn merge(mut parts: Vec<Self>, query: &Query) -> Self {
        let mut merge = |table: fn(&mut Self) -> &mut Table| {
            let mut sum = Table::merge(parts.iter_mut().map(|part| std::mem::take(table(part))));
            sum.select(query);
            sum
        };
        let (clients, users) = (merge(|it| &mut it.clients), merge(|it| &mut it.users));
        let mut sum =
            Self { clients, users, topics: merge(|it| &mut it.topics), ..Self::default() };
        for part in parts {
            sum.connection_count += part.connection_count;
            sum.connections.extend(part.connections);
            sum.slow_requests.extend(part.slow_requests);
        }
        sum.connections.retain(|it| query.matches(it.origin.names()));
        sum.connections.sort_by_cached_key(|it| std::cmp::Reverse(it.usage.rank(query.order)));
        sum.connections.truncate(query.limit);
        sum.slow_requests
            .retain(|it| query.matches(it.origin.names().into_iter().chain(it.topic.as_deref())));
        sum.slow_requests.sort_by_key(|it| std::cmp::Reverse(it.total_us));
        sum.slow_requests.truncate(query.limit);
        sum
    }

    /// The bytes and records of all topics, with the requests, errors and throttling of all clients.
    pub fn totals(&self) -> Usage {
        fn pick<T>(topics: Counts<T>, clients: Counts<T>) -> Counts<T> {
            let Counts { requests, errors, throttled_us, .. } = clients;
            Counts { requests, errors, throttled_us, ..topics }
        }
        let (topics, clients) = (self.topics.sum(), self.clients.sum());
        Usage {
            per_second: pick(topics.per_second, clients.per_second),
            total: pick(topics.total, clients.total),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is a name, its bytes a second, and its errors in all.
    fn report(rows: &[(&str, f64, u64)]) -> Report {
        let row = |&(name, bytes_in, errors): &(&str, f64, u64)| {
            let per_second = Counts { bytes_in, ..Counts::default() };
            let usage = Usage { per_second, total: Counts { errors, ..Counts::default() } };
            Row { name: name.into(), user: None, usage }
        };
        let topics = Table { rows: rows.iter().map(row).collect(), others: Usage::default() };
        Report { topics, ..Report::default() }
    }

    #[test]
    fn rows_are_summed_before_they_are_ranked_and_nothing_that_is_cut_is_lost() {
        let select = |order, matching: &str| {
            let parts =
                [report(&[("a", 5.0, 0), ("b", 4.0, 0)]), report(&[("b", 4.0, 0), ("c", 1.0, 3)])];
            let query = Query { limit: 2, order, matching: matching.into() };
            let topics = Report::merge(parts.into(), &query).topics;
            assert_eq!((topics.sum().per_second.bytes_in, topics.sum().total.errors), (14.0, 3));
            topics.rows.iter().map(|row| &*row.name).collect::<String>()
        };
        assert_eq!(select(Measure::Bytes, ""), "ba");
        assert_eq!(select(Measure::Errors, ""), "cb");
        assert_eq!(select(Measure::Bytes, "c"), "c");
    }
}
