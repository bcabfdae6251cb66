//! Checks that every acknowledged batch is read once, in order and at its acknowledged offset.
//!
//! It keeps no list of batches. Each producer's sequence numbers must arrive without a gap, and a
//! sum of hashes over (offset, stamp) must come out the same for acknowledgements and for reads,
//! which may happen in either order. Of batches without a stamp, only the offsets are compared.

use anyhow::{Context, Result, ensure};

use super::payload::Stamp;

#[derive(Clone, Copy, Default)]
struct Sequences {
    sent: u32,
    acknowledged: u32,
    read: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct BatchDigest {
    batches: u64,
    digest: u64,
}

impl BatchDigest {
    fn add(&mut self, offset: i64, stamp: Option<Stamp>) {
        let mix = |value: u64| {
            let wide = u128::from(value ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
            (wide >> 64) as u64 ^ wide as u64
        };
        let bits = stamp.map_or(0, Stamp::pack);
        let hash = mix(mix(mix(offset as u64) ^ bits as u64) ^ (bits >> 64) as u64);
        self.digest = self.digest.wrapping_add(hash);
        self.batches += 1;
    }
}

#[derive(Default)]
struct PartitionState {
    producers: Vec<Sequences>,
    acknowledged: BatchDigest,
    read: BatchDigest,
    next_offset: i64,
    high_watermark: i64,
}

pub struct Verifier {
    partitions: Vec<PartitionState>,
    records_per_batch: i64,
    has_stamps: bool,
    /// Batches acknowledged less batches read. The reader may be ahead.
    unread: i64,
}

impl Verifier {
    pub fn new(
        start_offsets: &[i64],
        producers: u32,
        records_per_batch: u32,
        has_stamps: bool,
    ) -> Self {
        let state = |&next_offset| PartitionState {
            producers: vec![Sequences::default(); producers as usize],
            next_offset,
            ..PartitionState::default()
        };
        let partitions = start_offsets.iter().map(state).collect();
        Self { partitions, records_per_batch: records_per_batch.into(), has_stamps, unread: 0 }
    }

    pub fn stamp(&mut self, partition: i32, producer: u32, sent_ns: u64) -> Stamp {
        let sent = &mut self.partitions[partition as usize].producers[producer as usize].sent;
        *sent += 1;
        Stamp { producer, sequence: *sent - 1, sent_ns }
    }

    pub fn acknowledge(
        &mut self,
        partition: i32,
        producer: u32,
        sent_ns: u64,
        offset: i64,
    ) -> Result<()> {
        let has_stamps = self.has_stamps;
        let state = self.state(partition)?;
        let sequence = &mut state.producers[producer as usize].acknowledged;
        let stamp = Stamp { producer, sequence: *sequence, sent_ns };
        state.acknowledged.add(offset, has_stamps.then_some(stamp));
        *sequence += 1;
        self.unread += 1;
        Ok(())
    }

    pub fn read(&mut self, partition: i32, offset: i64, stamp: Option<Stamp>) -> Result<()> {
        let records = self.records_per_batch;
        let state = self.state(partition)?;
        let expected = state.next_offset;
        ensure!(offset == expected, "partition {partition} served offset {offset} for {expected}");
        if let Some(stamp) = stamp {
            let sequences = state.producers.get_mut(stamp.producer as usize);
            let sequences =
            sequences.filter(|known| known.read == stamp.sequence).with_context(|| {
                format!(
                    "partition {partition} lost, repeated or reordered a batch at offset {offset}"
                )
            })?;
            sequences.read += 1;
        }
        state.read.add(offset, stamp);
        state.next_offset += records;
        self.unread -= 1;
        Ok(())
    }

    pub fn saw_high_watermark(&mut self, partition: i32, offset: i64) -> Result<()> {
        self.state(partition).map(|state| state.high_watermark = offset)
    }

    pub fn next_offset(&self, partition: i32) -> i64 {
        self.partitions[partition as usize].next_offset
    }

    pub fn unread_batches(&self) -> u64 {
        self.unread.max(0) as u64
    }

    /// Compares reads with acknowledgements, once both are complete. Returns the number of records
    /// checked.
    pub fn finish(&self) -> Result<u64> {
        for (partition, state) in self.partitions.iter().enumerate() {
            ensure!(
                state.read == state.acknowledged,
                "partition {partition} does not hold what it acknowledged, at the offsets it gave"
            );
            ensure!(
                state.high_watermark <= state.next_offset,
                "partition {partition} holds more records than were sent"
            );
        }
        let batches: u64 = self.partitions.iter().map(|state| state.read.batches).sum();
        Ok(batches * self.records_per_batch as u64)
    }

    fn state(&mut self, partition: i32) -> Result<&mut PartitionState> {
        let state = self.partitions.get_mut(partition as usize);
        state.with_context(|| format!("a broker answered for unknown partition {partition}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Producer 0 writes twice and producer 1 once; then those batches are read in `order`.
    fn read_back(order: &[usize]) -> Result<u64> {
        let mut verifier = Verifier::new(&[100], 2, 10, true);
        let stamps = [0, 0, 1].map(|producer| verifier.stamp(0, producer, 7));
        for (stamp, offset) in stamps.iter().zip([100, 110, 120]) {
            verifier.acknowledge(0, stamp.producer, stamp.sent_ns, offset)?;
        }
        for &which in order {
            verifier.read(0, verifier.next_offset(0), Some(stamps[which]))?;
        }
        verifier.finish()
    }

    #[test]
    fn only_the_acknowledged_order_balances() {
        assert_eq!(read_back(&[0, 1, 2]).unwrap(), 30);
        for wrong in [&[0, 1][..], &[0, 2], &[1, 0, 2], &[0, 2, 1], &[0, 1, 2, 2], &[0, 0, 1]] {
            assert!(read_back(wrong).is_err(), "{wrong:?}");
        }
    }
}
