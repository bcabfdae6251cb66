//! Carries out a plan, and waits until it is done.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::layout::{self, Layout};
use super::plan::{LocalMove, Move, Plan};
use super::throttle;
use crate::cli::{interrupt, tool};
use crate::client::Client;
use crate::client::replicas::{Directory, StoredReplica};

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
    move_between_directories(client, &plan.directory_moves, throttle_args.throttle)
        .context("moves between disks that have begun go on; run this again to finish")?;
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
    change_lanes(client, &plan.lane_moves).context("not every partition has changed its shard")?;
    plan.executed = true;
    Ok(())
}

fn move_between_directories(
    client: &mut Client,
    moves: &[LocalMove<String>],
    rate: Option<u64>,
) -> Result<()> {
    let rate = rate.filter(|_| !moves.is_empty());
    if rate.is_some() {
        throttle::set_between_disks(client, rate)?;
    }
    for it in moves {
        client.replica_admin().move_to_directories(it.broker, &[(&it.name(), &it.to)])?;
    }
    await_local(client, moves, |to, directory, _| directory.path == *to)?;
    rate.map_or(Ok(()), |_| throttle::set_between_disks(client, None))
}

fn change_lanes(client: &mut Client, moves: &[LocalMove<u32>]) -> Result<()> {
    let names: Vec<_> = moves.iter().map(LocalMove::name).collect();
    let lanes: Vec<_> = names.iter().zip(moves.iter().map(|it| it.to)).collect();
    client.replica_admin().change_lanes(&lanes)?;
    await_local(client, moves, |&to, _, replica| replica.lane == Some(to))
}

/// Waits until each replica has arrived, or its broker no longer has it.
fn await_local<Place>(
    client: &mut Client,
    moves: &[LocalMove<Place>],
    has_arrived: impl Fn(&Place, &Directory, &StoredReplica) -> bool,
) -> Result<()> {
    for broker in BTreeSet::from_iter(moves.iter().map(|it| it.broker)) {
        let own = moves.iter().filter(|it| it.broker == broker);
        let targets: BTreeMap<_, _> = own.map(|it| (it.name(), &it.to)).collect();
        let mut copying_at = Instant::now();
        loop {
            let described = client.replica_admin().describe(broker)?;
            let mut pending = described.replicas().filter(|(directory, replica)| {
                let target = targets.get(&replica.partition);
                target.is_some_and(|to| replica.is_future || !has_arrived(to, directory, replica))
            });
            let Some((_, StoredReplica { partition: (topic, index), .. })) = pending.next() else {
                break;
            };
            if described.replicas().any(|(_, replica)| replica.is_future) {
                copying_at = Instant::now();
            } else if copying_at.elapsed() > CANCELLED_AFTER {
                bail!("the move of {topic}-{index} on broker {broker} has failed or was cancelled");
            }
            thread::sleep(POLL_INTERVAL);
            interrupt::check()?;
        }
    }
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
        let running = layout.running();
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
