//! Asks the coordinator before a transaction first writes to a partition (KIP-890). A late batch
//! could otherwise open a transaction that no marker would ever end.

use std::rc::Rc;

use futures_channel::oneshot;
use kafka_protocol::ResponseError::{
    self, InvalidProducerEpoch, InvalidProducerIdMapping, InvalidRequest, InvalidTxnState,
    NotEnoughReplicas, ProducerFenced, TransactionAbortable, UnknownServerError,
};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::transaction::Producer;
use crate::ids::PartitionId;
use crate::peer::transactions::Verification;
use crate::replication::Verified;
use crate::runtime::Runtime;
use crate::shard::{Shard, verify};
use crate::wire::validate::Rejection;

/// The transaction that a Produce or TxnOffsetCommit request writes in.
#[derive(Clone)]
pub struct Writer {
    pub transactional_id: StrBytes,
    /// The request adds its own partitions.
    pub adds: bool,
    /// Its version has the error TRANSACTION_ABORTABLE.
    pub knows_abortable: bool,
}

/// A batch that waits to hear which coordinator epoch has verified it.
pub struct Unverified {
    pub partition: PartitionId,
    pub producer: Producer,
    pub verdict: oneshot::Sender<Result<Verified, Rejection>>,
}

impl Writer {
    /// Returns the coordinator's epoch. The only retriable error is NOT_ENOUGH_REPLICAS, which every
    /// client retries.
    pub async fn verify<R: Runtime>(
        &self,
        shard: &Rc<Shard<R>>,
        producer: Producer,
        partitions: Vec<PartitionId>,
    ) -> Result<i32, Rejection> {
        let asked = Verification {
            transactional_id: self.transactional_id.clone(),
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            adds: self.adds,
            partitions,
        };
        verify(shard, asked).await.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: ResponseError) -> Rejection {
        let (error, message) = match error {
            TransactionAbortable if self.knows_abortable => (error, None),
            TransactionAbortable => {
                (InvalidTxnState, Some("the partition was not added to the transaction".into()))
            }
            ProducerFenced => (InvalidProducerEpoch, None),
            InvalidProducerIdMapping | InvalidRequest | UnknownServerError => (error, None),
            _ => {
                let why = format!(
                    "the transaction's coordinator cannot verify it yet ({error}); if that lasts, it \
                     lacks replicas or is at its limit of open transactions, as its log says"
                );
                (NotEnoughReplicas, Some(why))
            }
        };
        Rejection { message, ..error.into() }
    }

    /// Gives each of one request's batches its verdict, with one question to the coordinator.
    pub async fn settle<R: Runtime>(self, shard: Rc<Shard<R>>, batches: Vec<Unverified>) {
        let Some(producer) = batches.first().map(|batch| batch.producer) else { return };
        let (own, foreign): (Vec<_>, _) =
            batches.into_iter().partition(|it| it.producer == producer);
        for batch in foreign {
            let message = Some("the request has transactional batches of two producers".into());
            let _ =
                batch.verdict.send(Err(Rejection { message, ..InvalidProducerIdMapping.into() }));
        }
        let mut partitions: Vec<_> = own.iter().map(|batch| batch.partition).collect();
        partitions.sort();
        partitions.dedup();
        let verified =
            |coordinator_epoch| Verified { coordinator_epoch, starts_sequence: self.adds };
        let verdict = self.verify(&shard, producer, partitions).await.map(verified);
        own.into_iter().for_each(|batch| drop(batch.verdict.send(verdict.clone())));
    }
}
