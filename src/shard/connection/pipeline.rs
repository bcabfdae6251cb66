//! A connection's unanswered requests, in the order in which they came.

use std::collections::VecDeque;
use std::future::ready;
use std::time::Instant;

use super::handle::Connection;
use super::handler::{Handling, Reply};

/// A further pipelined request starts only while those under way count for less than this. One
/// request alone may write as much, so pipelining at most doubles what a connection puts in a log.
const STARTED_BYTES_MAX: usize = 1 << 20;
/// After a burst of requests, the queue shrinks back to this length.
const KEPT_REQUESTS: usize = 128;

pub(super) struct Unanswered {
    pub handling: Handling,
    /// Requests that arrived together have the same time.
    pub read_at: Instant,
    /// Its API key, version and correlation id.
    pub header: [u8; 8],
    /// With its length prefix.
    pub bytes: usize,
    pub cost: usize,
    pub is_produce: bool,
    /// It has been polled, and so may hold a reservation. It must then be allowed to finish.
    pub has_begun: bool,
}

impl Unanswered {
    /// Only for the first request, after [`Pipeline::start_pipelined`].
    pub fn reply(&mut self) -> &mut Reply {
        match &mut self.handling {
            Handling::InOrder(reply) => reply,
            Handling::Pipelined(_) => unreachable!("the first request has been started"),
        }
    }
}

#[derive(Default)]
pub(super) struct Pipeline {
    requests: VecDeque<Unanswered>,
    /// The memory that the Produce requests count for.
    produce_bytes: usize,
    /// The same for all other requests.
    other_bytes: usize,
    /// This many of the first requests are pipelined ones that have started.
    started: usize,
    started_bytes: usize,
}

impl Pipeline {
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn produce_bytes(&self) -> usize {
        self.produce_bytes
    }

    pub fn other_bytes(&self) -> usize {
        self.other_bytes
    }

    pub fn first(&self) -> Option<&Unanswered> {
        self.requests.front()
    }

    pub fn first_mut(&mut self) -> Option<&mut Unanswered> {
        self.requests.front_mut()
    }

    /// Whether the next reply was waiting for disks or replicas when it was last polled.
    pub fn awaits_acknowledgement(&self) -> bool {
        self.first().is_some_and(|first| first.is_produce && first.has_begun)
    }

    #[inline]
    pub fn push(&mut self, request: Unanswered) {
        *self.bytes_of(request.is_produce) += request.cost;
        self.requests.push_back(request);
    }

    /// Starts the pipelined requests that have only started ones of their kind before them.
    #[inline]
    pub fn start_pipelined(&mut self, connection: &Connection) {
        while let Some(next) = self.requests.get_mut(self.started)
            && let Handling::Pipelined(start) = &mut next.handling
            && self.started_bytes < STARTED_BYTES_MAX
        {
            let (reply, written_bytes) = (start(), connection.take_charge());
            if reply.is_ok() {
                next.cost += written_bytes;
                self.other_bytes += written_bytes;
                self.started += 1;
                self.started_bytes += next.cost;
            }
            // A request that failed is not counted as started, so nothing behind it starts.
            let reply = reply.unwrap_or_else(|close| Box::pin(ready(Err(close))));
            next.handling = Handling::InOrder(reply);
        }
    }

    /// The first request no longer takes memory, though its reply will wait.
    pub fn release_first(&mut self) {
        let Some(first) = self.requests.front_mut() else { return };
        let (cost, is_produce) = (std::mem::take(&mut first.cost), first.is_produce);
        *self.bytes_of(is_produce) -= cost;
        if self.started > 0 {
            self.started_bytes -= cost;
        }
    }

    /// Drops the first request, and returns the memory that it counted for.
    #[inline]
    pub fn finish_first(&mut self) -> usize {
        let cost = self.first().map_or(0, |first| first.cost);
        self.release_first();
        self.requests.pop_front();
        self.started = self.started.saturating_sub(1);
        cost
    }

    pub fn shrink_if_empty(&mut self) {
        if self.is_empty() {
            self.requests.shrink_to(KEPT_REQUESTS);
        }
    }

    fn bytes_of(&mut self, is_produce: bool) -> &mut usize {
        if is_produce { &mut self.produce_bytes } else { &mut self.other_bytes }
    }
}
