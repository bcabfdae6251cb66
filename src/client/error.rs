//! What can go wrong in a call, and whether it is worth another try.

use std::io;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use crate::wire::error_name;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a broker's address: write HOST:PORT, such as 127.0.0.1:9092")]
    BadAddress(String),
    #[error("no broker answers ({0}): check that one is running, and check --bootstrap-server")]
    NoBroker(String),
    #[error("{address}: {cause}")]
    Network { address: String, cause: io::Error },
    #[error("{address} {problem}")]
    Protocol { address: String, problem: String },
    #[error("{subject}: {explanation} ({})", error_name(*.code))]
    Refused { subject: String, code: ResponseError, explanation: String },
    #[error("{0}; if the listener is secured, give its settings with --command-config")]
    HungUp(Box<Error>),
    #[error("gave up after {:.1} s: {last}", .after.as_secs_f64())]
    GaveUp { after: Duration, last: Box<Error> },
}

impl Error {
    /// A refusal, with the broker's own message if it sent one.
    pub fn refused(subject: String, code: ResponseError, message: Option<&StrBytes>) -> Self {
        let explanation = match message.filter(|message| !message.is_empty()) {
            Some(message) => message.chars().map(printable).collect(),
            None => explain(code).to_owned(),
        };
        Self::Refused { subject, code, explanation }
    }

    /// Turns a reply's error code into a result.
    pub fn check(
        code: i16,
        message: Option<&StrBytes>,
        subject: impl FnOnce() -> String,
    ) -> Result<()> {
        match ResponseError::try_from_code(code) {
            Some(code) => Err(Self::refused(subject(), code, message)),
            None => Ok(()),
        }
    }

    pub fn code(&self) -> Option<ResponseError> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::GaveUp { last, .. } => last.code(),
            _ => None,
        }
    }

    pub fn is_retriable(&self) -> bool {
        match self {
            Self::NoBroker(_) | Self::Network { .. } => true,
            Self::Refused { code, .. } => {
                use ResponseError::{BrokerNotAvailable, ConcurrentTransactions};
                code.is_retriable() || matches!(code, BrokerNotAvailable | ConcurrentTransactions)
            }
            Self::BadAddress(_) | Self::HungUp(_) | Self::Protocol { .. } | Self::GaveUp { .. } => {
                false
            }
        }
    }
}

fn printable(character: char) -> char {
    if character.is_control() { ' ' } else { character }
}

fn explain(code: ResponseError) -> &'static str {
    use ResponseError::*;
    match code {
        UnknownTopicOrPartition => "it does not exist",
        LeaderNotAvailable => "it has no leader",
        NotLeaderOrFollower => "the broker does not lead it",
        InvalidTopicException => "a name is 1 to 249 letters, digits, '.', '_' and '-'",
        MessageTooLarge => "a record is larger than the topic's max.message.bytes",
        NotEnoughReplicas | NotEnoughReplicasAfterAppend => {
            "fewer replicas are in sync than min.insync.replicas"
        }
        OutOfOrderSequenceNumber => "its leader lacks records that were acknowledged earlier",
        OffsetOutOfRange => "the offset is outside the log",
        RequestTimedOut => "the broker ran out of time",
        GroupIdNotFound | TransactionalIdNotFound => "it does not exist",
        NonEmptyGroup => "it has members; stop them first",
        GroupSubscribedToTopic => "the group is reading this topic; stop its consumers first",
        UnknownMemberId | IllegalGeneration | RebalanceInProgress => {
            "the group's members have changed"
        }
        InconsistentGroupProtocol => "its other members use another protocol or assignor",
        GroupMaxSizeReached => "it has as many members as group.max.size allows",
        InvalidGroupId => "a group needs a name",
        InvalidSessionTimeout => {
            "session.timeout.ms must lie between the broker's group.min.session.timeout.ms and \
             group.max.session.timeout.ms"
        }
        NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress => {
            "its coordinator is not ready; if that lasts, `corelane cluster` says why"
        }
        ProducerFenced | InvalidProducerEpoch => {
            "the transaction has outlasted transaction.timeout.ms, or another producer has its id"
        }
        InvalidTransactionTimeout => {
            "transaction.timeout.ms must not exceed the broker's transaction.max.timeout.ms"
        }
        ConcurrentTransactions => "its last transaction waits for a partition to take its marker",
        InvalidRegularExpression => "the pattern is not a regular expression",
        TopicAuthorizationFailed
        | GroupAuthorizationFailed
        | ClusterAuthorizationFailed
        | TransactionalIdAuthorizationFailed => {
            "no ACL allows this user that; the broker's log names what was denied"
        }
        _ => "the broker refused",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_its_subject_cause_and_code() {
        let error = Error::check(19, None, || "orders-3".into()).unwrap_err();
        assert_eq!(
            error.to_string(),
            "orders-3: fewer replicas are in sync than min.insync.replicas (NOT_ENOUGH_REPLICAS)"
        );
        assert!(error.is_retriable());
    }
}
