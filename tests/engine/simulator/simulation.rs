//! One seed's run: whatever is due next takes a step, and the clock jumps there.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::admin::administer;
use super::consumer_group::ConsumerGroup;
use super::counts::{Counts, Event};
use super::faults::Faults;
use super::host::{Host, Turn};
use super::member::Member;
use super::share_group::ShareGroup;
use super::transactor::Transactor;
use super::world::World;
use super::{ensure, multi_consumer, multi_producer, trace};

/// Many times what any run needs, so that tasks which wake each other for ever fail it.
const STEPS_MAX: usize = 3_000_000;

pub struct Simulation {
    pub world: Rc<World>,
    pub hosts: Vec<Host>,
    pub faults: Faults,
    steps: usize,
}

/// The run's counts, or the invariant that it broke.
pub fn simulate(seed: u64) -> Result<Counts, String> {
    let mut simulation = Simulation::new(World::new(seed));
    let outcome = catch_unwind(AssertUnwindSafe(|| simulation.run()));
    trace::take_failures();
    let (world, steps) = (simulation.world.clone(), simulation.steps);
    simulation.stop();
    world.counts.borrow_mut().add(Event::Steps, steps);
    outcome.map(|()| world.counts.take()).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        format!("{text} (at {:.6} s)", world.clock.elapsed().as_secs_f64())
    })
}

impl Simulation {
    pub fn new(world: World) -> Self {
        let world = Rc::new(world);
        let hosts = world.nodes.iter().map(|&node| Host::new(&world, node)).collect();
        Self { hosts, faults: Faults::new(&world), world, steps: 0 }
    }

    /// Tasks and pending operations refer to what holds them, and would never be freed.
    pub fn stop(&mut self) {
        self.hosts.iter_mut().for_each(|host| host.kill(Duration::ZERO));
        self.world.executor.kill();
        self.world.tcp.clear_taps();
    }

    fn run(&mut self) {
        let world = self.world.clone();
        trace::stamp(world.clock.now(), None);
        tracing::info!(
            "{} nodes; session {:?}, lag {:?}, {} bytes of memory",
            world.nodes.len(),
            world.config.broker_session_timeout,
            world.config.replica_lag_time_max,
            world.config.shard_memory_bytes,
        );
        if world.has_faults() {
            world.network.delay_rate.set(world.among(&[0.0, 0.002, 0.01]));
        }
        world.elect_controller(Duration::ZERO);
        world.executor.spawn(administer(world.clone()));
        for (group, joins) in [("joined", true), ("joined", true), ("manual", false)] {
            let member = Member::new(world.clone(), group, joins);
            world.start_client(format!("a member of group {group}"), member.run());
        }
        ConsumerGroup::start(&world);
        ShareGroup::start(&world);
        for name in ["first", "second"].into_iter().take(world.among(&[0, 1, 2, 2])) {
            world.start_client(
                format!("the {name} transactor"),
                Transactor::run(world.clone(), name),
            );
        }
        world.executor.spawn(multi_producer::run(world.clone()));
        world.start_client(
            "the consumer of many partitions".into(),
            multi_consumer::run(world.clone()),
        );

        let end = world.clock.now() + world.millis(3000..6000);
        while world.next_fault.get() < end {
            self.run_until(|| world.next_fault.get());
            let waiting = self.shards().into_iter().map(|it| it.memory.total_waiting());
            world.counts.borrow_mut().add(Event::WaitsForMemory, waiting.sum());
            self.strike_at_random();
        }
        self.run_until(|| end);
        tracing::info!("no more faults");
        world.faults_are_over.set(true);
        world.network.delay_rate.set(0.0);
        self.heal();
    }

    pub fn run_until(&mut self, deadline: impl Fn() -> Instant) {
        while self.step(deadline()) {
            self.steps += 1;
            ensure!(self.steps < STEPS_MAX, "the cluster comes to rest", "{STEPS_MAX} steps");
        }
    }

    /// False once the clock has reached `deadline`.
    fn step(&mut self, deadline: Instant) -> bool {
        let (clock, now) = (&self.world.clock, self.world.clock.now());
        trace::stamp(now, None);
        if self.world.executor.is_ready() {
            return self.world.executor.step();
        }
        if let Some((_, links)) = self.faults.cuts.pop_if(|(until, _)| *until <= now) {
            self.world.network.mend(&links);
        }
        let mending = self.faults.cuts.last().map(|(until, _)| *until);
        let mut due = mending.into_iter().chain(clock.next_alarm()).fold(deadline, Instant::min);
        let mut next = None;
        for (index, host) in self.hosts.iter_mut().enumerate() {
            if let Some((at, turn)) = host.next_turn(now).filter(|(at, _)| *at < due) {
                (due, next) = (at, Some((index, turn)));
            }
        }
        clock.advance_to(due);
        let Some((index, turn)) = next else { return due < deadline };
        trace::stamp(due, Some(self.hosts[index].node));
        let began = self.hosts[index].take_turn(turn);
        self.world.tcp.run_taps();
        if self.world.has_faults() {
            began.into_iter().for_each(|activity| self.consider_aiming(index, activity));
            self.advance_aimed_fault(index, matches!(turn, Turn::Disk));
        }
        true
    }
}
