//! The interface between connections and the handlers of Kafka's requests.

use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

use super::handle::{Close, Connection};
use crate::ids::PartitionId;

/// Writes a request's reply, if it has one, to the connection's output. It is first polled once all
/// earlier replies are written, so any work that should overlap with those must start before it.
pub type Reply = LocalBoxFuture<'static, Result<(), Close>>;

/// Starts a request's work, and returns its reply. It is called once.
pub type Start = Box<dyn FnMut() -> Result<Reply, Close>>;

pub enum Handling {
    InOrder(Reply),
    /// For a request whose effects are fixed as it starts, and whose reply only waits for them to be
    /// stored. It starts as soon as all earlier requests are either answered, or pipelined and
    /// started. So a run of such requests takes effect in order, and shares its syncs.
    Pipelined(Start),
}

/// When a request was read. Those that came together share one reading of the clocks.
#[derive(Clone, Copy)]
pub struct ReadTime {
    pub at: Instant,
    pub wall_clock_ms: i64,
}

pub trait Handler {
    /// Takes one request, without its length. `frame` points into a large receive buffer, so
    /// anything that is kept for long must be copied out.
    fn handle(
        &self,
        connection: &Rc<Connection>,
        frame: Bytes,
        read: ReadTime,
    ) -> Result<Handling, Close>;

    /// A partition that the fetch session in `slot` watches has changed.
    fn on_partition_change(&self, slot: u32, partition: PartitionId);

    /// The connection has ended, or is moving to another shard.
    fn on_close(&self, connection: &Connection);
}
