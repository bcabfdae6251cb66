//! Chooses a record's partition.

use super::Topic;

/// Keyed records go where the Java client sends them; the others go round robin.
pub struct Partitioner {
    turn: usize,
}

impl Default for Partitioner {
    /// Starts anywhere, or many short-lived producers would all fill partition 0.
    fn default() -> Self {
        Self { turn: fastrand::u32(..) as usize }
    }
}

impl Partitioner {
    pub fn choose(&mut self, key: Option<&[u8]>, topic: &Topic) -> i32 {
        let count = topic.partitions.len();
        if let Some(key) = key {
            return ((murmur2(key) & 0x7fff_ffff) as usize % count) as i32;
        }
        // Offline partitions lose their turn, unless all are offline.
        let has_leader = |turn: &usize| topic.partitions[turn % count].leader.is_some();
        let chosen = (self.turn..self.turn + count).find(has_leader).unwrap_or(self.turn);
        self.turn = chosen + 1;
        (chosen % count) as i32
    }
}

/// The 32-bit MurmurHash2, with Kafka's seed.
pub fn murmur2(data: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let (words, rest) = data.as_chunks::<4>();
    let mut hash = words.iter().fold(SEED ^ data.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MULTIPLIER);
        hash.wrapping_mul(MULTIPLIER) ^ (word ^ (word >> 24)).wrapping_mul(MULTIPLIER)
    });
    if !rest.is_empty() {
        let word = rest.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
        hash = (hash ^ word).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MULTIPLIER);
    hash ^ (hash >> 15)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::Partition;

    #[test]
    fn hashes_agree_with_the_java_client() {
        assert_eq!(murmur2(b"21") as i32, -973_932_308);
        assert_eq!(murmur2(b"abc") as i32, 479_470_107);
        assert_eq!(murmur2(b"foobar") as i32, -790_332_482);
        assert_eq!(murmur2(b"a-little-bit-long-string") as i32, -985_981_536);
    }

    #[test]
    fn keyless_records_take_turns_over_partitions_with_a_leader() {
        let partition =
            |(leader, index)| Partition { index, leader, replicas: vec![1], isr: vec![1] };
        let partitions = [Some(1), None, Some(1)].into_iter().zip(0..).map(partition).collect();
        let topic =
            Topic { name: "t".into(), id: Default::default(), is_internal: false, partitions };
        let mut partitioner = Partitioner { turn: 0 };
        assert_eq!([(); 4].map(|()| partitioner.choose(None, &topic)), [0, 2, 0, 2]);
    }
}
