//! Binds a node's listeners.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use anyhow::{Result, anyhow};
use socket2::{Domain, Socket, Type};

use crate::config::{HttpListener, Listener, NodeConfig, host_and_port};
use crate::runtime::predecessor;

/// Every client reconnects at once after a failover. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const HTTP_BACKLOG: i32 = 128;

/// A node's ports, bound but not listening. Refused connections tell the other nodes that its last
/// process has died, so the ports must go on refusing while it recovers.
#[derive(Debug)]
pub struct Bound(Vec<(Listener, Socket)>);

impl Bound {
    pub fn warn_of_open_listeners(&self, config: &NodeConfig) {
        for (Listener { name, .. }, socket) in &self.0 {
            let address = socket.local_addr().ok().and_then(|address| address.as_socket());
            if let Some(address) = address.filter(is_public)
                && !config.security.listeners[name].authenticates()
            {
                tracing::warn!(
                    "listener {name} on {address} is open to anyone who can reach it; give it \
                     SASL_SSL in listener.security.protocol.map, or keep the network private"
                );
            }
        }
    }

    /// The sockets are in blocking mode.
    pub fn listen(self) -> Result<Vec<(Listener, TcpListener)>> {
        let listen = |(listener, socket): (Listener, Socket)| {
            socket.listen(BACKLOG).map_err(|error| explain(&listener, &error))?;
            Ok((listener, socket.into()))
        };
        self.0.into_iter().map(listen).collect()
    }
}

fn is_public(address: &SocketAddr) -> bool {
    !address.ip().to_canonical().is_loopback()
}

pub fn warn_of_open_http(socket: &TcpListener, config: &NodeConfig) {
    if let Some(address) = socket.local_addr().ok().filter(is_public)
        && !config.security.is_closed()
        && config.security.http_token.is_none()
    {
        tracing::warn!(
            "http.listener on {address} is open to anyone who can reach it; set http.token"
        );
    }
}

/// Binds every listener. A port 0 in `config` is replaced by the port that the kernel chose.
pub fn bind(config: &mut NodeConfig) -> Result<Bound> {
    config.connection_limits.overrides = by_address(&config.connection_limits.overrides)?;
    let mut bound = Vec::new();
    for listener in &mut config.listeners {
        let socket = predecessor::retry_while(ErrorKind::AddrInUse, || {
            socket_for(&listener.bind_host, listener.bind_port)
        })
        .map_err(|error| explain(listener, &error))?;
        listener.bind_port = port_of(&socket)?;
        if listener.advertised_port == 0 {
            listener.advertised_port = listener.bind_port;
        }
        if listener.is_controller {
            // Only the voter of a cluster of one, which was made from this listener, has port 0.
            for voter in config.voters.iter_mut().filter(|voter| voter.port == 0) {
                voter.port = listener.advertised_port;
            }
        }
        bound.push((listener.clone(), socket));
    }
    Ok(Bound(bound))
}

/// Resolves host names. A name's limit holds for each of its addresses that has no limit of its own.
fn by_address(limits: &BTreeMap<String, usize>) -> Result<BTreeMap<String, usize>> {
    let mut resolved = BTreeMap::new();
    for (host, &limit) in limits {
        let addresses = (host.as_str(), 0).to_socket_addrs().map_err(|error| {
            anyhow!("max.connections.per.ip.overrides has {host:?}: {error}; give its address")
        })?;
        for address in addresses.map(|address| address.ip().to_canonical().to_string()) {
            if host.parse::<IpAddr>().is_ok() || !resolved.contains_key(&address) {
                resolved.insert(address, limit);
            }
        }
    }
    Ok(resolved)
}

/// Listens at once, so that health checks are answered during recovery.
pub fn listen_for_http(wanted: &HttpListener) -> Result<TcpListener> {
    let listen = |port| {
        let socket = socket_for(&wanted.host, port)?;
        socket.listen(HTTP_BACKLOG).map(|()| TcpListener::from(socket))
    };
    let socket = match wanted.is_default {
        true => listen(wanted.port).or_else(|_| {
            tracing::warn!("HTTP port {} is taken; set http.listener for a fixed one", wanted.port);
            listen(0)
        }),
        false => predecessor::retry_while(ErrorKind::AddrInUse, || listen(wanted.port)),
    };
    let address = host_and_port(&wanted.host, wanted.port);
    socket.map_err(|error| anyhow!("cannot serve HTTP on {address}: {error}; change http.listener"))
}

fn socket_for(host: &str, port: u16) -> io::Result<Socket> {
    if host.is_empty() {
        match bound_socket((Ipv6Addr::UNSPECIFIED, port).into()) {
            // The machine has no IPv6.
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                bound_socket((Ipv4Addr::UNSPECIFIED, port).into())
            }
            outcome => outcome,
        }
    } else {
        // Like Kafka, prefer a name's IPv4 address.
        let addresses = (host, port).to_socket_addrs()?;
        bound_socket(addresses.min_by_key(SocketAddr::is_ipv6).ok_or(ErrorKind::AddrNotAvailable)?)
    }
}

fn port_of(socket: &Socket) -> io::Result<u16> {
    Ok(socket.local_addr()?.as_socket().ok_or(ErrorKind::AddrNotAvailable)?.port())
}

/// SO_REUSEADDR lets a restart bind while old connections linger. SO_REUSEPORT stays off: with it
/// a second node would silently take half of the first one's clients.
fn bound_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

fn explain(listener: &Listener, error: &io::Error) -> anyhow::Error {
    let cause = match error.kind() {
        ErrorKind::AddrInUse => {
            "the port is in use; stop the process that has it, or set another in listeners".into()
        }
        ErrorKind::AddrNotAvailable => "this machine has no such address; put one of its own in \
            listeners, and the public one in advertised.listeners"
            .into(),
        ErrorKind::PermissionDenied => {
            "permission denied; a port below 1024 needs CAP_NET_BIND_SERVICE".into()
        }
        _ => format!("{error}; check the host in listeners"),
    };
    let address = host_and_port(&listener.bind_host, listener.bind_port);
    anyhow!("cannot listen on {}://{address}: {cause}", listener.name)
}

/// Keeps a free loopback port for a node in another process, also while that node is down.
///
/// The socket is bound but does not listen. So the kernel hands the port to nobody else, a node
/// that names it can bind it, and connections are refused while no node does.
#[derive(Debug)]
pub struct ReservedPort {
    _socket: Socket,
    pub port: u16,
}

impl ReservedPort {
    pub fn new() -> io::Result<Self> {
        let socket = bound_socket((Ipv4Addr::LOCALHOST, 0).into())?;
        Ok(Self { port: port_of(&socket)?, _socket: socket })
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    fn listening_on(listeners: &str) -> NodeConfig {
        NodeConfig::from_pairs(&[("listeners", listeners)]).unwrap()
    }

    #[test]
    fn port_zero_is_resolved_into_the_config() {
        let mut config = listening_on("PLAINTEXT://localhost:0");
        let bound = bind(&mut config).unwrap().listen().unwrap();
        assert_eq!(bound.len(), 2);
        for ((listener, socket), configured) in bound.iter().zip(&config.listeners) {
            let address = socket.local_addr().unwrap();
            assert_eq!(listener, configured);
            assert_eq!(address, (Ipv4Addr::LOCALHOST, listener.bind_port).into());
            assert_eq!(listener.advertised_port, address.port());
        }
        assert_eq!(config.voters[0].port, config.listeners[1].bind_port);
    }

    #[test]
    fn limits_for_hosts_become_limits_for_addresses() {
        let hosts = "localhost:1, [::ffff:10.0.0.7]:2, 0:0::1:3";
        let pairs =
            [("listeners", "PLAINTEXT://127.0.0.1:0"), ("max.connections.per.ip.overrides", hosts)];
        let mut config = NodeConfig::from_pairs(&pairs).unwrap();
        bind(&mut config).unwrap();
        let limit = |address| config.connection_limits.overrides[address];
        assert_eq!(["127.0.0.1", "10.0.0.7", "::1"].map(limit), [1, 2, 3]);
    }

    #[test]
    fn an_empty_host_takes_ipv4_clients() {
        let bound = bind(&mut listening_on("PLAINTEXT://:0")).unwrap().listen().unwrap();
        assert!(bound[0].1.local_addr().unwrap().ip().is_unspecified());
        TcpStream::connect((Ipv4Addr::LOCALHOST, bound[0].0.bind_port)).unwrap();
    }

    #[test]
    fn a_reserved_port_refuses_connections_and_takes_one_node_only() {
        let reserved = ReservedPort::new().unwrap();
        let refusal = TcpStream::connect((Ipv4Addr::LOCALHOST, reserved.port)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);

        let address = format!("PLAINTEXT://127.0.0.1:{}", reserved.port);
        let [first, early] = [(); 2].map(|()| bind(&mut listening_on(&address)).unwrap());
        let _first = first.listen().unwrap();
        for error in [early.listen().unwrap_err(), bind(&mut listening_on(&address)).unwrap_err()] {
            let expected = format!("{address}: the port is in use");
            assert!(error.to_string().contains(&expected), "{error}");
        }
    }

    #[test]
    fn a_node_refuses_connections_until_it_listens() {
        let mut config = listening_on("PLAINTEXT://127.0.0.1:0");
        let bound = bind(&mut config).unwrap();
        let address = (Ipv4Addr::LOCALHOST, config.listeners[0].bind_port);
        assert_eq!(TcpStream::connect(address).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let _listening = bound.listen().unwrap();
        TcpStream::connect(address).unwrap();
    }
}
