//! Raft's calls between voters, one at a time on each connection.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use flatbuffers::{UnionWIPOffset, WIPOffset};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{AnyError, EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use tokio::time::{Instant, timeout, timeout_at};

use super::codec::{
    read_entry, read_log_id, read_snapshot, read_vote, write_entry, write_log_id, write_snapshot,
    write_vote,
};
use super::{Allegiance, MemberId, Raft, Snapshot, Types, Vote};
use crate::peer::control::Message;
use crate::peer::flat::{self, Builder, body, tables};
use crate::peer::generated::raft_generated as fb;
use crate::quorum::connection::Connection;
use crate::quorum::voters::Voters;

/// openraft suggests one heartbeat interval, which a sync on a busy disk often exceeds.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const UNREACHABLE_PAUSE: Duration = Duration::from_millis(200);

pub(in crate::quorum) struct Network(pub Arc<Voters>);

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, target: MemberId, _: &EmptyNode) -> Client {
        Client { voters: self.0.clone(), target, connection: None, unanswered: None }
    }
}

pub(in crate::quorum) struct Client {
    voters: Arc<Voters>,
    target: MemberId,
    /// Only between calls, so that a cancelled call's answer is never read as the next one's.
    connection: Option<Connection>,
    /// The connection of a call that was sent, and until when its answer is awaited.
    unanswered: Option<(Connection, Instant)>,
}

impl Client {
    async fn call<T>(
        &mut self,
        request: Bytes,
        patience: Duration,
        read: impl FnOnce(fb::Envelope) -> Option<T>,
    ) -> Result<T, Unreachable<Types>> {
        let outcome = async {
            let answer = timeout(patience, self.exchange(&request)).await??;
            read(flat::read::<fb::Envelope>(&answer)?).context("the answer does not fit the call")
        };
        outcome.await.map_err(|error| Unreachable::new(&AnyError::error(format!("{error:#}"))))
    }

    async fn exchange(&mut self, request: &[u8]) -> Result<Bytes> {
        // openraft cancels a heartbeat that is late. If the next went out regardless, a leader that
        // hears nothing could not govern, and yet would keep its followers from electing another.
        if let Some(&(_, deadline)) = self.unanswered.as_ref() {
            let _ = timeout_at(deadline, self.receive()).await;
            self.unanswered = None;
        }
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.voters.connect(self.target.node(), &self.opening()).await?,
        };
        connection.writer.send_frame(request).await?;
        self.unanswered = Some((connection, Instant::now() + CALL_TIMEOUT));
        self.receive().await
    }

    async fn receive(&mut self) -> Result<Bytes> {
        let (connection, _) = self.unanswered.as_mut().expect("a call was sent");
        let answer = connection.reader.frame().await;
        self.connection = self.unanswered.take().filter(|_| answer.is_ok()).map(|(kept, _)| kept);
        answer
    }

    fn opening(&self) -> Message {
        Message::OpenRaft { member: self.target.0 }
    }

    async fn canvass(
        &mut self,
        request: VoteRequest<Types>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (last, is_handover) =
            (request.last_log_id.map(write_log_id), request.leadership_transfer);
        let request = envelope(Some(request.vote), |b| {
            body!(b, Canvass(fb::CanvassArgs { last: last.as_ref(), is_pre_vote, is_handover }))
        });
        let read = |e: fb::Envelope| {
            let answer = e.body_as_canvass_answer()?;
            let last = answer.last().map(read_log_id);
            Some(VoteResponse::new(read_vote(e.vote()?), last, answer.granted()))
        };
        Ok(self.call(request, CALL_TIMEOUT, read).await?)
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let previous = request.prev_log_id.map(write_log_id);
        let committed = request.leader_commit.map(write_log_id);
        let request = envelope(Some(request.vote), |b| {
            let entries = Some(tables(b, &request.entries, write_entry));
            let (previous, committed) = (previous.as_ref(), committed.as_ref());
            body!(b, Append(fb::AppendArgs { previous, entries, committed }))
        });
        Ok(self.call(request, CALL_TIMEOUT, read_append_answer).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.canvass(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.canvass(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let request = envelope(Some(vote), |b| {
            (fb::Body::Snapshot, write_snapshot(b, &snapshot).as_union_value())
        });
        let read = |e: fb::Envelope| e.vote().map(read_vote).map(SnapshotResponse::new);
        tokio::select! {
            answer = self.call(request, option.hard_ttl(), read) => Ok(answer?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (to, last) = (request.to_node_id().0, request.last_log_id().copied().map(write_log_id));
        let request = envelope(Some(*request.from_leader()), |b| {
            body!(b, HandOver(fb::HandOverArgs { to, last: last.as_ref() }))
        });
        Ok(self.call(request, CALL_TIMEOUT, |_| Some(Ok(()))).await?)
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(UNREACHABLE_PAUSE)))
    }
}

/// Tells `successor` to stand at once, as the lost leader would have done before it stopped.
pub(in crate::quorum) async fn hand_over_for(
    lost: Allegiance,
    successor: MemberId,
    voters: Arc<Voters>,
) {
    let mut client = Client { voters, target: successor, connection: None, unanswered: None };
    let request = TransferLeaderRequest::new(lost.vote, successor, None);
    // If it fails, an ordinary election follows.
    let _ = client.transfer_leader(request, RPCOption::new(CALL_TIMEOUT)).await;
}

/// Serves one call from another voter.
pub(in crate::quorum) async fn answer(raft: &Raft, request: &[u8]) -> Result<Bytes> {
    let e = flat::read::<fb::Envelope>(request)?;
    let vote = read_vote(e.vote().context("a call has no vote")?);
    let done = |vote| envelope(vote, |b| body!(b, Done(fb::DoneArgs {})));
    if let Some(append) = e.body_as_append() {
        Ok(write_append_answer(raft.append_entries(read_append(vote, append)?).await?))
    } else if let Some(canvass) = e.body_as_canvass() {
        let last_log_id = canvass.last().map(read_log_id);
        let request = VoteRequest { vote, last_log_id, leadership_transfer: canvass.is_handover() };
        let answer = match canvass.is_pre_vote() {
            true => raft.pre_vote(request).await?,
            false => raft.vote(request).await?,
        };
        let (last, granted) = (answer.last_log_id.map(write_log_id), answer.vote_granted);
        Ok(envelope(Some(answer.vote), |b| {
            body!(b, CanvassAnswer(fb::CanvassAnswerArgs { last: last.as_ref(), granted }))
        }))
    } else if let Some(snapshot) = e.body_as_snapshot() {
        Ok(done(Some(raft.install_full_snapshot(vote, read_snapshot(snapshot)?).await?.vote)))
    } else if let Some(hand_over) = e.body_as_hand_over() {
        let (to, last) = (MemberId(hand_over.to()), hand_over.last().map(read_log_id));
        // If it is declined, an ordinary election follows.
        let _ = raft.handle_transfer_leader(TransferLeaderRequest::new(vote, to, last)).await?;
        Ok(done(None))
    } else {
        bail!("a message is no Raft call")
    }
}

fn envelope(
    vote: Option<Vote>,
    body: impl FnOnce(&mut Builder) -> (fb::Body, WIPOffset<UnionWIPOffset>),
) -> Bytes {
    let vote = vote.map(write_vote);
    flat::write(|b| {
        let (body_type, body) = body(b);
        let args = fb::EnvelopeArgs { vote: vote.as_ref(), body_type, body: Some(body) };
        fb::Envelope::create(b, &args)
    })
}

fn read_append(vote: Vote, append: fb::Append) -> Result<AppendEntriesRequest<Types>> {
    let prev_log_id = append.previous().map(read_log_id);
    let entries = append.entries().iter().map(read_entry).collect::<Result<Vec<_>, _>>()?;
    // openraft trusts these.
    let mut next = prev_log_id.map_or(Some(0), |id| id.index.checked_add(1));
    for entry in &entries {
        ensure!(next == Some(entry.log_id.index), "an append's entries are not consecutive");
        next = entry.log_id.index.checked_add(1);
    }
    ensure!(vote.committed, "an append comes from no leader");
    let leader_commit = append.committed().map(read_log_id);
    Ok(AppendEntriesRequest { vote, prev_log_id, entries, leader_commit })
}

fn write_append_answer(answer: AppendEntriesResponse<Types>) -> Bytes {
    let (outcome, matched, vote) = match answer {
        AppendEntriesResponse::Success => (fb::AppendOutcome::Stored, None, None),
        AppendEntriesResponse::PartialSuccess(at) => (fb::AppendOutcome::PartlyStored, at, None),
        AppendEntriesResponse::Conflict => (fb::AppendOutcome::Conflict, None, None),
        AppendEntriesResponse::HigherVote(vote) => {
            (fb::AppendOutcome::HigherVote, None, Some(vote))
        }
    };
    let matched = matched.map(write_log_id);
    envelope(vote, |b| {
        body!(b, AppendAnswer(fb::AppendAnswerArgs { outcome, matched: matched.as_ref() }))
    })
}

fn read_append_answer(e: fb::Envelope) -> Option<AppendEntriesResponse<Types>> {
    let answer = e.body_as_append_answer()?;
    Some(match answer.outcome() {
        fb::AppendOutcome::Stored => AppendEntriesResponse::Success,
        fb::AppendOutcome::PartlyStored => {
            AppendEntriesResponse::PartialSuccess(answer.matched().map(read_log_id))
        }
        fb::AppendOutcome::Conflict => AppendEntriesResponse::Conflict,
        fb::AppendOutcome::HigherVote => AppendEntriesResponse::HigherVote(read_vote(e.vote()?)),
        _ => return None,
    })
}
