//! One member of a `consumer` group.

use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::protocol::StrBytes;

use super::assignment::Assignment;
use super::subscriptions::Subscription;
use crate::config::Assignor;
use crate::coordinator::group::classic::JoinTerms;
use crate::ids::{Offset, PartitionId};

/// Who a member is and what it asks for. It changes far less often than its assignment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// Set for a static member.
    pub instance: Option<StrBytes>,
    pub rack: Option<StrBytes>,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    pub subscription: Rc<Subscription>,
    pub assignor: Option<Assignor>,
    /// Only a member that speaks the classic protocol has protocols.
    pub terms: JoinTerms,
}

impl Profile {
    pub fn is_classic(&self) -> bool {
        !self.terms.protocols.is_empty()
    }

    pub fn session_timeout(&self) -> Duration {
        self.terms.session_timeout
    }

    /// Of the member with this id, apart from its subscription and its partitions.
    pub fn memory_bytes(&self, id: &str) -> usize {
        /// Itself, the first nodes of its own trees, and its places in the group's.
        const OVERHEAD_BYTES: usize = 1280;
        let texts = [&self.client_id, &self.client_host].into_iter();
        let texts = texts.chain(&self.instance).chain(&self.rack).map(|text| text.len());
        OVERHEAD_BYTES + id.len() + texts.sum::<usize>() + self.terms.bytes()
    }
}

#[derive(Debug, Default)]
pub struct Member {
    pub profile: Profile,
    pub assignment: Assignment,
    /// What it is to hold at the group's assignment epoch, in order.
    pub target: Vec<PartitionId>,
    /// The end of its last record. It gets no answer until the log is replicated that far.
    pub written: Offset,
}
