//! Consumers that each read a whole topic from its start, on one thread.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use mio::{Events, Poll, Token};

use super::clock::Clock;
use super::generator::await_events;
use super::reader::{Fetched, PARTITION_BYTES_DEFAULT, Reader};
use crate::client::{Client, Topic};
use crate::wire::batch;

/// What all the consumers together have read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub fetches: u64,
    pub records: u64,
    /// Of whole batches, as they are stored.
    pub bytes: u64,
}

pub struct Replay<'a> {
    poll: Poll,
    /// Each with the offsets that it has yet to read in every partition.
    readers: Vec<(Reader<'a>, Vec<Range<i64>>)>,
}

impl<'a> Replay<'a> {
    pub fn connect(
        client: &Client,
        topic: &'a Topic,
        offsets: &[Range<i64>],
        consumers: u32,
    ) -> Result<Self> {
        let (poll, mut readers) = (Poll::new()?, Vec::new());
        for _ in 0..consumers {
            for (leader, led) in topic.by_leader() {
                if led.iter().all(|&partition| offsets[partition as usize].is_empty()) {
                    continue;
                }
                let connection = client.open(leader)?;
                let mut reader = Reader::new(connection, topic, led, PARTITION_BYTES_DEFAULT)?;
                reader.connection.register(poll.registry(), Token(readers.len()))?;
                readers.push((reader, offsets.to_vec()));
            }
        }
        Ok(Self { poll, readers })
    }

    /// Reads only the batches' headers, unless it is to verify their checksums.
    pub fn run(mut self, verifies: bool) -> Result<Totals> {
        for (reader, unread) in &mut self.readers {
            reader.send_fetch(|partition| unread[partition as usize].start)?;
        }
        let (mut totals, mut events) = (Totals::default(), Events::with_capacity(1024));
        let (mut reading, clock, mut progress_ns) = (self.readers.len(), Clock::start(), 0);
        while reading > 0 {
            await_events(&mut self.poll, &mut events, clock.now_ns() - progress_ns)?;
            let bytes_before = totals.bytes;
            for event in &events {
                let (reader, unread) = &mut self.readers[event.token().0];
                reader.connection.flush()?;
                if event.is_readable()
                    && reader.receive(|fetched| walk(&fetched, unread, verifies, &mut totals))?
                {
                    totals.fetches += 1;
                    if reader.partitions.iter().all(|&it| unread[it as usize].is_empty()) {
                        reading -= 1;
                    } else {
                        reader.send_fetch(|partition| unread[partition as usize].start)?;
                    }
                }
                ensure!(!event.is_read_closed(), "a broker closed its connection");
            }
            if totals.bytes > bytes_before {
                progress_ns = clock.now_ns();
            }
        }
        Ok(totals)
    }
}

/// Counts a partition's batches, up to where its log ended when the replay began.
fn walk(
    &Fetched { partition, records, .. }: &Fetched<'_>,
    unread: &mut [Range<i64>],
    verifies: bool,
    totals: &mut Totals,
) -> Result<()> {
    let unread = (unread.get_mut(partition as usize))
        .with_context(|| format!("a broker answered for unknown partition {partition}"))?;
    for (header, bytes) in batch::batches(records) {
        if unread.is_empty() {
            break;
        }
        let (offset, expected) = (header.base_offset(), unread.start);
        // Compaction leaves gaps, so a batch may start later than expected.
        ensure!(
            header.next_offset() > expected,
            "partition {partition} served offset {offset} for {expected}"
        );
        ensure!(
            !verifies || batch::checksum_holds(bytes),
            "the batch at offset {offset} of partition {partition} fails its checksum"
        );
        unread.start = header.next_offset();
        totals.records += header.record_count().max(0) as u64;
        totals.bytes += bytes.len() as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::records::{BatchBuilder, Codec};

    /// Walks one-record batches at these offsets, of a partition that ended at offset 3.
    fn records_counted(offsets: &[i64], damage: u8) -> Result<u64> {
        let batch = |&offset: &i64| {
            let mut builder = BatchBuilder::new(Codec::None);
            let mut bytes = builder.push(0, None, Some(b"value"), &[]).finish().to_vec();
            batch::stamp(&mut bytes, offset, Default::default());
            *bytes.last_mut().unwrap() ^= damage;
            bytes
        };
        let records: Vec<_> = offsets.iter().flat_map(batch).collect();
        let fetched = Fetched { partition: 1, high_watermark: 9, records: &records };
        let mut totals = Totals::default();
        walk(&fetched, &mut [0..0, 0..3], true, &mut totals).map(|()| totals.records)
    }

    #[test]
    fn later_records_do_not_count_and_repeats_and_damage_are_faults() {
        assert_eq!(records_counted(&[0, 2, 3, 4], 0).unwrap(), 2);
        assert!(records_counted(&[0, 1, 1], 0).unwrap_err().to_string().contains("offset 1 for 2"));
        assert!(records_counted(&[0], 1).unwrap_err().to_string().contains("checksum"));
    }
}
