//! Reads a client's requests, each once there is memory for it.

use std::io;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;

use super::handle::Connection;
use super::recv_buffer::{BUFFER_BYTES, BufferPool, RecvBuffer, SMALL_BYTES};
use super::socket::{LENGTH_BYTES, Socket};
use crate::runtime::Runtime;
use crate::security::LOGIN_BYTES_MAX;
use crate::shard::memory::{Budget, Holder, Share};

/// The shares that a request may have to wait for before it is read.
const ADMITTING: [Share; 3] = [Share::Appends, Share::Requests, Share::Oversized];

/// Why no request was read.
pub(super) enum NoRequest {
    /// The socket wakes the connection when it has more.
    Drained,
    /// The budget wakes the connection when it has room.
    AwaitingMemory,
    TooLarge(String),
    Ended(io::Error),
}

/// A request that has memory for all of its bytes.
#[derive(Clone, Copy)]
struct Admitted {
    bytes: usize,
    share: Share,
}

pub(super) struct RequestReader<'a> {
    budget: &'a Budget,
    buffers: &'a BufferPool,
    bytes_max: usize,
    admitted: Option<Admitted>,
}

pub(super) fn is_produce(request: &[u8]) -> bool {
    request.starts_with(&(ApiKey::Produce as i16).to_be_bytes())
}

fn arrived<T>(read: Poll<io::Result<T>>) -> Result<T, NoRequest> {
    match read {
        Poll::Pending => Err(NoRequest::Drained),
        Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
            let remedy = "send less, or raise socket.request.max.bytes";
            Err(NoRequest::TooLarge(format!("{error}; {remedy}")))
        }
        Poll::Ready(read) => read.map_err(NoRequest::Ended),
    }
}

impl<'a> RequestReader<'a> {
    pub fn new(budget: &'a Budget, buffers: &'a BufferPool, bytes_max: usize) -> Self {
        Self { budget, buffers, bytes_max, admitted: None }
    }

    pub fn next<R: Runtime>(
        &mut self,
        cx: &mut Context<'_>,
        connection: &Connection,
        socket: &mut Socket<R>,
    ) -> Result<Bytes, NoRequest> {
        if connection.auth.login_deadline().is_some() {
            return self.next_before_login(cx, socket);
        }
        let has_memory = self.budget.is_free(Share::Appends)
            && self.budget.is_free(Share::Requests)
            && self.budget.waiting(Share::Oversized) == 0;
        socket.received.limits_read_ahead = !has_memory;
        let Admitted { bytes, share } = match self.admitted {
            Some(admitted) => admitted,
            None => {
                let bytes = arrived(socket.poll_frame_bytes(cx, self.buffers, self.bytes_max))?;
                // A length alone reserves nothing: the start of the request must arrive too.
                arrived(socket.poll_receive(cx, self.buffers, bytes.min(SMALL_BYTES)))?;
                if has_memory && bytes <= socket.received.bytes().len() {
                    return Ok(socket.take_frame(bytes));
                }
                *self.admitted.insert(self.admit(&connection.memory, socket, bytes)?)
            }
        };
        let before = socket.received.bytes().len();
        let read = socket.poll_receive(cx, self.buffers, bytes);
        connection.memory.note_progress(share, socket.received.bytes().len() - before);
        arrived(read)?;
        self.admitted = None;
        Ok(socket.take_frame(bytes))
    }

    /// Unauthenticated connections may not wait for memory, or they could starve real clients.
    #[cold]
    fn next_before_login<R: Runtime>(
        &self,
        cx: &mut Context<'_>,
        socket: &mut Socket<R>,
    ) -> Result<Bytes, NoRequest> {
        socket.received.limits_read_ahead = true;
        match socket.poll_frame(cx, self.buffers, LOGIN_BYTES_MAX) {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                let reason = format!("before its login, {error}; check its security.protocol");
                Err(NoRequest::TooLarge(reason))
            }
            Poll::Pending => {
                socket.received.shrink_to(self.buffers, socket.received.bytes().len());
                Err(NoRequest::Drained)
            }
            read => arrived(read),
        }
    }

    fn admit<R: Runtime>(
        &self,
        holder: &Rc<Holder>,
        socket: &Socket<R>,
        bytes: usize,
    ) -> Result<Admitted, NoRequest> {
        let (budget, received) = (self.budget, socket.received.bytes());
        let (held, is_produce) = (received.len(), is_produce(&received[LENGTH_BYTES..]));
        let is_oversized = bytes > BUFFER_BYTES.max(budget.plan.oversized_request_bytes);
        let share = if is_oversized { Share::Oversized } else { Share::Requests };
        // Once it has arrived the request moves to another share, which must have room too.
        let may_enter = |next| {
            (holder.is_granted(share) && budget.has_room(next)) || budget.enter(holder, next)
        };
        let is_held_up = || match is_produce {
            // What was read ahead while there was room is better in a log than in a receive buffer.
            true => held <= SMALL_BYTES && !may_enter(Share::Appends),
            false => is_oversized && !may_enter(Share::Requests),
        };
        if holder.is_queued(share) || is_held_up() {
            return Err(NoRequest::AwaitingMemory);
        }
        // A Produce request that is wholly in the socket needs its buffer only during this poll.
        let passes_through = || {
            (is_produce && !is_oversized && !budget.is_free(share))
                && held + socket.unread_bytes() >= bytes
        };
        if bytes <= held || passes_through() || budget.enter(holder, share) {
            Ok(Admitted { bytes, share })
        } else {
            Err(NoRequest::AwaitingMemory)
        }
    }

    pub fn is_mid_request(&self) -> bool {
        self.admitted.is_some()
    }

    pub fn abandon_request(&mut self) {
        self.admitted = None;
    }

    /// Frees what memory it can before the connection waits. Returns what it then holds of
    /// [`Share::Requests`] and of [`Share::Oversized`].
    ///
    /// While its next request is queued for memory, what it has read ahead does not count. Only
    /// admission can free those bytes, so they must not stand in the way of it. They stay bounded:
    /// they fitted in the share when they were read, and nobody reads ahead while any is queued.
    pub fn park(&self, holder: &Holder, received: &mut RecvBuffer) -> (usize, usize) {
        let wanted = self.admitted.map_or(0, |admitted| admitted.bytes);
        let is_queued = !self.is_mid_request() && ADMITTING.iter().any(|&it| holder.is_queued(it));
        received.release(self.buffers);
        if is_queued || self.budget.is_over_half(Share::Requests) {
            received.shrink_to(self.buffers, wanted);
        }
        let held = wanted.max(received.memory_bytes());
        match self.admitted {
            None if is_queued => (0, 0),
            Some(Admitted { share: Share::Oversized, .. }) => (0, held),
            _ => (held, 0),
        }
    }
}
