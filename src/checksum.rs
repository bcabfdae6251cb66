//! CRC-32C, which covers Kafka's batches and Corelane's own files.
//!
//! A whole buffer goes to `crc-fast`, whose carry-less multiplication is several times as fast on
//! batches. The `crc32c` crate extends and joins checksums, for what is encoded in small steps.

pub use crc_fast::crc32_iscsi as crc32c;
pub use crc32c::{crc32c_append, crc32c_combine};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_crates_agree_at_any_length_and_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = vec![0; 70_000];
        random.fill(&mut bytes);
        for len in (0..1200).chain([4096, 16_445, 65_536]) {
            let whole = &bytes[random.usize(..64)..][..len];
            assert_eq!(crc32c(whole), crc32c_append(0, whole), "{len} bytes");
        }
    }
}
