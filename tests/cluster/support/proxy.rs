//! A TCP proxy that can stall or slow down the connections of one node.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use corelane::node::listeners::ReservedPort;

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

pub struct Proxy {
    pub port: u16,
    pub target: ReservedPort,
    valve: Arc<Valve>,
}

#[derive(Default)]
struct Valve {
    /// By the node that connects.
    flows: Mutex<Flows>,
    changed: Condvar,
    /// Bytes passed, by the node that connects.
    traffic: Mutex<BTreeMap<Option<i32>, usize>>,
}

#[derive(Default)]
struct Flows {
    by_node: BTreeMap<i32, Flow>,
    closed: bool,
}

impl Proxy {
    pub fn start(target: ReservedPort, pids: &Pids) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let proxy =
            Self { port: listener.local_addr().unwrap().port(), target, valve: Arc::default() };
        let (valve, pids, target) = (proxy.valve.clone(), pids.clone(), proxy.target.port);
        thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                if valve.flows.lock().unwrap().closed {
                    return;
                }
                // If the target is down, the caller sees its connection close.
                let _ = connect(caller, target, &valve, &pids);
            }
        });
        proxy
    }

    pub fn set(&self, node: i32, flow: Flow) {
        self.valve.flows.lock().unwrap().by_node.insert(node, flow);
        self.valve.changed.notify_all();
    }

    pub fn traffic(&self, node: i32) -> usize {
        self.valve.traffic.lock().unwrap().get(&Some(node)).copied().unwrap_or(0)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        *self.valve.flows.lock().unwrap() = Flows { by_node: BTreeMap::new(), closed: true };
        self.valve.changed.notify_all();
        // Wakes the accepting thread.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl Valve {
    /// Waits until some of `ready` bytes may pass, and says how many.
    fn admit(&self, node: Option<i32>, ready: usize) -> usize {
        let flow = |flows: &Flows| node.and_then(|node| flows.by_node.get(&node).copied());
        let flows = self.flows.lock().unwrap();
        let open = flow(&self.changed.wait_while(flows, |f| flow(f) == Some(Flow::Stall)).unwrap());
        let Some(Flow::Throttle { bytes_per_second }) = open else { return ready };
        let slice = ready.min(bytes_per_second.div_ceil(50));
        thread::sleep(Duration::from_secs_f64(slice as f64 / bytes_per_second as f64));
        slice
    }
}

fn connect(caller: TcpStream, target: u16, valve: &Arc<Valve>, pids: &Pids) -> io::Result<()> {
    let node = calling_node(&caller, pids);
    let callee = TcpStream::connect((Ipv4Addr::LOCALHOST, target))?;
    for (from, to) in [(caller.try_clone()?, callee.try_clone()?), (callee, caller)] {
        to.set_nodelay(true)?;
        let valve = valve.clone();
        thread::spawn(move || {
            let _ = pump(&from, &to, &valve, node);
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
) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let (now, later) = rest.split_at(valve.admit(node, rest.len()));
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
