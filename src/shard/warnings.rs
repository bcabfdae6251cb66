//! Warnings about clients, limited in rate because a client can cause them at will.

use std::cell::Cell;
use std::fmt::Arguments;
use std::net::SocketAddr;
use std::time::Instant;

use crate::security::Warnings;

pub struct ClientWarnings {
    warnings: Warnings,
    last_tick: Cell<Instant>,
}

impl ClientWarnings {
    pub(super) fn new(now: Instant) -> Self {
        Self { warnings: Warnings::default(), last_tick: Cell::new(now) }
    }

    pub(super) fn tick(&self, now: Instant) {
        self.last_tick.set(now);
    }

    /// Each `kind` has its own allowance of lines. `line` names the cause and the remedy.
    #[cold]
    pub fn warn(&self, kind: &'static str, line: Arguments<'_>) {
        self.warnings.warn(kind, self.last_tick.get(), line);
    }

    pub fn login_failed(&self, listener: &str, peer: Option<SocketAddr>, why: Arguments<'_>) {
        let peer = peer.map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        let peer = peer.map(|peer| peer.to_string()).unwrap_or_default();
        let line = format_args!("authentication failed for {peer} on listener {listener}: {why}");
        self.warn("login", line);
    }
}
