//! The limits on client connections.

use std::collections::BTreeMap;

use super::key::items;
use super::security::SecurityValues;
use super::{Listener, Result, Settings, quoted, refuse, table};

const COUNT: &str = "max.connections";
const RATE: &str = "max.connection.creation.rate";
const PER_ADDRESS: &str = "max.connections.per.ip";
const OVERRIDES: &str = "max.connections.per.ip.overrides";
/// A listener may set these limits for itself, in addition to the node's.
pub(super) const LISTENER_LIMITS: [&str; 2] = [COUNT, RATE];

#[derive(Clone, Debug, PartialEq)]
pub struct ConnectionLimits {
    pub node: ConnectionLimit,
    /// For every client listener.
    pub listeners: BTreeMap<String, ConnectionLimit>,
    pub per_address: usize,
    /// Per-address limits by host. Host names are replaced by addresses once the node has bound its
    /// listeners.
    pub overrides: BTreeMap<String, usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConnectionLimit {
    pub count: usize,
    pub per_second: Option<u32>,
}

impl ConnectionLimit {
    fn new([count, rate]: [u32; 2]) -> Self {
        Self { count: count as usize, per_second: (rate < i32::MAX as u32).then_some(rate) }
    }
}

impl ConnectionLimits {
    pub(super) fn of(
        settings: &Settings,
        values: &SecurityValues,
        listeners: &[Listener],
    ) -> Result<Self> {
        let mut limits = Self {
            node: ConnectionLimit::new(LISTENER_LIMITS.map(|key| settings.get(key))),
            listeners: BTreeMap::new(),
            per_address: settings.get(PER_ADDRESS),
            overrides: overrides(settings)?,
        };
        if limits.per_address == 0 && limits.overrides.is_empty() {
            refuse!("{PER_ADDRESS} is 0, so {OVERRIDES} must name who may connect");
        }
        for listener in listeners {
            let [count, rate] = LISTENER_LIMITS.map(|key| own_limit(values, listener, key));
            limits.listeners.insert(listener.name.clone(), ConnectionLimit::new([count?, rate?]));
        }
        Ok(limits)
    }
}

fn own_limit(values: &SecurityValues, listener: &Listener, key: &str) -> Result<u32> {
    let Some(entry) = values.listener(&listener.name).own(key) else { return Ok(i32::MAX as u32) };
    let (kind, place) = (table::broker_key(key).expect("it is in the table").kind, &entry.place);
    let Some(limit) = kind.canonical(&entry.value).and_then(|limit| limit.parse().ok()) else {
        refuse!("{place}: {key} is {}, expected {}", quoted(&entry.value), kind.expectation());
    };
    if listener.is_controller && limit < i32::MAX as u32 {
        refuse!(
            "{place}: {key} limits clients, and {} serves only nodes; remove it",
            listener.name
        );
    }
    Ok(limit)
}

fn overrides(settings: &Settings) -> Result<BTreeMap<String, usize>> {
    let parse = |item: &str| {
        let (host, count) = item.rsplit_once(':')?;
        let host = host.trim().trim_start_matches('[').trim_end_matches(']');
        Some((host.to_owned(), count.trim().parse().ok()?)).filter(|_| !host.is_empty())
    };
    let check = |item| match parse(item) {
        Some(pair) => Ok(pair),
        None => refuse!("{OVERRIDES} has {}, expected host:count", quoted(item)),
    };
    items(settings.text(OVERRIDES).unwrap_or_default()).map(check).collect()
}
