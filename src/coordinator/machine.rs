//! What a state machine must provide to the driver, and what it gets in return.

use std::fmt;
use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::host::Leadership;
use crate::ids::{Offset, TopicId};
use crate::wire::marker::Marker;

/// The two kinds of state have separate limits on memory, so that neither can lock the other out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Clients are using it, as with a group that has members.
    Active,
    /// It is only kept until it expires, as with a group that has only offsets.
    Idle,
}

/// The state of one partition of an internal topic. It does no I/O and reads no clock.
pub trait StateMachine: Sized + 'static {
    const TOPIC: &'static str;
    /// Logged with damage to the topic: what clients will notice, and what an operator can do.
    const DAMAGE_ADVICE: &'static str;

    type Config: Clone;
    /// The state while the log is being replayed.
    type Replayed: Replay;
    /// The machine at one instant, ready for requests.
    type Turn<'a>;

    /// Everything that was replayed is replicated by now.
    fn start(
        replayed: Self::Replayed,
        config: Self::Config,
        now: Instant,
        now_ms: i64,
        context: &mut dyn TurnContext,
    ) -> Self;

    /// First acts on what has been replicated and on what is due. Besides a turn for each request,
    /// the machine gets one after each commit, and one at [`Self::next_deadline`].
    fn turn<'a>(
        &'a mut self,
        now: Instant,
        now_ms: i64,
        context: &'a mut dyn TurnContext,
    ) -> Self::Turn<'a>;

    fn next_deadline(&self) -> Option<Instant>;

    /// An estimate.
    fn memory_bytes(&self, kind: Activity) -> usize;

    /// Whether damage to the log keeps it from serving some of its state.
    fn withholds_state(&self) -> bool;

    fn on_topics_deleted(&mut self, now: Instant);
}

/// Takes a partition's records in order. A step of a load that fails is replayed again, so a
/// record must replace what its key held.
pub trait Replay: Default + 'static {
    /// A `value` of `None` is a tombstone. Returns false if the record's format is unknown.
    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> bool;

    /// As [`Self::apply`], for a record that waits for the marker of this producer id and epoch.
    fn apply_in_transaction(&mut self, _: (i64, i16), _key: &[u8], _value: Option<&[u8]>) -> bool {
        false
    }

    fn end_transaction(&mut self, _: Marker) {}

    /// As [`Self::apply`], for a damaged record that has probably been corrected. It must not be
    /// served, and neither must what its key held before.
    fn withhold(&mut self, key: &[u8], value: Option<&[u8]>) -> bool;

    /// Records were lost here, and they may have had any key.
    fn withhold_everything(&mut self);
}

/// The partition and the cluster, as a state machine sees them during a turn.
pub trait TurnContext {
    /// Returns the offset after the batch. After an error, nothing of it is in the log.
    fn append(&mut self, batch: Bytes) -> Result<Offset, ResponseError>;

    fn leadership(&self) -> Leadership;

    fn batch_bytes_max(&self) -> usize;

    /// Whether no other replica could make up for damage to this one.
    fn is_only_replica(&self) -> bool;

    /// The high watermark, as of the start of the turn.
    fn replicated(&self) -> Offset;

    fn topic_id(&self, name: &str) -> Option<TopicId>;

    fn topic_name(&self, id: TopicId) -> Option<StrBytes>;

    fn random_id(&mut self) -> Uuid;

    /// How much more memory state of this kind may take, as of the start of the turn.
    fn spare_bytes(&self, kind: Activity) -> usize;

    /// Logs that a client met a limit, unless lines of this `kind` come too often.
    fn warn(&self, kind: &'static str, line: fmt::Arguments<'_>);
}
