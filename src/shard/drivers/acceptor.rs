//! Accepts the connections of one listener, and deals them to the shards in turn.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::incoming::Incoming;
use crate::metadata::BrokerStatus;
use crate::runtime::{Listener as _, Runtime, RuntimeExt, TaskKind};
use crate::shard::connection::{CreationRate, Dealer};
use crate::shard::state::Shard;

/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// After this many, the shard's other work gets a turn.
const ACCEPTS_PER_TURN: usize = 64;

pub struct Acceptor<R: Runtime> {
    shard: Rc<Shard<R>>,
    name: Arc<str>,
    rate: CreationRate,
    /// All listeners share it.
    dealer: Rc<Dealer>,
}

impl<R: Runtime> Acceptor<R> {
    pub fn new(shard: Rc<Shard<R>>, name: String, dealer: Rc<Dealer>) -> Self {
        Self { shard, name: name.into(), rate: CreationRate::default(), dealer }
    }

    pub async fn run(self, mut listener: R::Listener) {
        let shard = &self.shard;
        shard
            .metadata
            .until(|image| image.status(shard.config.node_id) == Some(BrokerStatus::Active))
            .await;
        loop {
            for _ in 0..ACCEPTS_PER_TURN {
                match poll_fn(|cx| listener.poll_accept(cx)).await {
                    Ok((socket, peer)) => {
                        self.keep_to_rate().await;
                        self.deal(socket, peer);
                    }
                    Err(error) => self.pause(error).await,
                }
            }
            shard.runtime.next_turn().await;
        }
    }

    async fn keep_to_rate(&self) {
        let Self { shard, name, rate, .. } = self;
        let delay = shard.limits.creation_delay(name, rate);
        if !delay.is_zero() {
            let line = format_args!(
                "listener {name} delays new connections to keep to max.connection.creation.rate; \
                 raise it, or have clients reconnect less"
            );
            shard.warnings.warn("max.connection.creation.rate", line);
            shard.runtime.sleep(delay).await;
        }
    }

    fn deal(&self, socket: R::Socket, peer: SocketAddr) {
        let shard = &self.shard;
        let slot = match shard.limits.admit(peer.ip().to_canonical(), &self.name) {
            Ok(slot) => slot,
            Err(refusal) => {
                return shard.warnings.warn(refusal.limit, format_args!("{}", refusal.line));
            }
        };
        shard.share_out_descriptors();
        let placement = self.dealer.deal();
        let (name, acceptor) = (self.name.clone(), shard.index);
        shard.mail.post(placement.shard(), move |shard| {
            let incoming = Incoming::new(shard.clone(), &name, slot, acceptor);
            shard.spawn_as(TaskKind::Connection, incoming.serve(socket, peer, placement));
        });
    }

    async fn pause(&self, error: io::Error) {
        let Self { shard, name, .. } = self;
        let line = format_args!(
            "listener {name} cannot accept connections for now: {error}; check the limit on open \
             files (ulimit -n)"
        );
        shard.warnings.warn("accept", line);
        shard.mail.broadcast(|shard| shard.storage.store().close_segments());
        shard.runtime.sleep(ACCEPT_PAUSE).await;
    }
}
