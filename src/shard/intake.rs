//! Reads a client's requests, each once there is memory for it.

use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;

use super::budget::{Place, Share};
use super::client::{Connection, Pass};
use super::inbox::{BUFFER_BYTES, SMALL_BYTES};
use super::socket::{LENGTH_BYTES, Socket};
use super::state::Shard;
use crate::runtime::Runtime;
use crate::security::LOGIN_BYTES_MAX;

/// Why no request was read.
pub(super) enum Halt {
    /// The socket wakes the connection when it has more.
    Drained,
    /// The budget wakes it when it has room.
    Queued,
    TooLarge(String),
    Failed(io::Error),
}

/// A request that has memory for all of itself.
#[derive(Clone, Copy)]
struct Admitted {
    bytes: usize,
    share: Share,
}

#[derive(Default)]
pub(super) struct Intake {
    admitted: Option<Admitted>,
}

pub(super) fn is_produce(request: &[u8]) -> bool {
    request.starts_with(&(ApiKey::Produce as i16).to_be_bytes())
}

fn arrived<T>(read: Poll<io::Result<T>>) -> Result<T, Halt> {
    match read {
        Poll::Pending => Err(Halt::Drained),
        Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
            Err(Halt::TooLarge(format!("{error}; send less, or raise socket.request.max.bytes")))
        }
        Poll::Ready(read) => read.map_err(Halt::Failed),
    }
}

impl Intake {
    pub fn next<R: Runtime>(
        &mut self,
        cx: &mut Context<'_>,
        (shard, connection): (&Shard<R>, &Rc<Connection>),
        socket: &mut Socket<R>,
    ) -> Result<Bytes, Halt> {
        if let Pass::Awaited(_) | Pass::Refused(_) = connection.pass.get() {
            return next_of_login(cx, shard, socket);
        }
        let is_calm = shard.is_free(Share::Appends)
            && shard.is_free(Share::Requests)
            && !shard.budget.is_awaited(Share::Giant);
        socket.inbox.is_frugal = !is_calm;
        let Admitted { bytes, share } = match self.admitted {
            Some(admitted) => admitted,
            None => {
                let bytes = arrived(poll_start(cx, shard, socket))?;
                let held = socket.inbox.bytes().len();
                if is_calm && bytes <= held {
                    return Ok(socket.take_frame(bytes));
                }
                *self.admitted.insert(admit((shard, connection), socket, bytes)?)
            }
        };
        let before = socket.inbox.bytes().len();
        let read = socket.poll_hold(cx, &shard.buffers, bytes);
        connection.stake(share).note_progress(socket.inbox.bytes().len() - before);
        arrived(read)?;
        self.admitted = None;
        Ok(socket.take_frame(bytes))
    }

    pub fn is_arriving(&self) -> bool {
        self.admitted.is_some()
    }

    /// Gives back what memory it can before its connection waits, and returns what it then holds
    /// of [`Share::Requests`] and of [`Share::Giant`].
    pub fn park<R: Runtime>(&self, shard: &Shard<R>, socket: &mut Socket<R>) -> (usize, usize) {
        let (inbox, budget) = (&mut socket.inbox, &shard.budget);
        let wanted = self.admitted.map_or(0, |admitted| admitted.bytes);
        inbox.rest(&shard.buffers);
        if budget.held(Share::Requests) > budget.limit(Share::Requests) / 2 {
            inbox.shrink_to(&shard.buffers, wanted);
        }
        let held = wanted.max(inbox.memory_bytes());
        match self.admitted {
            Some(Admitted { share: Share::Giant, .. }) => (0, held),
            _ => (held, 0),
        }
    }
}

/// A stranger gets no place in any queue for memory.
#[cold]
fn next_of_login<R: Runtime>(
    cx: &mut Context<'_>,
    shard: &Shard<R>,
    socket: &mut Socket<R>,
) -> Result<Bytes, Halt> {
    socket.inbox.is_frugal = true;
    match socket.poll_frame(cx, &shard.buffers, LOGIN_BYTES_MAX) {
        Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
            Err(Halt::TooLarge(format!("before its login, {error}; check its security.protocol")))
        }
        Poll::Pending => {
            socket.inbox.shrink_to(&shard.buffers, socket.inbox.bytes().len());
            Err(Halt::Drained)
        }
        read => arrived(read),
    }
}

/// Waits for a small request, or for the start of a large one: a mere claim reserves nothing.
fn poll_start<R: Runtime>(
    cx: &mut Context<'_>,
    shard: &Shard<R>,
    socket: &mut Socket<R>,
) -> Poll<io::Result<usize>> {
    let (pool, bytes_max) = (&shard.buffers, shard.config.socket_request_max_bytes);
    let bytes = ready!(socket.poll_frame_bytes(cx, pool, bytes_max))?;
    socket.poll_hold(cx, pool, bytes.min(SMALL_BYTES)).map_ok(|()| bytes)
}

fn admit<R: Runtime>(
    (shard, connection): (&Shard<R>, &Rc<Connection>),
    socket: &Socket<R>,
    bytes: usize,
) -> Result<Admitted, Halt> {
    let (held, request) = (socket.inbox.bytes().len(), &socket.inbox.bytes()[LENGTH_BYTES..]);
    let is_produce = is_produce(request);
    let is_giant = bytes > BUFFER_BYTES.max(shard.budget.limit(Share::Requests) / 4);
    let share = if is_giant { Share::Giant } else { Share::Requests };
    let place = connection.stake(share).place.get();
    // The share that will hold it once it has arrived.
    let may_enter =
        |next| (place == Place::Called && shard.has_room(next)) || shard.enter(connection, next);
    let is_held_up = || match is_produce {
        // What was read ahead while there was room is better in a log than in a receive buffer.
        true => held <= SMALL_BYTES && !may_enter(Share::Appends),
        false => is_giant && !may_enter(Share::Requests),
    };
    if place == Place::Queued || is_held_up() {
        return Err(Halt::Queued);
    }
    // A Produce request that has all arrived is gone again before anyone misses its memory.
    let passes_through = || {
        is_produce && !is_giant && !shard.is_free(share) && held + socket.unread_bytes() >= bytes
    };
    if bytes <= held || passes_through() || shard.enter(connection, share) {
        Ok(Admitted { bytes, share })
    } else {
        Err(Halt::Queued)
    }
}
