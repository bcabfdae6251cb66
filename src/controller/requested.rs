//! Elections that an operator asks for.

use kafka_protocol::ResponseError::{
    ElectionNotNeeded, EligibleLeadersNotAvailable, PreferredLeaderNotAvailable,
    UnknownTopicOrPartition,
};

use super::{Controller, Draft, moves};
use crate::ids::PartitionId;
use crate::metadata::{Election, Refusal};

impl Controller {
    /// A preferred election only begins the move.
    pub(super) fn elect(
        &self,
        draft: &mut Draft,
        id: PartitionId,
        election: Election,
    ) -> Result<(), Refusal> {
        let refuse = |error, message: &str| Err(Refusal { error, message: message.into() });
        let image = draft.image();
        let Some(current) = image.partition(id) else {
            return refuse(UnknownTopicOrPartition, "The partition has been deleted.");
        };
        if !election.is_needed(current) {
            return refuse(ElectionNotNeeded, "The partition has the leader that it would get.");
        }
        if election == Election::Preferred {
            let preferred = current.replicas[0];
            if !moves::may_succeed(image, current, preferred) {
                let why =
                    "The first replica is down or out of sync. Ask again once it is in the ISR.";
                return refuse(PreferredLeaderNotAvailable, why);
            }
            if current.successor != Some(preferred) {
                moves::begin(draft, id, preferred, "an operator asked for its preferred replica");
            }
            return Ok(());
        }
        let mut next = current.clone();
        if !self.log_ends.elect(image, id, &mut next) {
            let why = "No replica is up, or one has yet to say where its log ends. Start the \
                       replicas, free or stop any whose disk is full, and ask again.";
            return refuse(EligibleLeadersNotAvailable, why);
        }
        draft.change_partition(
            id,
            next,
            "UNCLEAN election, records may be lost: an operator asked",
        );
        Ok(())
    }
}
