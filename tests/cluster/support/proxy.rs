//! A TCP proxy that can stall, slow down or break the connections of one node.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread;
use std::time::Duration;

use corelane::node::listeners::ReservedPort;
use socket2::SockRef;

/// Each node's latest process id.
pub type Pids = Arc<Mutex<BTreeMap<i32, u32>>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Pass,
    /// Holds every byte back, and loses none.
    Stall,
    Throttle {
        bytes_per_second: usize,
    },
}

/// Which of a connection's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    FromCaller,
    ToCaller,
}

pub struct Proxy {
    pub port: u16,
    pub target: Arc<ReservedPort>,
    /// Keeps the port while nothing listens on it.
    _reserved: ReservedPort,
    listener: Option<Arc<TcpListener>>,
    valve: Arc<Valve>,
    identify: Identify,
}

/// Tells which node made a connection.
type Identify = Arc<dyn Fn(&TcpStream) -> Option<i32> + Send + Sync>;

#[derive(Default)]
struct Valve {
    /// By the node that connects.
    flows: Mutex<Flows>,
    changed: Condvar,
    /// Bytes passed, by the node that connects.
    traffic: Mutex<BTreeMap<Option<i32>, usize>>,
    /// Both sockets of each connection, with the node that made it.
    sockets: Mutex<Vec<(Option<i32>, Weak<TcpStream>)>>,
}

type Flows = BTreeMap<(i32, Way), Flow>;

impl Proxy {
    pub fn start(target: ReservedPort, pids: &Pids) -> Self {
        let pids = pids.clone();
        Self::identifying(Arc::new(target), move |caller| calling_node(caller, &pids))
    }

    /// For many connections: asking the kernel who calls takes milliseconds.
    pub fn identifying(
        target: Arc<ReservedPort>,
        identify: impl Fn(&TcpStream) -> Option<i32> + Send + Sync + 'static,
    ) -> Self {
        let identify = Arc::new(identify);
        let _reserved = ReservedPort::new().unwrap();
        let (port, valve) = (_reserved.port, Arc::default());
        let mut proxy = Self { port, target, _reserved, listener: None, valve, identify };
        proxy.listen();
        proxy
    }

    /// Undoes [`Proxy::refuse`].
    pub fn listen(&mut self) {
        let listener = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).unwrap());
        self.listener = Some(listener.clone());
        let (valve, identify, target) =
            (self.valve.clone(), self.identify.clone(), self.target.port);
        thread::spawn(move || {
            while let Ok((caller, _)) = listener.accept() {
                let (valve, identify) = (valve.clone(), identify.clone());
                // If the target is down, the caller sees its connection close.
                thread::spawn(move || connect(identify(&caller), caller, target, &valve));
            }
        });
    }

    /// Refuses new connections, as the port of a dead process does.
    pub fn refuse(&mut self) {
        if let Some(listener) = self.listener.take() {
            // This also wakes the accepting thread.
            SockRef::from(&*listener).shutdown(Shutdown::Both).unwrap();
        }
    }

    /// Breaks the node's connections. Bytes that were held back are lost.
    pub fn reset(&self, node: i32) {
        let sockets = self.valve.sockets.lock().unwrap();
        let own = sockets.iter().filter(|(caller, _)| *caller == Some(node));
        for socket in own.filter_map(|(_, socket)| socket.upgrade()) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn set(&self, node: i32, flow: Flow) {
        self.set_one_way(node, Way::FromCaller, flow);
        self.set_one_way(node, Way::ToCaller, flow);
    }

    pub fn set_one_way(&self, node: i32, way: Way, flow: Flow) {
        self.valve.flows.lock().unwrap().insert((node, way), flow);
        self.valve.changed.notify_all();
    }

    pub fn traffic(&self, node: i32) -> usize {
        self.valve.traffic.lock().unwrap().get(&Some(node)).copied().unwrap_or(0)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.refuse();
        self.valve.flows.lock().unwrap().clear();
        self.valve.changed.notify_all();
    }
}

impl Valve {
    /// Waits until some of `ready` bytes may pass, and says how many.
    fn admit(&self, node: Option<i32>, way: Way, ready: usize) -> usize {
        let flow = |flows: &Flows| node.and_then(|node| flows.get(&(node, way)).copied());
        let flows = self.flows.lock().unwrap();
        let open = flow(&self.changed.wait_while(flows, |f| flow(f) == Some(Flow::Stall)).unwrap());
        let Some(Flow::Throttle { bytes_per_second }) = open else { return ready };
        let slice = ready.min(bytes_per_second.div_ceil(50));
        thread::sleep(Duration::from_secs_f64(slice as f64 / bytes_per_second as f64));
        slice
    }
}

fn connect(
    node: Option<i32>,
    caller: TcpStream,
    target: u16,
    valve: &Arc<Valve>,
) -> io::Result<()> {
    let [caller, callee] =
        [caller, TcpStream::connect((Ipv4Addr::LOCALHOST, target))?].map(Arc::new);
    let mut sockets = valve.sockets.lock().unwrap();
    sockets.retain(|(_, socket)| socket.strong_count() > 0);
    let ways = [(caller.clone(), callee.clone(), Way::FromCaller), (callee, caller, Way::ToCaller)];
    for (from, to, way) in ways {
        to.set_nodelay(true)?;
        sockets.push((node, Arc::downgrade(&to)));
        let valve = valve.clone();
        thread::spawn(move || {
            let _ = pump(&from, &to, &valve, node, way);
            let _ = to.shutdown(Shutdown::Both);
        });
    }
    Ok(())
}

fn pump(
    mut from: &TcpStream,
    mut to: &TcpStream,
    valve: &Valve,
    node: Option<i32>,
    way: Way,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let (now, later) = rest.split_at(valve.admit(node, way, rest.len()));
            to.write_all(now)?;
            *valve.traffic.lock().unwrap().entry(node).or_default() += now.len();
            rest = later;
        }
    }
}

/// Asks the kernel whose socket is at the other end, so that the proxy needs to know no protocol.
fn calling_node(caller: &TcpStream, pids: &Pids) -> Option<i32> {
    let [from, to] = [caller.peer_addr().ok()?, caller.local_addr().ok()?]
        .map(|address| format!(":{:04X}", address.port()));
    let find_inode = || {
        fs::read_to_string("/proc/net/tcp").ok()?.lines().find_map(|line| {
            let fields: Vec<&str> = line.split_whitespace().collect();
            let matches = fields[1].ends_with(&from) && fields[2].ends_with(&to);
            matches.then(|| fields[9].to_owned())
        })
    };
    // The table can skip a row while other sockets come and go.
    let socket = format!("socket:[{}]", (0..10).find_map(|_| find_inode())?);
    let owns = |pid: u32| {
        let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|link| link == Path::new(&socket)))
    };
    pids.lock().unwrap().iter().find_map(|(&node, &pid)| owns(pid).then_some(node))
}

#[test]
fn the_proxy_holds_back_only_the_stalled_node_and_loses_nothing() {
    let target = ReservedPort::new().unwrap();
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, target.port)).unwrap();
    let pids = Pids::default();
    let proxy = Proxy::start(target, &pids);
    proxy.set(1, Flow::Stall);
    let call_as = |node| {
        *pids.lock().unwrap() = BTreeMap::from([(node, std::process::id())]);
        let mut caller = TcpStream::connect((Ipv4Addr::LOCALHOST, proxy.port)).unwrap();
        caller.write_all(b"hello").unwrap();
        (caller, server.accept().unwrap().0)
    };
    let receive = |mut stream: &TcpStream| {
        let mut bytes = [0; 5];
        stream.read_exact(&mut bytes).map(|()| bytes).map_err(|error| error.kind())
    };
    let (_first, stalled) = call_as(1);
    let (_second, passing) = call_as(2);
    assert_eq!(receive(&passing), Ok(*b"hello"));
    stalled.set_nonblocking(true).unwrap();
    assert_eq!(receive(&stalled), Err(io::ErrorKind::WouldBlock));

    stalled.set_nonblocking(false).unwrap();
    proxy.set(1, Flow::Throttle { bytes_per_second: 100 });
    assert_eq!(receive(&stalled), Ok(*b"hello"));
}

#[test]
fn the_proxy_stalls_one_way_resets_and_refuses() {
    let target = ReservedPort::new().unwrap();
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, target.port)).unwrap();
    let mut proxy = Proxy::start(target, &Arc::new(Mutex::new([(1, std::process::id())].into())));
    let address = (Ipv4Addr::LOCALHOST, proxy.port);
    proxy.set_one_way(1, Way::FromCaller, Flow::Stall);
    let mut caller = TcpStream::connect(address).unwrap();
    caller.write_all(b"held").unwrap();
    let mut callee = server.accept().unwrap().0;
    callee.write_all(b"back").unwrap();
    caller.read_exact(&mut [0; 4]).unwrap();
    proxy.reset(1);
    assert_eq!(callee.read(&mut [0; 4]).unwrap_or(0), 0);

    proxy.refuse();
    assert_eq!(TcpStream::connect(address).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    proxy.listen();
    TcpStream::connect(address).unwrap();
}
