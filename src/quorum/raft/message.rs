//! What voters say to each other, to and from the envelopes of `schemas/raft.fbs`.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use flatbuffers::{UnionWIPOffset, WIPOffset};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest, VoteResponse,
};

use super::codec::{
    read_entry, read_log_id, read_snapshot, read_vote, write_entry, write_log_id, write_snapshot,
    write_vote,
};
use super::{MemberId, Snapshot, Types, Vote, entry_bytes};
use crate::peer::flat::{self, Builder, body, tables};
use crate::peer::generated::raft_generated as fb;

pub enum Call {
    Append(AppendEntriesRequest<Types>),
    Canvass { request: VoteRequest<Types>, is_pre_vote: bool },
    Snapshot(Vote, Snapshot),
    HandOver(TransferLeaderRequest<Types>),
}

pub enum Answer {
    Append(AppendEntriesResponse<Types>),
    Canvass(VoteResponse<Types>),
    /// To a snapshot, with the receiver's vote, or to a hand-over.
    Done(Option<Vote>),
}

impl Call {
    /// Of the metadata that it carries.
    pub fn bytes(&self) -> usize {
        match self {
            Call::Append(request) => request.entries.iter().map(entry_bytes).sum(),
            Call::Snapshot(_, snapshot) => snapshot.snapshot.len(),
            Call::Canvass { .. } | Call::HandOver(_) => 0,
        }
    }

    pub fn encode(&self) -> Bytes {
        match self {
            Call::Append(request) => envelope(Some(request.vote), |b| {
                let previous = request.prev_log_id.map(write_log_id);
                let committed = request.leader_commit.map(write_log_id);
                let entries = Some(tables(b, &request.entries, write_entry));
                let (previous, committed) = (previous.as_ref(), committed.as_ref());
                body!(b, Append(fb::AppendArgs { previous, entries, committed }))
            }),
            &Call::Canvass { ref request, is_pre_vote } => envelope(Some(request.vote), |b| {
                let last = request.last_log_id.map(write_log_id);
                let is_handover = request.leadership_transfer;
                body!(b, Canvass(fb::CanvassArgs { last: last.as_ref(), is_pre_vote, is_handover }))
            }),
            Call::Snapshot(vote, snapshot) => envelope(Some(*vote), |b| {
                (fb::Body::Snapshot, write_snapshot(b, snapshot).as_union_value())
            }),
            Call::HandOver(request) => envelope(Some(*request.from_leader()), |b| {
                let last = request.last_log_id().copied().map(write_log_id);
                let to = request.to_node_id().0;
                body!(b, HandOver(fb::HandOverArgs { to, last: last.as_ref() }))
            }),
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let e = flat::read::<fb::Envelope>(bytes)?;
        let vote = read_vote(e.vote().context("a call has no vote")?);
        Ok(if let Some(append) = e.body_as_append() {
            Call::Append(read_append(vote, append)?)
        } else if let Some(canvass) = e.body_as_canvass() {
            let last_log_id = canvass.last().map(read_log_id);
            let request =
                VoteRequest { vote, last_log_id, leadership_transfer: canvass.is_handover() };
            Call::Canvass { request, is_pre_vote: canvass.is_pre_vote() }
        } else if let Some(snapshot) = e.body_as_snapshot() {
            Call::Snapshot(vote, read_snapshot(snapshot)?)
        } else if let Some(hand_over) = e.body_as_hand_over() {
            let (to, last) = (MemberId(hand_over.to()), hand_over.last().map(read_log_id));
            Call::HandOver(TransferLeaderRequest::new(vote, to, last))
        } else {
            bail!("a message is no Raft call")
        })
    }
}

impl Answer {
    pub fn encode(&self) -> Bytes {
        match self {
            Answer::Append(answer) => write_append_answer(answer),
            Answer::Canvass(answer) => envelope(Some(answer.vote), |b| {
                let (last, granted) = (answer.last_log_id.map(write_log_id), answer.vote_granted);
                body!(b, CanvassAnswer(fb::CanvassAnswerArgs { last: last.as_ref(), granted }))
            }),
            Answer::Done(vote) => envelope(*vote, |b| body!(b, Done(fb::DoneArgs {}))),
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let e = flat::read::<fb::Envelope>(bytes)?;
        let vote = || e.vote().map(read_vote).context("an answer has no vote");
        Ok(if let Some(answer) = e.body_as_append_answer() {
            Answer::Append(match answer.outcome() {
                fb::AppendOutcome::Stored => AppendEntriesResponse::Success,
                fb::AppendOutcome::PartlyStored => {
                    AppendEntriesResponse::PartialSuccess(answer.matched().map(read_log_id))
                }
                fb::AppendOutcome::Conflict => AppendEntriesResponse::Conflict,
                fb::AppendOutcome::HigherVote => AppendEntriesResponse::HigherVote(vote()?),
                _ => bail!("an append has an unknown outcome"),
            })
        } else if let Some(answer) = e.body_as_canvass_answer() {
            let last = answer.last().map(read_log_id);
            Answer::Canvass(VoteResponse::new(vote()?, last, answer.granted()))
        } else if e.body_as_done().is_some() {
            Answer::Done(vote().ok())
        } else {
            bail!("a message is no Raft answer")
        })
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

fn write_append_answer(answer: &AppendEntriesResponse<Types>) -> Bytes {
    let (outcome, matched, vote) = match *answer {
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
