//! Carries out a plan, and waits until it is done.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::layout::{self, Layout, Move, Plan};
use super::throttle;
use crate::cli::{interrupt, tool};
use crate::client::Client;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long a move may be missing before it counts as cancelled, since a broker may hear of it
/// late.
const CANCELLED_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub struct ThrottleArgs {
    /// Limit what each broker sends, and receives, for the moves to this many bytes a second, such
    /// as 50M
    #[arg(long, value_name = "RATE", value_parser = throttle::parse_rate)]
    throttle: Option<u64>,
}

pub fn execute(client: &mut Client, plan: &mut Plan, throttle_args: &ThrottleArgs) -> Result<()> {
    if let Some(rate) = throttle_args.throttle {
        throttle::set(client, &plan.moves, rate)?;
    }
    let targets: Vec<_> = plan.moves.iter().map(|it| (&it.name, &it.to[..])).collect();
    let layout = client
        .partition_admin()
        .reassign(&targets)
        .map_err(Into::into)
        .and_then(|()| await_moves(client, &plan.moves))
        .context("moves that have begun go on, under any throttle; run this again to finish")?;
    if throttle_args.throttle.is_some() {
        let topics: BTreeSet<_> = layout.partitions.keys().map(|(topic, _)| &topic[..]).collect();
        throttle::lift(client, &Vec::from_iter(topics))?;
    }
    // Check the leaders only now, since a broker that restarted during the moves has lost its
    // leaderships.
    let is_misplaced = |name: &&_| {
        let state = layout.partitions.get(*name).map(|placed| &placed.state);
        state.is_some_and(|state| state.leader != state.replicas.first().copied())
    };
    let misplaced: Vec<_> = plan.elections.iter().filter(is_misplaced).collect();
    let elected = client.partition_admin().elect_preferred(&misplaced);
    elected.context("every replica has moved, but not every leader")?;
    plan.executed = true;
    Ok(())
}

fn await_moves(client: &mut Client, moves: &[Move]) -> Result<Layout> {
    let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes}, {eta} left  {msg}")?;
    let bar = ProgressBar::new(moves.iter().map(Move::bytes_to_copy).sum());
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    let (mut all_listed_at, mut reported_down) = (Instant::now(), BTreeSet::new());
    loop {
        let layout = Layout::read(client)?;
        let placed = |it: &Move| layout.partitions.get(&it.name);
        let is_pending = |it: &&Move| {
            placed(it).is_some_and(|now| now.ongoing.is_some() || now.state.replicas != it.to)
        };
        let pending: Vec<_> = moves.iter().filter(is_pending).collect();
        if pending.is_empty() {
            return Ok(layout);
        }
        match pending.iter().find(|it| placed(it).is_some_and(|now| now.target() != it.to)) {
            None => all_listed_at = Instant::now(),
            Some(Move { name: (topic, index), .. })
                if all_listed_at.elapsed() > CANCELLED_AFTER =>
            {
                bail!("the move of {topic}-{index} was cancelled or changed by someone else")
            }
            Some(_) => {}
        }
        let awaited: BTreeSet<_> = pending.iter().flat_map(|it| it.to.iter().copied()).collect();
        let running = layout.goal().open;
        for down in awaited.difference(&running).filter(|&&id| reported_down.insert(id)) {
            bar.suspend(|| tool::note(format!("broker {down} is down, and moves may wait for it")));
        }
        let left = bytes_left(client, &pending, &running);
        bar.set_position(bar.length().unwrap_or(0).saturating_sub(left));
        bar.set_message(format!("{} of {} partitions", moves.len() - pending.len(), moves.len()));
        thread::sleep(POLL_INTERVAL);
        interrupt::check()?;
    }
}

fn bytes_left(client: &mut Client, pending: &[&Move], running: &BTreeSet<i32>) -> u64 {
    let new_replicas: BTreeSet<_> = pending.iter().flat_map(|it| it.new_replicas()).collect();
    let sizes = layout::sizes(client, new_replicas.intersection(running).copied());
    let left = |it: &Move, id| {
        let copied = sizes.get(&id).and_then(|of_broker| of_broker.get(&it.name));
        it.bytes.saturating_sub(copied.copied().unwrap_or(0))
    };
    pending.iter().flat_map(|it| it.new_replicas().map(|id| left(it, id))).sum()
}
