//! The controller listener. A connection's first message says what the caller wants.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_lite::FutureExt;
use futures_util::future::select_all;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::task::spawn_blocking;
use tokio::time::error::Elapsed;
use tokio::time::{sleep, timeout};

use super::active_controller::{Input, Outbox};
use super::voter::Voter;
use super::{bootstrap, fast_failover, feature_levels, membership};
use crate::controller::ConnectionId;
use crate::metadata::{Delta, FeatureLevel, TooOld};
use crate::peer::control::Message;
use crate::quorum::broker::channel::REQUESTS_MAX;
use crate::quorum::bulk;
use crate::quorum::connection::{Connection, Reader, Writer};
use crate::quorum::discovery::{Address, RETRY_PAUSE};
use crate::quorum::raft::{Answer, Call, MemberId, last_entry};
use crate::security::{LOGIN_TIME_MAX, ListenerSecurity, Warnings};

/// Per listener. Further callers wait in the kernel's backlog.
const CONNECTIONS_MAX: usize = 2048;
/// How many of those one IP address may hold before they have authenticated.
const UNAUTHENTICATED_MAX: usize = 128;
/// Frees the connections of hosts that vanished without closing them.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn serve(
    voter: &Arc<Voter>,
    listeners: Vec<std::net::TcpListener>,
) -> Result<Infallible> {
    ensure!(!listeners.is_empty(), "a controller needs a listener; set controller.listener.names");
    let accepted = AtomicU64::new(0);
    // They are in the order of the settings.
    let names = voter.config.listeners.iter().filter(|it| it.is_controller).map(|it| &it.name);
    let secured = names.map(|name| voter.discovery.security.listener(name));
    select_all(listeners.into_iter().zip(secured).map(|it| Box::pin(accept(voter, it, &accepted))))
        .await
        .0
}

async fn accept(
    voter: &Arc<Voter>,
    (listener, security): (std::net::TcpListener, &Arc<ListenerSecurity>),
    accepted: &AtomicU64,
) -> Result<Infallible> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let room = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    let warnings = Arc::new(Mutex::new(Warnings::default()));
    let mut unauthenticated = HashMap::<IpAddr, Arc<()>>::new();
    // They close when the voter stops.
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        let permit = room.clone().acquire_owned().await?;
        let Ok((stream, caller)) = listener.accept().await else {
            // Out of descriptors, or the caller gave up.
            sleep(RETRY_PAUSE).await;
            continue;
        };
        unauthenticated.retain(|_, slots| Arc::strong_count(slots) > 1);
        let slot = unauthenticated.entry(caller.ip()).or_default().clone();
        if security.authenticates && Arc::strong_count(&slot) > UNAUTHENTICATED_MAX + 1 {
            continue;
        }
        let id = ConnectionId(accepted.fetch_add(1, Ordering::Relaxed) + 1);
        let (voter, security, warnings) = (voter.clone(), security.clone(), warnings.clone());
        connections.spawn(async move {
            match serve_connection(&voter, (stream, &security), id, slot).await {
                Err(error) if !error.is::<std::io::Error>() && !error.is::<Elapsed>() => {
                    let line =
                        format_args!("closed {caller}'s connection to the controller: {error:#}");
                    warnings.lock().expect("its holders do not panic").warn(
                        "",
                        Instant::now(),
                        line,
                    );
                }
                _ => {}
            }
            drop(permit);
        });
    }
}

async fn serve_connection(
    voter: &Voter,
    (stream, security): (TcpStream, &ListenerSecurity),
    id: ConnectionId,
    unauthenticated_slot: Arc<()>,
) -> Result<()> {
    let grants = voter.image.borrow().grants.clone();
    let access = &voter.discovery.security.controllers;
    access.note_feature_level(voter.network.needed_level());
    let (mut connection, identity, opening) =
        timeout(LOGIN_TIME_MAX, Connection::accept(stream, (access, security), &grants)).await??;
    drop(unauthenticated_slot);
    let level = connection.reader.peer_level;
    match opening {
        Message::Identify => {
            let is_empty = !voter.raft.is_initialized().await?;
            let cluster = bootstrap::known_cluster(voter).await;
            let controllers =
                if voter.guard.is_copy() { Vec::new() } else { voter.voter_addresses() };
            let (member, log) = (voter.member.0, voter.summary());
            connection
                .writer
                .send(&Message::Identity { member, is_empty, cluster, controllers, log })
                .await
        }
        Message::OpenRaft { member, advertised } => {
            let is_own = MemberId(member) == voter.member;
            let knows_no_cluster = !voter.raft.is_initialized().await?;
            if MemberId(member).node() == voter.member.node()
                && (knows_no_cluster || (is_own && voter.guard.is_copy()))
            {
                voter.discovery.add_reported(advertised.iter().map(Address::of).collect());
            }
            // What is meant for this node's earlier log, or for another cluster, never reaches Raft.
            if !is_own {
                return Ok(());
            }
            let revoked = security.until_revoked(&identity, voter.image.clone());
            let Err(error) = revoked.or(serve_voter(voter, connection)).await;
            voter.raft_connection_closed.notify_one();
            Err(error)
        }
        Message::LeaderCheck(reason) => {
            connection.writer.send(&fast_failover::answer_leader_check(voter, reason).await).await
        }
        Message::Join { member, cluster, advertised, has_log } => {
            until_active(voter, &mut connection.reader).await?;
            if let Err(cause) = TooOld::check(voter.network.needed_level(), level) {
                let (cluster, refusal) = (voter.image.borrow().cluster_id, Some(cause.to_string()));
                let answer =
                    Message::JoinAnswer { cluster, refusal, is_waiting: false, version: 0 };
                connection.writer.send(&answer).await?;
                return Err(too_old(cause));
            }
            voter.levels.note(MemberId(member), level);
            let answer =
                membership::admit(voter, (MemberId(member), advertised), cluster, has_log).await;
            connection.writer.send(&answer.context("it cannot become a voter yet")?).await
        }
        Message::Follow => {
            let active_controller = until_active(voter, &mut connection.reader).await?;
            let image = voter.image.borrow().clone();
            if let Err(cause) = TooOld::check(image.feature_level, level) {
                // The refusal is logged even if the broker has hung up already.
                let _ = feature_levels::refuse_broker(connection, image.cluster_id, cause).await;
                return Err(too_old(cause));
            }
            let revoked = security.until_revoked(&identity, voter.image.clone());
            let outcome = revoked.or(serve_broker(voter, connection, id, &active_controller)).await;
            let _ = active_controller.send(Input::Closed(id)).await;
            outcome
        }
        _ => bail!("its first message opens no conversation"),
    }
}

fn too_old(TooOld { needed, supported }: TooOld) -> anyhow::Error {
    anyhow!(
        "its release reads feature levels up to {supported}, and the cluster is at level \
         {needed}; upgrade that node"
    )
}

async fn serve_voter(voter: &Voter, mut connection: Connection) -> Result<Infallible> {
    loop {
        connection.reader.await_frame(IDLE_TIMEOUT).await?;
        let request = connection.reader.frame().await?;
        TooOld::check(voter.network.needed_level(), connection.reader.peer_level)
            .map_err(too_old)?;
        connection.writer.send_frame(&answer_raft_call(voter, request).await?).await?;
    }
}

/// Serves one call from another voter.
async fn answer_raft_call(voter: &Voter, request: Bytes) -> Result<Bytes> {
    let (raft, guard) = (&voter.raft, &voter.guard);
    let call = bulk::run(request.len(), move || Call::decode(&request)).await?;
    if let Call::Canvass { request, .. } = &call {
        let members = raft.with_raft_state(|it| it.membership_state.effective().clone()).await?;
        let candidate = request.vote.leader_id.node_id;
        let is_new_voter = members.voter_ids().next().is_some()
            && members.voter_ids().all(|member| member.node() != candidate.node());
        guard.check_candidate(last_entry(request.last_log_id), is_new_voter).await?;
    }
    let answer = match call {
        Call::Append(request) => Answer::Append(raft.append_entries(request).await?),
        Call::Canvass { request, is_pre_vote: true } => {
            Answer::Canvass(raft.pre_vote(request).await?)
        }
        Call::Canvass { request, .. } => Answer::Canvass(raft.vote(request).await?),
        Call::Snapshot(vote, snapshot) => {
            Answer::Done(Some(raft.install_full_snapshot(vote, snapshot).await?.vote))
        }
        Call::HandOver(_) if !guard.is_open() => Answer::Done(None),
        Call::HandOver(request) => {
            // If it is declined, an ordinary election follows.
            let _ = raft.handle_transfer_leader(request).await?;
            Answer::Done(None)
        }
    };
    Ok(answer.encode())
}

/// Holds the caller until this node is the active controller.
async fn until_active(voter: &Voter, caller: &mut Reader) -> Result<mpsc::Sender<Input>> {
    let mut active_controller = voter.active_controller.subscribe();
    tokio::select! {
        active_controller = active_controller.wait_for(Option::is_some) => Ok(active_controller?.clone().expect("it was awaited")),
        spoken = timeout(IDLE_TIMEOUT, caller.frame()) => {
            spoken??;
            bail!("it spoke before it was answered")
        }
    }
}

async fn serve_broker(
    voter: &Voter,
    connection: Connection,
    id: ConnectionId,
    active_controller: &mpsc::Sender<Input>,
) -> Result<()> {
    let (outbox, answers) = mpsc::channel(2 * REQUESTS_MAX);
    let level = connection.reader.peer_level;
    tokio::select! {
        biased;
        () = active_controller.closed() => Ok(()),
        outcome = write_to_broker(voter, connection.writer, level, answers) => outcome,
        outcome = read_from_broker(connection.reader, id, active_controller, outbox) => outcome,
    }
}

async fn read_from_broker(
    mut reader: Reader,
    connection: ConnectionId,
    active_controller: &mpsc::Sender<Input>,
    outbox: Outbox,
) -> Result<()> {
    loop {
        let message = timeout(IDLE_TIMEOUT, reader.receive()).await??;
        if let Message::Heartbeat(_) | Message::Register(_) = message {
            // Answered here, so that a slow commit does not look like the controller's death.
            let _ = outbox.try_send(Message::HeartbeatAnswer);
        }
        let input = match message {
            Message::Heartbeat(beat) => Input::Heartbeat(connection, beat, reader.peer_level),
            Message::Register(new) => {
                Input::Register(connection, new.into(), reader.peer_level, outbox.clone())
            }
            Message::Request(correlation, request) => {
                Input::Request { connection, correlation, request, outbox: outbox.clone() }
            }
            _ => bail!("it sent a message that brokers do not send"),
        };
        if active_controller.send(input).await.is_err() {
            return Ok(());
        }
    }
}

/// Sends the image, then each change to it. An answer always follows the change that it reports.
/// A slow broker gets several changes as one, so nothing queues up for it.
async fn write_to_broker(
    voter: &Voter,
    mut writer: Writer,
    level: FeatureLevel,
    mut answers: mpsc::Receiver<Message>,
) -> Result<()> {
    let mut images = voter.image.clone();
    let mut sent = images.borrow_and_update().clone();
    TooOld::check(sent.feature_level, level).map_err(too_old)?;
    let session_timeout = voter.config.broker_session_timeout;
    let image = sent.clone();
    let welcome = move || Message::Welcome { session_timeout, snapshot: Delta::snapshot(&image) };
    let mut encoding = spawn_blocking(move || welcome().encode());
    loop {
        match timeout(KEEP_ALIVE_INTERVAL, &mut encoding).await {
            Ok(frame) => break writer.send_frame(&frame?).await?,
            // Without a keep-alive the broker would give up on metadata that is slow to encode.
            Err(_) if level > FeatureLevel::V1 => writer.send(&Message::HeartbeatAnswer).await?,
            Err(_) => {}
        }
    }
    let (mut statuses, mut told) = (voter.is_settled.subscribe(), None);
    statuses.mark_changed();
    loop {
        let answer = tokio::select! {
            Some(answer) = answers.recv() => Some(answer),
            Ok(()) = images.changed() => None,
            Ok(()) = statuses.changed() => None,
            else => return Ok(()),
        };
        // Read before the image, so that it never overtakes the change that settled it.
        let is_settled = *statuses.borrow_and_update();
        let latest = images.borrow_and_update().clone();
        if latest.version != sent.version {
            TooOld::check(latest.feature_level, level).map_err(too_old)?;
            writer.send(&Message::Changed(Delta::between(&sent, &latest))).await?;
            sent = latest;
        }
        if told.replace(is_settled) != Some(is_settled) {
            writer.send(&Message::FencingStatus { is_settled }).await?;
        }
        if let Some(answer) = answer {
            writer.send(&answer).await?;
        }
    }
}
