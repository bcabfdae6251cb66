//! Drives the [`Controller`] for as long as this node leads the quorum.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use kafka_protocol::ResponseError::{InvalidReplicationFactor, LeaderNotAvailable};
use openraft::errors::{ClientWriteError, ForwardReason, RaftError};
use openraft::{Instant as _, RaftMetrics, ReadPolicy, ServerState};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout, timeout_at};

use super::voter::Voter;
use super::{feature_levels, membership, status};
use crate::controller::{BrokerLevels, ConnectionId, Controller, Draft, Probe, restore};
use crate::ids::ClusterId;
use crate::metadata::{
    Delta, Endpoint, FeatureLevel, Heartbeat, Registration, Request, Response, VoterChange,
};
use crate::peer::control::Message;
use crate::quorum::broker::channel::REQUESTS_MAX;
use crate::quorum::raft::{Proposal, Types};
use crate::runtime::wall_clock_ms;
use crate::security::Warnings;

/// When it is full, brokers' connections are not read.
const INPUTS_MAX: usize = 4 * REQUESTS_MAX;
const NOTES_PER_TURN: usize = 32;
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// A leader that no majority has answered for this many election timeouts disconnects its brokers.
const ISOLATION_TIMEOUTS: u32 = 2;
/// How often the log names the nodes that hold the feature level back.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

pub(super) type Outbox = mpsc::Sender<Message>;

pub enum Input {
    Register(ConnectionId, Box<Registration>, FeatureLevel, Outbox),
    Heartbeat(ConnectionId, Heartbeat, FeatureLevel),
    Request { connection: ConnectionId, correlation: u64, request: Request, outbox: Outbox },
    Closed(ConnectionId),
    Refused(Probe),
}

pub(super) async fn run_when_elected(voter: &Arc<Voter>) -> Infallible {
    loop {
        voter.wait_for(|metrics| leads(voter, metrics)).await;
        let term = voter.inspect(|metrics| metrics.current_term);
        let deposed = async {
            while voter.inspect(|metrics| metrics.current_term == term && leads(voter, metrics)) {
                sleep(voter.config.election_timeout / 5).await;
            }
        };
        let reason = tokio::select! {
            Err(error) = serve_term(voter, term) => format!("{error:#}"),
            never = feature_levels::ask_members_until_latest(voter) => match never {},
            () = deposed => "a majority no longer follows it".to_owned(),
        };
        if voter.active_controller.send_replace(None).is_some() {
            tracing::info!("this node is no longer the active controller: {reason}");
        }
        sleep(RETRY_PAUSE).await;
    }
}

fn leads(voter: &Voter, metrics: &RaftMetrics<Types>) -> bool {
    let time_limit = ISOLATION_TIMEOUTS * voter.config.election_timeout;
    let is_alone = metrics.membership_config.voter_ids().eq([voter.member]);
    let is_followed = metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < time_limit);
    metrics.state == ServerState::Leader && (is_alone || is_followed)
}

async fn serve_term(voter: &Arc<Voter>, term: u64) -> Result<Infallible> {
    let (sender, mut inputs) = mpsc::channel(INPUTS_MAX);
    let mut active = ActiveController::start(voter, sender.clone()).await?;
    voter.active_controller.send_replace(Some(sender));
    tracing::info!("this node is the active controller, elected in term {term}");
    loop {
        let next_tick = active.controller.next_tick(&voter.image.borrow());
        let mut batch = Vec::new();
        let _ = timeout_at(next_tick.into(), inputs.recv_many(&mut batch, INPUTS_MAX)).await;
        active.process(batch).await?;
    }
}

/// The state that lasts for one term as the quorum's leader.
struct ActiveController<'a> {
    voter: &'a Arc<Voter>,
    controller: Controller,
    broker_levels: BrokerLevels,
    /// When the log last named the nodes that hold the feature level back.
    reminded_at: Instant,
    /// Its own queue, for the results of probes.
    inputs: mpsc::Sender<Input>,
    warnings: Warnings,
}

impl<'a> ActiveController<'a> {
    async fn start(voter: &'a Arc<Voter>, inputs: mpsc::Sender<Input>) -> Result<Self> {
        // An entry that changes nothing. Once it has been applied, so have all earlier entries.
        propose(voter, &Delta { base_version: u64::MAX, ..Delta::default() }).await?;
        if voter.image.borrow().cluster_id == ClusterId::default() {
            // So that a new cluster's first image has its level already.
            feature_levels::ask_members(voter).await;
        }
        let is_copy = voter.guard.is_copy();
        if is_copy {
            membership::forget_addresses(voter).await?;
        }
        let mut draft = Draft::new(voter.image.borrow().clone());
        let (seed, now_ms) = (uuid::Uuid::new_v4().as_u64_pair().1, wall_clock_ms());
        restore::skip_issued_producer_ids(&mut draft, now_ms);
        if is_copy {
            restore::resume_from_copy(&mut draft, now_ms);
        }
        let controller = Controller::new(voter.config.clone(), &mut draft, seed, Instant::now());
        let (broker_levels, warnings, reminded_at) =
            (BrokerLevels::default(), Warnings::default(), Instant::now());
        let mut active = Self { voter, controller, broker_levels, reminded_at, inputs, warnings };
        active.raise_feature_level(&mut draft, reminded_at);
        commit(voter, draft).await?;
        active.publish_settled();
        Ok(active)
    }

    /// Decides a batch of inputs on one draft, commits it, and only then answers them.
    async fn process(&mut self, batch: Vec<Input>) -> Result<()> {
        let (voter, now) = (self.voter, Instant::now());
        let mut draft = Draft::new(voter.image.borrow().clone());
        let decide = |input| self.decide(&mut draft, input, now);
        let answers: Vec<_> = batch.into_iter().filter_map(decide).collect();
        if voter.knows_every_address() {
            self.controller.note_controllers(&mut draft, voter.voter_addresses());
        }
        self.controller.add_default_replicas(&mut draft);
        for probe in self.controller.tick(&mut draft, now) {
            tokio::spawn(run_probe(probe, self.inputs.clone()));
        }
        self.raise_feature_level(&mut draft, now);
        self.publish_settled();
        let has_committed = commit(voter, draft).await?;
        self.publish_settled();
        if !has_committed && !answers.is_empty() {
            // A refusal is only true if no other controller has taken over.
            confirm_leadership(voter).await?;
        }
        for (outbox, answer) in answers {
            warn_of_missing_brokers(&self.warnings, &answer);
            // A broker that reads nothing loses its answers, and soon its connection.
            let _ = outbox.try_send(answer);
        }
        Ok(())
    }

    fn raise_feature_level(&mut self, draft: &mut Draft, now: Instant) {
        let controllers = feature_levels::of_controllers(self.voter);
        let behind = self.broker_levels.raise_feature_level(draft, controllers);
        if !behind.is_empty() && now > self.reminded_at + REMINDER_INTERVAL {
            self.reminded_at = now;
            tracing::info!(
                "the feature level stays at {} until nodes {:?} run this release or a later one",
                draft.image().feature_level,
                behind.iter().map(|node| node.0).collect::<Vec<_>>()
            );
        }
    }

    /// Tells the brokers whether any broker is suspected of having died.
    fn publish_settled(&self) {
        let is_settled = self.controller.is_settled(&self.voter.image.borrow(), Instant::now());
        let update = |told: &mut bool| std::mem::replace(told, is_settled) != is_settled;
        self.voter.is_settled.send_if_modified(update);
    }

    fn decide(
        &mut self,
        draft: &mut Draft,
        input: Input,
        now: Instant,
    ) -> Option<(Outbox, Message)> {
        let Self { voter, controller, broker_levels, .. } = self;
        match input {
            // The feature level has risen since the broker connected. Its connection is about to be closed.
            Input::Register(.., level, _) if level < draft.image().feature_level => {}
            Input::Register(connection, registration, _, outbox) => {
                let admission = controller.register(draft, connection, *registration, now);
                return Some((outbox, Message::RegisterAnswer(admission)));
            }
            Input::Request { connection, correlation, request, outbox } => {
                let response = match request {
                    _ if !controller.is_current(connection) => return None,
                    Request::DescribeQuorum => {
                        Response::DescribeQuorum(status::describe(voter, controller, now))
                    }
                    Request::ChangeVoter(change) => {
                        tokio::spawn(change_voter(voter.clone(), change, correlation, outbox));
                        return None;
                    }
                    request => controller.request(draft, request),
                };
                return Some((outbox, Message::Response(correlation, response)));
            }
            Input::Heartbeat(connection, beat, level) => {
                broker_levels.note(draft, beat.node, beat.epoch, level);
                controller.heartbeat(draft, connection, beat, now);
            }
            Input::Closed(connection) => controller.closed(connection, now),
            Input::Refused(probe) => controller.refused(draft, &probe),
        }
        None
    }
}

/// Clients mostly retry a refused automatic creation in silence, so only the log shows why.
fn warn_of_missing_brokers(warnings: &Warnings, answer: &Message) {
    let Message::Response(_, Response::CreateTopics(outcomes)) = answer else { return };
    let mut refusals = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    if let Some(refusal) =
        refusals.find(|it| matches!(it.error, LeaderNotAvailable | InvalidReplicationFactor))
    {
        let line = format_args!("a topic cannot be created: {}", refusal.message);
        warnings.warn("", Instant::now(), line);
    }
}

/// Runs as a task of its own, so that the controller goes on with its other work meanwhile.
async fn change_voter(voter: Arc<Voter>, change: VoterChange, correlation: u64, outbox: Outbox) {
    if let Some(outcome) = membership::change(&voter, change).await {
        let _ = outbox.try_send(Message::Response(correlation, Response::Outcomes(vec![outcome])));
    }
}

/// Returns whether there was anything to commit.
async fn commit(voter: &Voter, draft: Draft) -> Result<bool> {
    let Some((delta, notes)) = draft.finish() else { return Ok(false) };
    ensure!(propose(voter, &delta).await?, "another controller has changed the metadata");
    for (count, note) in (1..).zip(notes) {
        tracing::info!("{note}");
        // One dead broker can change thousands of partitions, and brokers wait for the image.
        if count % NOTES_PER_TURN == 0 {
            tokio::task::yield_now().await;
        }
    }
    Ok(true)
}

/// Returns whether the committed delta applied.
async fn propose(voter: &Voter, delta: &Delta) -> Result<bool> {
    let proposal = Proposal::of(delta);
    loop {
        match voter.raft.client_write(proposal.clone()).await {
            Ok(written) => return Ok(written.data),
            // Nothing was appended, and the followers may only be slow.
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(forward)))
                if forward.reason == ForwardReason::LeaseExpired => {}
            Err(error) => bail!("it cannot write to the metadata log: {error}"),
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn confirm_leadership(voter: &Voter) -> Result<()> {
    while voter.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.is_err() {
        ensure!(voter.raft.is_leader(), "another node was elected");
        sleep(RETRY_PAUSE).await;
    }
    Ok(())
}

async fn run_probe(probe: Probe, inputs: mpsc::Sender<Input>) {
    if timeout(PROBE_TIMEOUT, is_refused(&probe.endpoint)).await == Ok(true) {
        let _ = inputs.send(Input::Refused(probe)).await;
    }
}

/// Only a refusal shows that the host is up and the process gone.
async fn is_refused(endpoint: &Endpoint) -> bool {
    let addresses = lookup_host((endpoint.host.as_str(), endpoint.port)).await;
    let mut refused = false;
    for address in addresses.into_iter().flatten() {
        match TcpStream::connect(address).await {
            Ok(_) => return false,
            Err(error) => refused |= error.kind() == ErrorKind::ConnectionRefused,
        }
    }
    refused
}
