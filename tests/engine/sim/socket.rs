//! TCP sockets on the simulated [`Network`]: byte streams with flow control, and listening ports.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, IoSlice};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use corelane::ids::NodeId;
use corelane::log::Signal;
use corelane::runtime;
use send_wrapper::SendWrapper;

use super::threads::Thread;
use super::{End, Network};

/// Sees the bytes of one direction as they are written, whether or not they ever arrive.
type Tap = Rc<dyn Fn(Bytes)>;

/// Sees each write: its sender, its receiver, and the writer's own buffers.
type Sniffer = Box<dyn Fn(NodeId, NodeId, &[IoSlice<'_>])>;

/// The TCP stacks of all machines. Each machine has one port.
pub struct Tcp {
    pub network: Rc<Network>,
    /// The most unread bytes that a new connection holds in each direction.
    pub window_bytes: Cell<usize>,
    pub sniffer: RefCell<Option<Sniffer>>,
    ports: RefCell<BTreeMap<NodeId, Weak<Backlog>>>,
    tapped: RefCell<Vec<(Tap, Bytes)>>,
    random: RefCell<fastrand::Rng>,
}

#[derive(Default)]
struct Backlog {
    streams: RefCell<VecDeque<Stream>>,
    grown: RefCell<Signal>,
}

/// The port is open for as long as this lives.
pub struct Listener(Rc<Backlog>);

/// What both ends know of one direction.
struct Direction {
    window_bytes: usize,
    unread_bytes: Cell<usize>,
    tap: RefCell<Option<Tap>>,
}

pub struct Stream {
    tcp: Rc<Tcp>,
    own: NodeId,
    peer: NodeId,
    end: End<Bytes, Bytes>,
    out: Rc<Direction>,
    inbound: Rc<Direction>,
    /// The rest of the last segment that was received.
    segment: Bytes,
    is_shut_down: Cell<bool>,
}

/// A stream in the mail between two shards, which here are on one thread.
pub struct Socket(SendWrapper<Stream>);

impl Tcp {
    pub fn new(network: Rc<Network>, seed: u64) -> Self {
        Self {
            network,
            window_bytes: Cell::new(16 << 20),
            sniffer: RefCell::default(),
            ports: RefCell::default(),
            tapped: RefCell::default(),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
        }
    }

    pub fn listen(&self, node: NodeId) -> Listener {
        let backlog = Rc::default();
        self.ports.borrow_mut().insert(node, Rc::downgrade(&backlog));
        Listener(backlog)
    }

    pub fn is_listening(&self, node: NodeId) -> bool {
        self.backlog(node).is_some()
    }

    fn backlog(&self, node: NodeId) -> Option<Rc<Backlog>> {
        self.ports.borrow().get(&node)?.upgrade()
    }

    pub async fn connect(
        self: &Rc<Self>,
        from: NodeId,
        to: NodeId,
        timeout: Duration,
    ) -> io::Result<Stream> {
        let ends = self.network.connect(from, to, timeout).await.ok_or(ErrorKind::TimedOut)?;
        let backlog = self.backlog(to).ok_or(ErrorKind::ConnectionRefused)?;
        let [there, back] = [(); 2].map(|()| {
            let (window_bytes, (unread_bytes, tap)) = (self.window_bytes.get(), Default::default());
            Rc::new(Direction { window_bytes, unread_bytes, tap })
        });
        let stream = |own, peer, end, out, inbound| {
            let (tcp, (segment, is_shut_down)) = (self.clone(), Default::default());
            Stream { tcp, own, peer, end, out, inbound, segment, is_shut_down }
        };
        let accepted = stream(to, from, ends.1, back.clone(), there.clone());
        backlog.streams.borrow_mut().push_back(accepted);
        Thread::Kernel.run(|| backlog.grown.borrow_mut().raise());
        Ok(stream(from, to, ends.0, there, back))
    }

    /// Shows the taps what was written since the last call. They cannot run inside the writer,
    /// which has its shard borrowed.
    pub fn run_taps(&self) {
        self.tapped.take().into_iter().for_each(|(tap, bytes)| tap(bytes));
    }

    /// Taps refer to the clients that hold this, so a run that has failed must drop them.
    pub fn clear_taps(&self) {
        self.tapped.take();
    }
}

impl Stream {
    /// Sends `bytes` whatever the window, as a client with a buffer of its own does.
    pub fn send(&self, mut bytes: Bytes) {
        self.out.unread_bytes.update(|unread| unread + bytes.len());
        if let Some(tap) = self.out.tap.borrow().clone() {
            self.tcp.tapped.borrow_mut().push((tap, bytes.clone()));
        }
        // A message may arrive in parts, and its connection may break between them.
        let mut random = self.tcp.random.borrow_mut();
        while bytes.len() > 1 && random.u8(..8) == 0 {
            self.end.send(bytes.split_to(random.usize(1..bytes.len())));
        }
        self.end.send(bytes);
    }

    /// Has [`Tcp::run_taps`] show `tap` all that the peer writes.
    pub fn tap(&self, tap: impl Fn(Bytes) + 'static) {
        self.inbound.tap.replace(Some(Rc::new(tap)));
    }

    /// Up to `len` bytes. They are empty at the end of the stream.
    pub fn poll_take(&mut self, cx: &Context<'_>, len: usize) -> Poll<Bytes> {
        if self.segment.is_empty() {
            match self.end.poll_receive(cx) {
                Poll::Ready(segment) => self.segment = segment.unwrap_or_default(),
                Poll::Pending if self.is_shut_down.get() => {}
                Poll::Pending => return Poll::Pending,
            }
        }
        let taken = self.segment.split_to(len.min(self.segment.len()));
        self.inbound.unread_bytes.update(|unread| unread - taken.len());
        self.end.wake_sender();
        Poll::Ready(taken)
    }

    fn peer_address(&self) -> SocketAddr {
        (Ipv4Addr::new(127, 0, 0, self.peer.0 as u8), 0).into()
    }
}

impl runtime::Stream for Stream {
    type Socket = Socket;

    fn poll_read(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut count = 0;
        while count < into.len() {
            match self.poll_take(cx, into.len() - count) {
                Poll::Pending if count == 0 => return Poll::Pending,
                Poll::Ready(mut bytes) if !bytes.is_empty() => {
                    let len = bytes.len();
                    bytes.copy_to_slice(&mut into[count..][..len]);
                    count += len;
                }
                _ => break,
            }
        }
        Poll::Ready(Ok(count))
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        from: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_shut_down.get() || self.end.has_ended(cx) {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let (room, mut bytes) = (self.send_room(), Vec::new());
        if room == 0 {
            self.end.wait_to_send(cx);
            return Poll::Pending;
        }
        self.tcp.sniffer.borrow().iter().for_each(|sniff| sniff(self.own, self.peer, from));
        for slice in from {
            bytes.extend_from_slice(&slice[..slice.len().min(room - bytes.len())]);
        }
        let count = bytes.len();
        if count > 0 {
            self.send(bytes.into());
        }
        Poll::Ready(Ok(count))
    }

    fn unread_bytes(&self) -> usize {
        self.segment.len() + self.end.arrived(Bytes::len)
    }

    fn send_room(&self) -> usize {
        self.out.window_bytes.saturating_sub(self.out.unread_bytes.get())
    }

    fn peer(&self) -> Option<SocketAddr> {
        Some(self.peer_address())
    }

    fn shut_down(&self) {
        self.is_shut_down.set(true);
        self.end.close();
    }

    fn detach(self) -> Socket {
        Socket(SendWrapper::new(self))
    }
}

impl Socket {
    pub fn attach(self) -> Stream {
        self.0.take()
    }
}

impl runtime::Socket for Socket {
    fn into_tcp(self) -> io::Result<TcpStream> {
        Err(ErrorKind::Unsupported.into())
    }

    fn from_tcp(_: TcpStream) -> io::Result<Self> {
        Err(ErrorKind::Unsupported.into())
    }
}

impl runtime::Listener for Listener {
    type Socket = Socket;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Socket, SocketAddr)>> {
        let Some(stream) = self.0.streams.borrow_mut().pop_front() else {
            self.0.grown.borrow_mut().register(cx.waker());
            return Poll::Pending;
        };
        let address = stream.peer_address();
        Poll::Ready(Ok((runtime::Stream::detach(stream), address)))
    }
}
