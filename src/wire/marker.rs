//! The control batch that ends a producer's transaction in one partition.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::batch::{BatchHeader, Codec};
use super::records::{BatchBuilder, for_each_record};

/// A control record's key is a version and one of these types.
const ABORT: u8 = 0;
const COMMIT: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub coordinator_epoch: i32,
    pub commits: bool,
}

impl Marker {
    /// `None` for any other batch.
    pub fn of(batch: &[u8]) -> Option<Self> {
        let (header, mut marker) = (BatchHeader::peek(batch).filter(|it| it.is_control())?, None);
        let read = for_each_record(batch, |record| {
            if let Some(&[_, _, 0, kind @ (ABORT | COMMIT), ..]) = record.key
                && let Some(&[_, _, a, b, c, d, ..]) = record.value
            {
                marker = Some(Self {
                    producer_id: header.producer_id(),
                    producer_epoch: header.producer_epoch(),
                    coordinator_epoch: i32::from_be_bytes([a, b, c, d]),
                    commits: kind == COMMIT,
                });
            }
            ControlFlow::Break(())
        });
        read.ok().and(marker)
    }

    pub fn to_batch(self, timestamp: i64) -> Bytes {
        let key = [0, 0, 0, if self.commits { COMMIT } else { ABORT }];
        let [a, b, c, d] = self.coordinator_epoch.to_be_bytes();
        let mut batch = BatchBuilder::new(Codec::None);
        batch.producer(self.producer_id, self.producer_epoch, -1).transactional().control();
        batch.push(timestamp, Some(&key), Some(&[0, 0, a, b, c, d]), &[]).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::batch::{HEADER_BYTES, checksum_holds};
    use crate::wire::rewrite;

    const MARKER: Marker =
        Marker { producer_id: 7, producer_epoch: 2, coordinator_epoch: 258, commits: true };

    #[test]
    fn a_marker_has_kafkas_bytes_and_reads_back() {
        let batch = MARKER.to_batch(5);
        assert!(checksum_holds(&batch));
        assert_eq!(batch[HEADER_BYTES..], [32, 0, 0, 0, 8, 0, 0, 0, 1, 12, 0, 0, 0, 0, 1, 2, 0]);
        let abort = Marker { commits: false, ..MARKER };
        assert_eq!([Marker::of(&batch), Marker::of(&abort.to_batch(5))], [MARKER, abort].map(Some));
    }

    #[test]
    fn an_emptied_marker_is_no_control_batch() {
        let emptied = rewrite::emptied(BatchHeader::peek(&MARKER.to_batch(5)).unwrap());
        let header = BatchHeader::peek(&emptied).unwrap();
        assert!(!header.is_control() && !header.is_transactional() && header.producer_id() < 0);
    }
}
