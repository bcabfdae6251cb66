//! CRC-32C, which covers Kafka's batches and Corelane's own files.

use crc_fast::CrcAlgorithm::Crc32Iscsi;
pub use crc_fast::crc32_iscsi as crc32c;
use crc_fast::{Digest, checksum_combine};

/// The checksum of the bytes that `checksum` covers, followed by `more`.
pub fn crc32c_append(checksum: u32, more: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(Crc32Iscsi, u64::from(!checksum));
    digest.update(more);
    digest.finalize() as u32
}

/// The checksum of two parts end to end, from their own.
pub fn crc32c_combine(first: u32, second: u32, second_len: usize) -> u32 {
    checksum_combine(Crc32Iscsi, first.into(), second.into(), second_len as u64) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_three_agree_with_another_implementation_at_any_length_and_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = vec![0; 70_000];
        random.fill(&mut bytes);
        for len in (0..1200).chain([4096, 16_445, 65_536]) {
            let whole = &bytes[random.usize(..64)..][..len];
            let (first, second) = whole.split_at(random.usize(..=len));
            let found = [
                crc32c(whole),
                crc32c_append(crc32c(first), second),
                crc32c_combine(crc32c(first), crc32c(second), second.len()),
            ];
            assert_eq!(found, [::crc32c::crc32c(whole); 3], "{len} bytes");
        }
    }
}
