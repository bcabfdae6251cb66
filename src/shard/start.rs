//! Builds a shard and spawns its standing tasks.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use super::connection::Dealer;
use super::drivers::acceptor::Acceptor;
use super::drivers::cleaner::Cleaner;
use super::drivers::coordinator_host::ShardHost;
use super::drivers::effects::{EffectRunner, propose_isr_changes};
use super::drivers::load_reporter::keep_measuring;
use super::drivers::transactions::markers::keep_delivering;
use super::drivers::{moves, ticker};
use super::mail::Recipient;
use super::state::{Setup, Shard};
use crate::runtime::{Runtime, TaskKind};

/// The caller must then await [`Shard::run`]. A shard that has `listeners` deals their connections
/// to all shards.
pub fn start<R: Runtime>(
    runtime: R,
    setup: Setup<R>,
    listeners: Vec<(String, R::Listener)>,
) -> Rc<Shard<R>> {
    let (shard, handler) = Shard::new(runtime, setup);
    shard.spawn_as(TaskKind::Mail, read_mail(shard.clone()));
    shard.spawn_as(TaskKind::Mail, send_mail(shard.clone()));
    shard.spawn_as(TaskKind::Replication, EffectRunner::new(shard.clone(), handler).run());
    shard.spawn_as(TaskKind::Replication, propose_isr_changes(shard.clone()));
    shard.spawn_as(TaskKind::Coordinator, ShardHost::new(&shard).follow_images());
    shard.spawn_as(TaskKind::Coordinator, keep_delivering(shard.clone()));
    TaskKind::Tick.scope(|| ticker::spawn(&shard));
    shard.spawn_as(TaskKind::Tick, keep_measuring(shard.clone()));
    TaskKind::Cleanup.scope(|| Cleaner::spawn(&shard));
    TaskKind::Cleanup.scope(|| moves::spawn(&shard));
    let dealer = Rc::new(Dealer::new(shard.shard_count()));
    for (name, listener) in listeners {
        let acceptor = Acceptor::new(shard.clone(), name, dealer.clone());
        shard.spawn_as(TaskKind::Connection, acceptor.run(listener));
    }
    shard
}

async fn send_mail<R: Runtime>(shard: Rc<Shard<R>>) {
    shard.mail.keep_sending().await;
}

async fn read_mail<R: Runtime>(shard: Rc<Shard<R>>) {
    poll_fn(|cx| {
        for message in shard.mail.receive(cx) {
            message(&shard);
            shard.after_message();
        }
        Poll::Pending
    })
    .await
}
