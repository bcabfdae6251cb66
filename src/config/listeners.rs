//! The addresses that a node listens on, and those that it advertises.

use std::net::{IpAddr, Ipv6Addr};

use super::key::items;
use super::node::Roles;
use super::security::{Protocol, SecurityValues};
use super::settings::Settings;
use super::voters::Voter;
use super::{Result, quoted, refuse};

const PLAINTEXT: &str = "PLAINTEXT";
const PROTOCOL_MAP: &str = "listener.security.protocol.map";
const LOOPBACK: &str = "127.0.0.1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// In upper case.
    pub name: String,
    /// Empty for every interface. An IPv6 address has no brackets.
    pub bind_host: String,
    pub bind_port: u16,
    pub advertised_host: String,
    pub advertised_port: u16,
    pub is_controller: bool,
}

/// One `NAME://host:port`.
struct Endpoint {
    name: String,
    host: String,
    port: u16,
}

/// `host:port`, with brackets around an IPv6 address.
pub fn host_and_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub(super) fn parse_address(address: &str) -> Option<(String, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => {
            let host = bracketed.strip_suffix(']')?;
            host.split('%').next()?.parse::<Ipv6Addr>().is_ok().then_some(host)?
        }
        None => is_name(host).then_some(host)?,
    };
    Some((host.into(), port.parse().ok()?))
}

fn is_name(text: &str) -> bool {
    text.len() <= 255 && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// Whether `host` stands for every interface, and so for none that others could connect to.
pub(super) fn is_wildcard(host: &str) -> bool {
    host.is_empty() || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_unspecified())
}

fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Works out the node's listeners. `own_voter` is its entry among the voters.
pub(super) fn resolve(
    settings: &Settings,
    roles: Roles,
    own_voter: Option<&Voter>,
) -> Result<Vec<Listener>> {
    let names = settings.text("controller.listener.names").unwrap_or_default();
    let controller_names: Vec<String> = items(names).map(str::to_uppercase).collect();
    let Some(first_controller) = controller_names.first() else {
        refuse!("controller.listener.names names no listener");
    };
    let mut bound = endpoints(settings, "listeners")?;
    add_defaults(&mut bound, settings, roles, first_controller, own_voter);
    let advertised = endpoints(settings, "advertised.listeners")?;

    // A broker has no controller listener, but connects to one.
    for name in bound.iter().map(|endpoint| &endpoint.name).chain([first_controller]) {
        protocol(settings, name, controller_names.contains(name))?;
    }
    for Endpoint { name, .. } in &advertised {
        if !bound.iter().any(|other| &other.name == name) && !controller_names.contains(name) {
            refuse!("advertised.listeners has {name}, but listeners does not; add or remove it");
        }
    }
    let mut listeners = Vec::new();
    for endpoint in bound {
        let voter = own_voter.filter(|_| &endpoint.name == first_controller);
        let is_controller = controller_names.contains(&endpoint.name);
        listeners.push(advertise(endpoint, is_controller, &advertised, voter)?);
    }
    check_roles(&listeners, roles, first_controller)?;
    check_distinct(&listeners)?;
    Ok(listeners)
}

fn endpoints(settings: &Settings, key: &str) -> Result<Vec<Endpoint>> {
    let mut endpoints: Vec<Endpoint> = Vec::new();
    for item in items(settings.text(key).unwrap_or_default()) {
        let parsed = item
            .split_once("://")
            .filter(|(name, _)| !name.is_empty() && is_name(name))
            .and_then(|(name, address)| Some((name.to_uppercase(), parse_address(address)?)));
        let Some((name, (host, port))) = parsed else {
            refuse!(
                "{key} has {}, expected NAME://host:port, such as PLAINTEXT://localhost:9092 or \
                 PLAINTEXT://[::1]:9092",
                quoted(item)
            );
        };
        if endpoints.iter().any(|other| other.name == name) {
            refuse!("{key} has two listeners named {name}; give each its own name");
        }
        endpoints.push(Endpoint { name, host, port });
    }
    Ok(endpoints)
}

fn add_defaults(
    bound: &mut Vec<Endpoint>,
    settings: &Settings,
    roles: Roles,
    controller_name: &str,
    own_voter: Option<&Voter>,
) {
    let unset = bound.is_empty();
    if unset && roles.broker {
        bound.push(Endpoint { name: PLAINTEXT.into(), host: LOOPBACK.into(), port: 9092 });
    }
    let is_set = |key| settings.explicit(key).is_some();
    let is_explicit = is_set("controller.listener.names")
        || is_set("controller.quorum.bootstrap.servers")
        || bound.iter().any(|endpoint| endpoint.name == controller_name);
    if roles.controller && (unset || !is_explicit) {
        // A user who sets only the client listener may be avoiding another node's ports, so the
        // controller then takes a free one.
        let alone = (LOOPBACK.into(), if unset { 9093 } else { 0 });
        let (host, port) = own_voter.map_or(alone, |voter| (voter.host.clone(), voter.port));
        bound.push(Endpoint { name: controller_name.into(), host, port });
    }
}

pub(super) fn protocol(settings: &Settings, name: &str, is_controller: bool) -> Result<Protocol> {
    match named_protocol(settings, name)?.or(is_controller.then(Protocol::default)) {
        Some(protocol) => Ok(protocol),
        None => refuse!("listener {name} has no protocol; add {name}:PLAINTEXT to {PROTOCOL_MAP}"),
    }
}

/// The protocol that the map gives a listener, or else the one that the listener is named after.
pub(super) fn named_protocol(settings: &Settings, name: &str) -> Result<Option<Protocol>> {
    let mut mapped = None;
    for item in items(settings.text(PROTOCOL_MAP).unwrap_or_default()) {
        let pair = item.split_once(':').and_then(|(listener, protocol)| {
            Some((listener.trim(), Protocol::named(&protocol.trim().to_uppercase())?))
        });
        let Some((listener, protocol)) = pair else {
            refuse!("{PROTOCOL_MAP} has {}, expected a pair such as NAME:PLAINTEXT", quoted(item));
        };
        if listener.eq_ignore_ascii_case(name) && mapped.replace(protocol).is_some() {
            refuse!("{PROTOCOL_MAP} lists {name} twice");
        }
    }
    Ok(mapped.or(Protocol::named(name)))
}

fn advertise(
    bound: Endpoint,
    is_controller: bool,
    advertised: &[Endpoint],
    voter: Option<&Voter>,
) -> Result<Listener> {
    let name = bound.name;
    let (host, port) = match (advertised.iter().find(|other| other.name == name), voter) {
        (Some(endpoint), _) => (endpoint.host.as_str(), endpoint.port),
        (None, Some(voter)) => (voter.host.as_str(), voter.port),
        // Kafka accepts a controller on 0.0.0.0 that advertises nothing.
        (None, None) if is_controller && is_wildcard(&bound.host) => ("", bound.port),
        (None, None) => (bound.host.as_str(), bound.port),
    };
    if !host.is_empty() && is_wildcard(host) {
        refuse!(
            "listener {name} would be advertised as {host}, which nobody can connect to; give this \
             machine's address in advertised.listeners, such as {name}://localhost:{port}"
        );
    }
    Ok(Listener {
        name,
        advertised_host: if host.is_empty() { machine_name() } else { host.into() },
        advertised_port: if port == 0 { bound.port } else { port },
        bind_host: bound.host,
        bind_port: bound.port,
        is_controller,
    })
}

fn check_roles(listeners: &[Listener], roles: Roles, first_controller: &str) -> Result<()> {
    for Listener { name, is_controller, .. } in listeners {
        if *is_controller && !roles.controller {
            refuse!(
                "listeners has the controller listener {name}, but process.roles lacks controller"
            );
        }
        if !is_controller && !roles.broker {
            refuse!("listeners has the client listener {name}, but process.roles lacks broker");
        }
    }
    if roles.controller && !listeners.iter().any(|listener| listener.name == first_controller) {
        refuse!(
            "a controller needs {first_controller} (of controller.listener.names) in listeners"
        );
    }
    if roles.broker && listeners.iter().all(|listener| listener.is_controller) {
        refuse!("a broker needs a listener for clients; add PLAINTEXT://host:port to listeners");
    }
    Ok(())
}

fn check_distinct(listeners: &[Listener]) -> Result<()> {
    for (index, a) in listeners.iter().enumerate() {
        let clash = listeners[..index].iter().find(|b| {
            let overlap =
                a.bind_host == b.bind_host || a.bind_host.is_empty() || b.bind_host.is_empty();
            overlap && a.bind_port == b.bind_port && a.bind_port != 0
        });
        if let Some(b) = clash {
            refuse!("listeners {} and {} share port {}; move one", b.name, a.name, a.bind_port);
        }
    }
    Ok(())
}

/// The name of the listener that followers connect to; empty on a node that is not a broker.
pub(super) fn inter_broker(
    settings: &Settings,
    security: &SecurityValues,
    listeners: &[Listener],
) -> Result<String> {
    let clients: Vec<&str> =
        listeners.iter().filter(|l| !l.is_controller).map(|l| l.name.as_str()).collect();
    let Some(&first) = clients.first() else { return Ok(String::new()) };
    let (by_name, by_protocol) = ("inter.broker.listener.name", "security.inter.broker.protocol");
    let chosen = settings.text(by_name).map(|name| (by_name, name.to_uppercase()));
    match chosen.or(security.all().word(by_protocol)?.map(|name| (by_protocol, name.into()))) {
        None => Ok(if clients.contains(&PLAINTEXT) { PLAINTEXT } else { first }.into()),
        Some((_, name)) if clients.contains(&name.as_str()) => Ok(name),
        Some((key, name)) => refuse!(
            "{key} is {}, expected one of the client listeners: {}",
            quoted(&name),
            clients.join(", ")
        ),
    }
}
