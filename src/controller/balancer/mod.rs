//! The balancer: makes plans from the brokers' reports, and carries them out.
//!
//! ```text
//! review:   each interval, it samples the loads and checks on its moves
//! plan:     at once for lost replicas and for a disk that has become full; else after a quiet time
//! advance:  after each change to the metadata, it begins the steps that there is room for
//! ```
//!
//! Only its reassignments are in the metadata. A new controller finds them there, lets them finish,
//! and then plans afresh from its own samples.

mod execution;
mod history;
mod loads;
mod outages;
mod survey;

use std::sync::Arc;
use std::time::Instant;

use self::execution::{Execution, OwnMove, Step};
use self::history::History;
use self::loads::Loads;
use self::outages::Outages;
use self::survey::Survey;
use super::Draft;
use crate::balance::{self, Goal, Scope};
use crate::config::{BalancerConfig, NodeConfig};
use crate::ids::{BrokerEpoch, NodeId, PartitionId};
use crate::metadata::{BalancerStatus, Image, LoadReport, MoveReason, Response};

// These are counted in intervals.
/// A report is of no use once it is this old.
const REPORT_AGE_MAX: u32 = 3;
/// How long nothing must have happened before a plan, so that the reports show the last one's effect.
const QUIET_TIME: u32 = 6;
/// How long a move's new replica may be out of service before the move is called off.
const TAKER_ABSENCE_MAX: u32 = 6;
/// How long a partition that has moved is not moved back.
const RESTRAINT_TIME: u32 = 180;

/// A longer plan would be out of date before its end.
const STEPS_MAX: usize = 100;
/// Planning holds the control thread for about its steps times the partitions, so a plan for over
/// 10,000 partitions is shorter.
const EFFORT_MAX: usize = 1_000_000;
const MOVES_LISTED: usize = 100;

const MEASURING: &str = "measuring the load";
const BALANCED: &str = "no move would help";
const STRANDED: &str = "some lost replicas cannot be replaced: their partitions have no leader, or \
                        no other broker has room";
const STILL_FULL: &str = "a disk is nearly full, and no move would relieve it";

pub(super) struct Balancer {
    node: Arc<NodeConfig>,
    config: BalancerConfig,
    /// The version of the image that `config` and the last steps were decided on.
    version: Option<u64>,
    now: Instant,
    reviewed_at: Option<Instant>,
    /// Since when no broker has come or gone, nothing has moved, and no plan has been made.
    quiet_since: Instant,
    /// How many outages had lasted long when a plan last found nothing to do about them.
    outages_planned: usize,
    /// How many of the disks that are over the limit a plan has seen.
    full_disks_planned: usize,
    /// What it waits for while it has nothing to do.
    idle_state: String,
    loads: Loads,
    outages: Outages,
    history: History,
    execution: Execution,
}

impl Balancer {
    pub fn new(node: Arc<NodeConfig>, now: Instant) -> Self {
        Self {
            config: BalancerConfig::of(&node.settings, None),
            node,
            version: None,
            now,
            reviewed_at: None,
            quiet_since: now,
            outages_planned: 0,
            full_disks_planned: 0,
            idle_state: MEASURING.into(),
            loads: Loads::default(),
            outages: Outages::default(),
            history: History::default(),
            execution: Execution::default(),
        }
    }

    pub fn note_report(
        &mut self,
        image: &Image,
        broker: (NodeId, BrokerEpoch),
        report: LoadReport,
    ) -> Response {
        if self.config.is_enabled && image.is_active(broker.0) {
            self.loads.note(broker, report, self.now);
        }
        let directory_moves = self.execution.take_orders(broker.0);
        Response::ReportLoad { status: self.status(image), directory_moves }
    }

    /// An operator has chosen where the partition goes, so for a while only a repair moves it.
    pub fn leave_alone(&mut self, draft: &Draft, id: PartitionId) {
        if self.config.is_enabled && draft.image().partition(id).is_some() {
            self.history.note_operators_move(id, self.now);
            self.execution.abandon();
            self.quiet_since = self.now;
        }
    }

    pub fn tick(&mut self, draft: &mut Draft, now: Instant) {
        self.now = now;
        let is_changed = self.version.replace(draft.image().version) != Some(draft.image().version);
        if is_changed {
            self.follow(draft);
        }
        if !self.config.is_enabled {
            return;
        }
        let is_due = self.reviewed_at.is_none_or(|at| at + self.config.interval <= now);
        if is_due {
            self.reviewed_at = Some(now);
            self.review(draft);
        }
        if (is_due || is_changed) && !self.execution.waiting.is_empty() {
            self.execution.advance(draft, (&self.config, &self.loads, &mut self.history), now);
        }
    }

    fn follow(&mut self, draft: &mut Draft) {
        let old = std::mem::replace(&mut self.config, draft.image().balancer(&self.node));
        if self.outages.follow_brokers(draft.image(), self.now) || old != self.config {
            self.execution.abandon();
            (self.quiet_since, self.outages_planned) = (self.now, 0);
            self.idle_state = MEASURING.into();
        }
        if !self.config.is_enabled {
            self.loads = Loads::default();
            for own in self.execution.own_moves(draft.image()) {
                own.call_off(draft, "the balancer is switched off");
            }
        }
    }

    fn review(&mut self, draft: &mut Draft) {
        let (now, interval) = (self.now, self.config.interval);
        self.history.forget(|since| since + interval * RESTRAINT_TIME <= now);
        self.outages.follow_replicas(draft.image(), now);
        let sampled = self.loads.sample(draft.image(), |at| now <= at + interval * REPORT_AGE_MAX);
        let is_moving = self.watch_moves(draft);
        self.full_disks_planned = self.full_disks_planned.min(self.full_disks(draft.image()));
        if is_moving || !self.execution.waiting.is_empty() {
            self.quiet_since = now;
            self.idle_state = MEASURING.into();
        }
        match sampled {
            Ok(()) => self.plan_if_due(draft.image()),
            Err(node) => self.idle_state = format!("waiting for broker {node} to report its load"),
        }
    }

    /// Calls off the moves that cannot end well. Returns whether anything is moving.
    fn watch_moves(&mut self, draft: &mut Draft) -> bool {
        let (own_moves, now) = (self.execution.own_moves(draft.image()), self.now);
        let absence = self.config.interval * TAKER_ABSENCE_MAX;
        for own in &own_moves {
            let isr = &draft.image().partition(own.id).expect("it was just listed").isr;
            let copying = own.new_replicas().filter(|node| !isr.contains(node));
            let obstacles = copying.filter_map(|node| {
                let is_out = self.outages.lasting((own.id, node), absence, now).is_some();
                let (disks, full) = self.count_disks(node);
                (is_out.then(|| format!("the replica on broker {node} is out of service"))).or_else(
                    || {
                        (disks > 0 && full == disks)
                            .then(|| format!("broker {node} is nearly full"))
                    },
                )
            });
            match obstacles.last() {
                Some(why) => own.call_off(draft, &why),
                None => {
                    own.allow_for(draft, self.loads.of(own.id).map_or(0, |it| it.latest.write_rate))
                }
            }
        }
        let mut brokers = draft.image().brokers.keys();
        !own_moves.is_empty() || brokers.any(|&it| self.execution.has_disk_moves(it, &self.loads))
    }

    /// How many working disks the broker has reported, and how many of them are over the limit.
    fn count_disks(&self, node: NodeId) -> (usize, usize) {
        let disks = self.loads.report_of(node).into_iter().flat_map(|report| &report.directories);
        let fills = disks.filter_map(|disk| disk.fill_with(0));
        let limit = self.config.tolerances.fill_max();
        (fills.clone().count(), fills.filter(|&fill| fill > limit).count())
    }

    fn full_disks(&self, image: &Image) -> usize {
        image.brokers.keys().map(|&node| self.count_disks(node).1).sum()
    }

    /// Whether a disk has passed the limit since the last plan. While one is being relieved, the
    /// reports do not show what is about to be freed.
    fn has_new_full_disk(&mut self, image: &Image) -> bool {
        let is_relief = |own: &OwnMove| own.automatic.reason == MoveReason::DiskFull;
        self.full_disks(image) > self.full_disks_planned
            && !self.execution.own_moves(image).iter().any(is_relief)
    }

    fn plan_if_due(&mut self, image: &Image) {
        let has_new_full_disk = self.has_new_full_disk(image);
        let (config, now) = (&self.config, self.now);
        let Self { loads, outages, history, .. } = &*self;
        let survey = Survey { image, config, loads, outages, history, now };
        let lasting = outages.count_lasting(config.dead_broker_timeout, now);
        let is_repairing = self.execution.waiting.iter().any(|step| step.reason.is_repair());
        let is_quiet =
            self.quiet_since + config.interval * QUIET_TIME <= now && loads.samples() >= QUIET_TIME;
        let unrest = is_quiet.then(|| survey.unrest()).flatten();
        let scope = match unrest {
            None if is_quiet => Scope::Everything,
            Some(_) => Scope::FullDisks,
            None if is_repairing => return,
            None if has_new_full_disk => Scope::FullDisks,
            None if lasting != self.outages_planned => Scope::UnwantedReplicas,
            None => return,
        };
        let (cluster, ids) = survey.cluster();
        let goal = Goal {
            scope,
            replication_factor: None,
            evens_leaders: self.node.auto_leader_rebalance,
            is_attended: false,
            tolerances: config.tolerances,
            steps_max: (EFFORT_MAX / ids.len().max(1)).clamp(1, STEPS_MAX),
        };
        let steps = balance::plan(&cluster, &goal).into_iter();
        let steps =
            steps.map(|it| Step { id: ids[it.partition], change: it.change, reason: it.reason });
        self.execution.waiting = steps.collect();
        self.quiet_since = now;
        if scope >= Scope::FullDisks {
            self.full_disks_planned = self.full_disks(image);
        }
        if self.execution.waiting.is_empty() {
            self.outages_planned = lasting;
            let is_stranded = cluster.partitions.iter().any(|it| !it.unwanted.is_empty());
            self.idle_state = match unrest {
                _ if is_stranded => STRANDED.into(),
                _ if self.full_disks_planned > 0 => STILL_FULL.into(),
                Some(why) => format!("waiting, because {why}"),
                None if is_quiet => BALANCED.into(),
                None => MEASURING.into(),
            };
        }
    }

    fn status(&mut self, image: &Image) -> BalancerStatus {
        let (own_moves, waiting) = (self.execution.own_moves(image), self.execution.waiting.len());
        let has_disk_moves = |&node| self.execution.has_disk_moves(node, &self.loads);
        let state = match own_moves.len() + waiting {
            _ if !self.config.is_enabled => "off on the active controller".into(),
            0 if image.brokers.keys().any(has_disk_moves) => "replicas move between disks".into(),
            0 => self.idle_state.clone(),
            _ => format!("{} move(s) under way, {waiting} waiting", own_moves.len()),
        };
        BalancerStatus {
            state,
            moving: own_moves.iter().take(MOVES_LISTED).map(|it| it.describe(image)).collect(),
            waiting: waiting as u32,
            recent: self.history.lines.iter().cloned().collect(),
            begun: self.history.begun.clone(),
        }
    }
}
