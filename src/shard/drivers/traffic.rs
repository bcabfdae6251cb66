//! Collects what the connections have counted: every few seconds, and whenever someone asks.

use std::rc::Rc;
use std::time::Instant;

use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::connection::Connection;
use crate::shard::state::Shard;
use crate::shard::stats::{ErrorCounts, WINDOW};
use crate::wire::traffic::{Report, Table};

/// The clock is read after this many connections or topics.
const STEP_SLOTS: usize = 32;

/// The part of a shard's traffic that metrics show.
pub struct TrafficTotals {
    pub users: Table,
    pub topics: Table,
    pub errors: ErrorCounts,
}

pub async fn keep_collecting<R: Runtime>(shard: Rc<Shard<R>>) {
    let Shard { runtime, traffic, .. } = &*shard;
    loop {
        runtime.sleep(WINDOW).await;
        collect(&shard, |_, _| {}).await;
        traffic.begin_window(runtime.now());
        for_each_slot(runtime, traffic.topic_slots(), |slot, _| drop(traffic.topic_at(slot))).await;
    }
}

/// All of the shard's rows, in no order.
pub async fn traffic_report<R: Runtime>(shard: Rc<Shard<R>>) -> Report {
    let (mut connections, broker) = (rows_for(shard.connections.slots()), shard.config.node_id.0);
    let list = |it: &Connection, now| {
        let client = (&it.meter, &**it.auth.caller());
        let mut row = shard.traffic.connection_row(client, &it.listener, now);
        row.origin.broker = broker;
        connections.push(row);
    };
    collect(&shard, list).await;
    let (topics, connection_count) = (topics(&shard).await, connections.len());
    let rest = shard.traffic.report(shard.runtime.now());
    let mut report = Report { topics, connections, connection_count, ..rest };
    report.slow_requests.iter_mut().for_each(|it| it.origin.broker = broker);
    report
}

pub async fn traffic_totals<R: Runtime>(shard: Rc<Shard<R>>) -> TrafficTotals {
    collect(&shard, |_, _| {}).await;
    let (topics, traffic) = (topics(&shard).await, &shard.traffic);
    TrafficTotals { topics, users: traffic.users(shard.runtime.now()), errors: traffic.errors() }
}

async fn collect<R: Runtime>(shard: &Shard<R>, mut then: impl FnMut(&Connection, Instant)) {
    let visit = |slot, now| {
        if let Some(connection) = shard.connections.get(slot) {
            shard.traffic.collect((&connection.meter, &connection.auth.caller()));
            then(&connection, now);
        }
    };
    for_each_slot(&shard.runtime, shard.connections.slots(), visit).await;
}

async fn topics<R: Runtime>(shard: &Shard<R>) -> Table {
    let traffic = &shard.traffic;
    let mut table = Table { rows: rows_for(traffic.topic_slots()), ..Table::default() };
    let add = |slot, now| {
        table.rows.extend(traffic.topic_at(slot).map(|topic| traffic.topic_row(&topic, now)));
    };
    for_each_slot(&shard.runtime, traffic.topic_slots(), add).await;
    table
}

/// A list that grew would copy megabytes in one step.
fn rows_for<T>(slots: usize) -> Vec<T> {
    Vec::with_capacity(slots)
}

async fn for_each_slot(
    runtime: &impl Runtime,
    count: usize,
    mut visit: impl FnMut(usize, Instant),
) {
    let mut slots = 0..count;
    let step = |now| {
        slots.by_ref().take(STEP_SLOTS).for_each(|slot| visit(slot, now));
        !slots.is_empty()
    };
    runtime.in_slices(step).await;
    // Or its last slice and the caller's next work would be one step.
    if count > STEP_SLOTS {
        runtime.next_turn().await;
    }
}
