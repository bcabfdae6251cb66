//! The acknowledgements of a ShareFetch or a ShareAcknowledge, from their checks to their storage.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use kafka_protocol::ResponseError::{InvalidRecordState, InvalidRequest};

use super::member::{Member, routed};
use super::{explained, owner};
use crate::api::context::{Context, refusal};
use crate::coordinator::share::{Acknowledgement, UNFINISHED_MAX, Verdict};
use crate::ids::{Offset, PartitionId};
use crate::metadata::Refusal;
use crate::runtime::Runtime;
use crate::shard::Shard;

/// A first offset, a last offset, and one type for all or one for each.
pub(super) type Asked = (Offset, Offset, Vec<i8>);

/// Each partition of either request with its acknowledgements. A macro, since the two have the same
/// fields in types that share no trait.
macro_rules! partitions_of {
    ($topics:expr) => {
        $topics.into_iter().flat_map(|topic| {
            topic.partitions.into_iter().map(move |partition| {
                let batches = partition.acknowledgement_batches.into_iter();
                let asked =
                    batches.map(|it| (it.first_offset, it.last_offset, it.acknowledge_types));
                let (topic, index) =
                    (crate::ids::TopicId(topic.topic_id), partition.partition_index);
                (crate::ids::PartitionId { topic, index }, asked.collect::<Vec<_>>())
            })
        })
    };
}
pub(super) use partitions_of;

fn checked(
    asked: Vec<Asked>,
    member: &Member,
    renews: bool,
) -> Result<Vec<Acknowledgement>, Refusal> {
    let (invalid, mut next) = (|why: &str| refusal(InvalidRequest, why), 0);
    if asked.iter().map(|(.., types)| types.len()).sum::<usize>() > UNFINISHED_MAX as usize {
        return Err(invalid("It acknowledges more records than a member can hold in a partition."));
    }
    let check = |(first, last, types): Asked| {
        if first < next || last < first || last == Offset::MAX {
            return Err(invalid("The acknowledged offsets must rise, and must not overlap."));
        } else if types.len() != 1 && types.len() as i64 != last + 1 - first {
            return Err(invalid("An acknowledgement needs one type, or one for each offset."));
        }
        next = last + 1;
        let verdicts = types.into_iter().map(|kind| match kind {
            // A gap, an accept and a reject.
            0 | 1 | 3 => Ok(Verdict::Finish),
            2 => Ok(Verdict::Release),
            4 if renews && member.rules.may_renew => Ok(Verdict::Renew),
            4 if renews => Err(refusal(
                InvalidRecordState,
                "The group may not renew locks. Set share.renew.acknowledge.enable.",
            )),
            _ => Err(invalid(
                "An acknowledgement's type must be 0 to 3, or 4 in a request that renews.",
            )),
        });
        Ok(Acknowledgement { offsets: first..next, verdicts: verdicts.collect::<Result<_, _>>()? })
    };
    asked.into_iter().map(check).collect()
}

#[derive(Default)]
pub(super) struct Acknowledgements {
    /// Those that have taken effect in memory, each with the token of that state.
    unstored: BTreeMap<PartitionId, Option<u64>>,
    outcomes: BTreeMap<PartitionId, Result<(), Refusal>>,
}

impl Acknowledgements {
    pub async fn apply<R: Runtime>(
        (shard, cx): (&Rc<Shard<R>>, &Context),
        member: &Member,
        asked: BTreeMap<PartitionId, Vec<Asked>>,
        renews: bool,
    ) -> Self {
        let (mut all, mut sound) = (Self::default(), Vec::new());
        for (id, asked) in asked {
            match checked(asked, member, renews) {
                Ok(checked) => sound.push((id, checked)),
                Err(refusal) => drop(all.outcomes.insert(id, Err(refusal))),
            }
        }
        let ids: Vec<_> = sound.iter().map(|(id, _)| *id).collect();
        let acknowledge = |owner: &Rc<Shard<R>>, member: &Member, id, all: Vec<_>| {
            (!all.is_empty()).then(|| owner::acknowledge(owner, member, id, all)).transpose()
        };
        for (id, applied) in
            ids.into_iter().zip(member.on_owners((shard, Some(cx)), sound, acknowledge).await)
        {
            match applied {
                Ok(Some(token)) => drop(all.unstored.insert(id, token)),
                other => drop(all.outcomes.insert(id, other.map(drop).map_err(explained))),
            }
        }
        all
    }

    /// Stores the state of the partitions that were acknowledged in, and in the same writes that
    /// of `also`. Returns those of `also` that were stored.
    pub async fn store<R: Runtime>(
        &mut self,
        shard: &Rc<Shard<R>>,
        member: &Member,
        also: Vec<PartitionId>,
    ) -> Vec<PartitionId> {
        let mut wanted = std::mem::take(&mut self.unstored);
        also.iter().for_each(|&id| _ = wanted.entry(id).or_default());
        if wanted.is_empty() {
            return also;
        }
        let (items, member) = (routed(shard, None, wanted.clone()), member.clone());
        let outcomes =
            shard.scatter(items, move |owner, items| owner::store(owner, &member, items)).await;
        let mut failed = BTreeSet::new();
        for ((id, token), outcome) in wanted.into_iter().zip(outcomes) {
            failed.extend(outcome.is_err().then_some(id));
            self.outcomes.extend(token.map(|_| (id, outcome.map_err(explained))));
        }
        also.into_iter().filter(|id| !failed.contains(id)).collect()
    }

    /// An error leaves it open whether the acknowledgements take effect.
    pub async fn finish<R: Runtime>(
        mut self,
        shard: &Rc<Shard<R>>,
        member: &Member,
    ) -> BTreeMap<PartitionId, Result<(), Refusal>> {
        self.store(shard, member, Vec::new()).await;
        self.outcomes
    }
}
