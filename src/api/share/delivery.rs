//! Reads the records that partitions have offered, and acquires them.

use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::member::Member;
use super::owner::{self, Read};
use crate::api::records::fetch::read_now;
use crate::coordinator::share::{Batch, Plan};
use crate::ids::PartitionId;
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};
use crate::wire::TopicKey;
use crate::wire::batch::batches;
use crate::wire::fetch::{self, PartitionRequest};
use crate::wire::share_fetch::{Acquired, PartitionResponse};

/// The limits of one fetch.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub max_bytes: usize,
    pub is_strict: bool,
}

/// One result for each plan.
pub(super) async fn deliver<R: Runtime>(
    (shard, connection): (&Rc<Shard<R>>, &Rc<Connection>),
    member: &Member,
    plans: &[(PartitionId, Plan)],
    Limits { max_bytes, is_strict }: Limits,
) -> Vec<PartitionResponse> {
    // Those that get no records come last, and only have their reservations to give up.
    let wanted = plans.iter().take_while(|(_, plan)| plan.records > 0).map(|(id, plan)| {
        let request = PartitionRequest {
            index: id.index,
            current_leader_epoch: Some(plan.leader_epoch),
            fetch_offset: plan.from,
            last_fetched_epoch: None,
            log_start_offset: -1,
            max_bytes: plan.read_bytes().try_into().unwrap_or(i32::MAX),
        };
        (TopicKey::Id(id.topic), request)
    });
    let wanted: Vec<_> = wanted.collect();
    let mut read =
        read_now((shard, connection), &wanted, max_bytes, member.rules.read_committed).await;
    read.resize(plans.len(), fetch::PartitionResponse::served(-1, -1, -1, Vec::new()));
    let reads = plans.iter().zip(&mut read).map(|(&(id, plan), read)| {
        let bytes = read.records.iter().map(Bytes::len).sum();
        (id, Read { plan, batches: classify(read), bytes, is_strict })
    });
    let acquired = member.on_owners((shard, None), reads.collect::<Vec<_>>(), owner::acquire).await;
    let each = read.into_iter().zip(acquired).map(|(read, acquired)| {
        // The log's start has moved, which the next offer allows for.
        let error = read.error.filter(|&error| error != ResponseError::OffsetOutOfRange);
        let (error, acquired) =
            (error.or(acquired.as_ref().err().copied()), acquired.unwrap_or_default());
        let records = holding(&read.records, &acquired);
        PartitionResponse { error, records, acquired, ..PartitionResponse::default() }
    });
    each.collect()
}

/// A producer's batches are aborted from a listed offset to its next marker.
fn classify(read: &mut fetch::PartitionResponse) -> Vec<Batch> {
    read.aborted.sort_unstable_by_key(|it| it.first_offset);
    let (mut listed, mut aborting) = (read.aborted.iter().peekable(), BTreeSet::new());
    let each = read.records.iter().flat_map(|part| batches(part)).map(|(header, _)| {
        while let Some(begun) = listed.next_if(|it| it.first_offset <= header.last_offset()) {
            aborting.insert(begun.producer_id);
        }
        if header.is_control() {
            aborting.remove(&header.producer_id());
        }
        let is_aborted = header.is_transactional() && aborting.contains(&header.producer_id());
        let is_deliverable = !is_aborted && !header.is_control() && header.record_count() > 0;
        Batch { offsets: header.base_offset()..header.next_offset(), is_deliverable }
    });
    each.collect()
}

/// The batches in `parts` that have an acquired record, by reference and in as few slices as possible.
fn holding(parts: &[Bytes], acquired: &[Acquired]) -> Vec<Bytes> {
    let (mut kept, mut acquired) = (Vec::new(), acquired.iter().peekable());
    for part in parts {
        let mut run = 0..0;
        for (header, batch) in batches(part) {
            while acquired.next_if(|it| it.offsets.end <= header.base_offset()).is_some() {}
            let end = run.end + batch.len();
            if acquired.peek().is_some_and(|it| it.offsets.start < header.next_offset()) {
                run.end = end;
            } else {
                let run = std::mem::replace(&mut run, end..end);
                kept.extend((!run.is_empty()).then(|| part.slice(run)));
            }
        }
        kept.extend((!run.is_empty()).then(|| part.slice(run)));
    }
    kept
}
