//! Tells which batches of a `read_committed` fetch belong to aborted transactions.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use kafka_protocol::messages::fetch_response::AbortedTransaction;

use crate::wire::batch::BatchHeader;

pub struct Aborted {
    /// First offsets and producers of those not reached yet, the nearest last.
    ahead: Vec<(i64, i64)>,
    open: BTreeSet<i64>,
}

impl Aborted {
    pub fn new(listed: &[AbortedTransaction]) -> Self {
        let mut ahead: Vec<_> = listed.iter().map(|t| (t.first_offset, t.producer_id.0)).collect();
        ahead.sort_by_key(|&transaction| Reverse(transaction));
        Self { ahead, open: BTreeSet::new() }
    }

    /// Whether the batch is aborted. Call it for every batch of the partition's reply, in order.
    pub fn holds(&mut self, batch: &BatchHeader) -> bool {
        while let Some((_, producer)) = self.ahead.pop_if(|next| next.0 <= batch.last_offset()) {
            self.open.insert(producer);
        }
        if batch.is_control() {
            return self.open.remove(&batch.producer_id());
        }
        batch.is_transactional() && self.open.contains(&batch.producer_id())
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ProducerId;
    use zerocopy::FromBytes;

    use super::*;

    const ATTRIBUTES_END: usize = 22;
    const PRODUCER_ID_END: usize = 50;

    #[test]
    fn a_transaction_is_skipped_from_its_first_offset_to_its_marker() {
        let (plain, record, marker) = (0, 0x10, 0x30);
        let listed = [(7, 1), (7, 6)].map(|(producer, offset)| {
            let transaction = AbortedTransaction::default().with_first_offset(offset);
            transaction.with_producer_id(ProducerId(producer))
        });
        let mut aborted = Aborted::new(&listed);
        let log = [
            (7, plain, false),
            (7, record, true),
            (8, record, false),
            (7, marker, true),
            (7, record, false),
            (7, marker, false),
            (7, record, true),
        ];
        for (offset, (producer, attributes, is_skipped)) in (0i64..).zip(log) {
            let mut bytes = [0; size_of::<BatchHeader>()];
            bytes[..8].copy_from_slice(&offset.to_be_bytes());
            (bytes[ATTRIBUTES_END], bytes[PRODUCER_ID_END]) = (attributes, producer);
            let batch = BatchHeader::read_from_bytes(&bytes).unwrap();
            assert_eq!(aborted.holds(&batch), is_skipped, "at {offset}");
        }
    }
}
