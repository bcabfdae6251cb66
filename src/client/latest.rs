//! Reads the last committed records of a topic, within limits of time and memory.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;

use super::aborted::Aborted;
use super::admin::LogEnd;
use super::cluster::{LOOKUP_TIMEOUT, topic_name, unknown_topic};
use super::consumer::visit_batch;
use super::{Client, Error, Result, Topic};
use crate::wire::batch;
use crate::wire::records::Record;

pub const RECORDS_MAX: usize = 20;
const PARTITIONS_MAX: usize = 64;
const FETCH_WAIT_MS: i32 = 500;
const FETCH_BYTES: i32 = 256 << 10;
/// The search ends early at either limit, as it may have to cross a long aborted transaction.
const FETCHED_BYTES_MAX: usize = 128 << 20;
const TIME_MAX: Duration = Duration::from_secs(15);
const VALUE_BYTES_MAX: usize = 2048;
const KEY_BYTES_MAX: usize = 256;
const HEADERS_MAX: usize = 16;

/// The start of a key or a value.
pub struct Excerpt {
    pub bytes: Vec<u8>,
    pub full_length: usize,
}

impl Excerpt {
    fn of(bytes: &[u8], length_max: usize) -> Self {
        Self { bytes: bytes[..bytes.len().min(length_max)].to_vec(), full_length: bytes.len() }
    }
}

pub struct RecordExcerpt {
    pub partition: i32,
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Excerpt>,
    pub value: Option<Excerpt>,
    pub headers: Vec<(Excerpt, Option<Excerpt>)>,
    pub has_more_headers: bool,
}

impl RecordExcerpt {
    fn of(partition: i32, mut record: Record<'_>) -> Self {
        let short = |bytes| Excerpt::of(bytes, KEY_BYTES_MAX);
        let headers = record.headers.by_ref().take(HEADERS_MAX);
        Self {
            partition,
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.map(short),
            value: record.value.map(|bytes| Excerpt::of(bytes, VALUE_BYTES_MAX)),
            headers: headers.map(|header| (short(header.key), header.value.map(short))).collect(),
            has_more_headers: record.headers.next().is_some(),
        }
    }
}

#[derive(Default)]
pub struct Latest {
    /// The newest first: by offset within a partition, and by timestamp between partitions.
    pub records: Vec<RecordExcerpt>,
    /// Why newer records may be missing.
    pub gaps: Vec<String>,
}

/// Of one partition, or of all. It reads as a `read_committed` consumer without a group.
pub fn latest_records(mut client: Client, topic: &str, partition: Option<i32>) -> Result<Latest> {
    client.reads_committed = true;
    let topic = client.topic(topic)?;
    let leaders = match partition {
        Some(index) => BTreeMap::from([(topic.leader(index)?, vec![index])]),
        None => topic.by_leader(),
    };
    let mut reader = Reader { client, topic, started: Instant::now(), fetched_bytes: 0 };
    let (mut cursors, mut latest) = (Vec::new(), Latest::default());
    let offline = reader.topic.partitions.iter().filter(|it| it.leader.is_none()).count();
    if partition.is_none() && offline > 0 {
        latest.gaps.push(format!("{offline} partition(s) have no leader"));
    }
    for (leader, led) in leaders {
        match reader.cursors(leader, &led) {
            Ok(more) => cursors.extend(more),
            Err(error) => latest.gaps.push(error.to_string()),
        }
    }
    cursors.sort_by_key(|cursor| cursor.partition);
    if cursors.len() > PARTITIONS_MAX {
        latest.gaps.push(format!(
            "only the first {PARTITIONS_MAX} of the {} partitions with records were read; choose \
             a partition to see its own",
            cursors.len()
        ));
        cursors.truncate(PARTITIONS_MAX);
    }
    while latest.records.len() < RECORDS_MAX {
        cursors.retain_mut(|cursor| {
            reader.fill(cursor).map_err(|error| latest.gaps.push(error.to_string())).is_ok()
        });
        let newest = cursors.iter_mut().max_by_key(|it| it.found.back().map(|it| it.timestamp));
        let Some(record) = newest.and_then(|cursor| cursor.found.pop_back()) else { break };
        latest.records.push(record);
    }
    latest.gaps.dedup();
    Ok(latest)
}

/// Moves backwards through one partition.
struct Cursor {
    partition: i32,
    leader: i32,
    unread: Range<i64>,
    /// How many offsets to read next. It grows, because markers, aborted records and compaction
    /// can leave any number of them without a record to show.
    step: i64,
    /// The oldest first.
    found: VecDeque<RecordExcerpt>,
}

#[derive(Debug, thiserror::Error)]
enum Stop {
    #[error("the search met its limit of time or bytes; corelane consume has none")]
    Limit,
    #[error(transparent)]
    Failed(#[from] Error),
}

struct Reader {
    client: Client,
    topic: Topic,
    started: Instant,
    fetched_bytes: usize,
}

impl Reader {
    /// For those of the partitions that are not empty.
    fn cursors(&mut self, leader: i32, led: &[i32]) -> std::result::Result<Vec<Cursor>, Stop> {
        self.check_limits()?;
        let mut ask = |end| self.client.topic_admin().offsets(&self.topic, leader, led, end);
        let starts = BTreeMap::from_iter(ask(LogEnd::Earliest)?);
        let cursors = ask(LogEnd::Latest)?.into_iter().filter_map(|(partition, end)| {
            let unread = *starts.get(&partition)?..end;
            Some(Cursor { partition, leader, unread, step: 2, found: VecDeque::new() })
        });
        Ok(cursors.filter(|cursor| !cursor.unread.is_empty()).collect())
    }

    /// Reads until the cursor has a record, or has reached the start of the log.
    fn fill(&mut self, cursor: &mut Cursor) -> std::result::Result<(), Stop> {
        while cursor.found.is_empty() && !cursor.unread.is_empty() {
            let from = cursor.unread.end.saturating_sub(cursor.step).max(cursor.unread.start);
            self.read(cursor, from..cursor.unread.end)?;
            (cursor.unread.end, cursor.step) = (from, cursor.step.saturating_mul(4));
        }
        Ok(())
    }

    /// Keeps the last records of `offsets`, as many as can be wanted.
    fn read(&mut self, cursor: &mut Cursor, offsets: Range<i64>) -> std::result::Result<(), Stop> {
        let mut next = offsets.start;
        while next < offsets.end {
            self.check_limits()?;
            // A quota or a lack of memory can leave it empty, and then it is repeated.
            let data = self.fetch(cursor, next)?;
            let mut aborted =
                Aborted::new(data.aborted_transactions.as_deref().unwrap_or_default());
            let bytes = data.records.as_deref().unwrap_or_default();
            for batch @ (header, _) in batch::batches(bytes) {
                if header.base_offset() >= offsets.end {
                    return Ok(());
                }
                self.check_limits()?;
                let place = (&self.topic, cursor.partition);
                let _ =
                    visit_batch(cursor.leader, place, batch, aborted.holds(header), |consumed| {
                        if (next..offsets.end).contains(&consumed.record.offset) {
                            if cursor.found.len() == RECORDS_MAX {
                                cursor.found.pop_front();
                            }
                            cursor.found.push_back(RecordExcerpt::of(place.1, consumed.record));
                        }
                        ControlFlow::Continue(())
                    })?;
                next = next.max(header.next_offset());
            }
        }
        Ok(())
    }

    fn fetch(&mut self, cursor: &Cursor, offset: i64) -> Result<PartitionData> {
        let partition = FetchPartition::default()
            .with_partition(cursor.partition)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(FETCH_BYTES);
        let topic = FetchTopic::default()
            .with_topic(topic_name(&self.topic.name))
            .with_partitions(vec![partition]);
        let request = FetchRequest::default()
            .with_max_wait_ms(FETCH_WAIT_MS)
            .with_min_bytes(1)
            .with_max_bytes(FETCH_BYTES)
            .with_isolation_level(self.client.reads_committed.into())
            .with_topics(vec![topic]);
        let reply =
            self.client.with_broker(cursor.leader, |it| it.call(&request, LOOKUP_TIMEOUT))?;
        let subject = || self.topic.subject(cursor.partition);
        Error::check(reply.error_code, None, subject)?;
        let data = reply.responses.into_iter().flat_map(|topic| topic.partitions).next();
        let data = data.ok_or_else(|| unknown_topic(&self.topic.name))?;
        Error::check(data.error_code, None, subject)?;
        self.fetched_bytes += data.records.as_ref().map_or(0, |bytes| bytes.len());
        Ok(data)
    }

    fn check_limits(&self) -> std::result::Result<(), Stop> {
        let is_over = self.fetched_bytes > FETCHED_BYTES_MAX || self.started.elapsed() > TIME_MAX;
        if is_over { Err(Stop::Limit) } else { Ok(()) }
    }
}
