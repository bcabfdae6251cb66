//! Raft's messages, and the quorum's log and snapshot files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use corelane::ids::NodeId;
use corelane::peer::metadata::encode_delta;
use corelane::quorum::raft::{
    Answer, Call, Entry, LogId, LogStore, MemberId, Membership, Proposal, Snapshot, SnapshotMeta,
    StateMachine, Vote,
};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest, VoteResponse,
};
use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::{EntryPayload, RaftLogReader, StoredMembership};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use super::{Input, Outcome, in_proportion, peers, within};

const NODE: NodeId = NodeId(7);
const FILE_HEADER_BYTES: usize = 12;
const FRAME_HEADER_BYTES: usize = 12;

fn vote() -> Vote {
    Vote::new_committed(2, MemberId(1))
}

fn id(index: u64) -> LogId {
    LogId::new(vote().leader_id, index)
}

fn membership() -> Membership {
    let voters = [[1, 2, 3], [1, 2, 4]].map(|set| BTreeSet::from(set.map(MemberId)));
    let members = (1..=5).map(|id| (MemberId(id), (id > 3).then(peers::advertised)));
    Membership::new(voters.into(), members.collect::<BTreeMap<_, _>>()).unwrap()
}

/// One of each kind.
fn entries(first: u64) -> Vec<Entry> {
    let change = EntryPayload::Normal(Proposal::of(&peers::change()));
    let payloads = [EntryPayload::Blank, change, EntryPayload::Membership(membership())];
    (first..).zip(payloads).map(|(index, payload)| Entry { log_id: id(index), payload }).collect()
}

fn snapshot() -> Snapshot {
    let last_membership = StoredMembership::new(Some(id(2)), membership());
    let meta = SnapshotMeta { last_log_id: Some(id(3)), last_membership };
    Snapshot { meta, snapshot: encode_delta(&peers::snapshot()) }
}

/// Reads a message, and writes it again.
type Repeat = fn(&[u8]) -> Option<Vec<u8>>;

static MESSAGES: LazyLock<Vec<(Vec<u8>, Repeat)>> = LazyLock::new(|| {
    let (vote, last) = (vote(), Some(id(3)));
    let request = VoteRequest { vote, last_log_id: last, leadership_transfer: true };
    let calls = [
        Call::Append(AppendEntriesRequest {
            vote,
            prev_log_id: last,
            entries: entries(4),
            leader_commit: last,
        }),
        Call::Canvass { request, is_pre_vote: true },
        Call::Snapshot(vote, snapshot()),
        Call::HandOver(TransferLeaderRequest::new(vote, MemberId(2), last)),
    ];
    let answers = [
        Answer::Append(AppendEntriesResponse::Success),
        Answer::Append(AppendEntriesResponse::PartialSuccess(last)),
        Answer::Append(AppendEntriesResponse::Conflict),
        Answer::Append(AppendEntriesResponse::HigherVote(vote)),
        Answer::Canvass(VoteResponse::new(vote, last, true)),
        Answer::Done(Some(vote)),
    ];
    let (call, answer): (Repeat, Repeat) =
        (repeat_call, |bytes| Some(Answer::decode(bytes).ok()?.encode().into()));
    let calls = calls.map(|each| (each.encode().into(), call));
    calls.into_iter().chain(answers.map(|each| (each.encode().into(), answer))).collect()
});

fn repeat_call(bytes: &[u8]) -> Option<Vec<u8>> {
    let call = Call::decode(bytes).ok()?;
    if let Call::Append(append) = &call {
        let ids = append.prev_log_id.iter().chain(append.entries.iter().map(|entry| &entry.log_id));
        assert!(ids.is_sorted_by(|a, b| a.index.checked_add(1) == Some(b.index)));
    }
    Some(call.encode().into())
}

pub fn check_message(input: &mut Input) -> Outcome {
    let (sound, repeat) = input.pick(&MESSAGES);
    let bytes = input.damaged(sound);
    let repeated = in_proportion(&bytes, || repeat(&bytes));
    if let Some(repeated) = &repeated {
        assert_eq!(repeat(repeated).as_ref(), Some(repeated));
        assert!(bytes != *sound || repeated == sound, "a part of a sound message was lost");
    }
    Outcome::of(bytes == *sound, repeated.is_some())
}

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

/// In memory where that can be had, since opening the log syncs it.
fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

/// A sound file: each of its frames, and all that is known once that one has been read.
struct History {
    name: &'static str,
    bytes: Vec<u8>,
    frame_ends: Vec<usize>,
    states: Vec<String>,
}

impl History {
    fn new(name: &'static str) -> Self {
        Self { name, bytes: Vec::new(), frame_ends: Vec::new(), states: Vec::new() }
    }

    fn note(&mut self, directory: &Path, state: String) {
        self.bytes = fs::read(directory.join(self.name)).unwrap();
        self.frame_ends.push(self.bytes.len());
        self.states.push(state);
    }
}

async fn log_state(log: &mut LogStore) -> String {
    let (vote, bounds) = (log.read_vote().await.unwrap(), log.get_log_state().await.unwrap());
    format!("{:?}", (log.member(), vote, bounds, log.try_get_log_entries(..).await.unwrap()))
}

async fn machine_state(machine: &mut StateMachine) -> String {
    let applied = machine.applied_state().await.unwrap();
    format!("{applied:?} {:?}", *machine.images().borrow())
}

static FILES: LazyLock<[History; 2]> = LazyLock::new(|| {
    let scratch = scratch();
    let (directory, [mut of_log, mut of_machine]) =
        (scratch.path(), ["log", "snapshot"].map(History::new));
    RUNTIME.block_on(async {
        let mut log = LogStore::open(directory, NODE).unwrap();
        log.blocking_append(entries(0)).await.unwrap();
        log.purge(id(0)).await.unwrap();
        // A purge is not waited for, but the next write is.
        log.save_vote(&vote()).await.unwrap();
        let mut log = LogStore::open(directory, NODE).unwrap();
        of_log.note(directory, log_state(&mut log).await);
        log.truncate_after(Some(id(1))).await.unwrap();
        of_log.note(directory, log_state(&mut log).await);
        log.blocking_append(entries(2)).await.unwrap();
        of_log.note(directory, log_state(&mut log).await);
        log.save_vote(&Vote::new(3, MemberId(2))).await.unwrap();
        of_log.note(directory, log_state(&mut log).await);

        let (mut machine, snapshot) = (StateMachine::open(directory).unwrap(), snapshot());
        machine.install_snapshot(&snapshot.meta, snapshot.snapshot).await.unwrap();
        of_machine.note(directory, machine_state(&mut machine).await);
    });
    [of_log, of_machine]
});

fn open(directory: &Path, name: &str) -> std::io::Result<String> {
    RUNTIME.block_on(async {
        Ok(match name {
            "log" => log_state(&mut LogStore::open(directory, NODE)?).await,
            _ => machine_state(&mut StateMachine::open(directory)?).await,
        })
    })
}

fn framed(payload: &[u8]) -> Vec<u8> {
    let header = [payload.len() as u32, crc32c::crc32c(payload)].map(u32::to_le_bytes).concat();
    [&header[..], &crc32c::crc32c(&header).to_le_bytes(), payload].concat()
}

pub fn check_files(input: &mut Input) -> Outcome {
    let History { name, bytes: sound, frame_ends, states } = input.pick(&*FILES);
    let is_resealed = input.flag();
    let bytes = if is_resealed {
        let at = input.below(frame_ends.len());
        let start = at.checked_sub(1).map_or(FILE_HEADER_BYTES, |before| frame_ends[before]);
        let payload = input.damaged(&sound[start + FRAME_HEADER_BYTES..frame_ends[at]]);
        [&sound[..start], &framed(&payload), &sound[frame_ends[at]..]].concat()
    } else {
        input.overwritten(sound)
    };
    let scratch = scratch();
    let path = scratch.path().join(name);
    fs::write(&path, &bytes).unwrap();

    let opened = within(1 << 20, || open(scratch.path(), name));
    match &opened {
        Err(error) => {
            assert!(error.to_string().contains(&format!("{path:?}")), "{error} names no file");
            assert_eq!(fs::read(&path).unwrap(), bytes, "a refused file was changed");
        }
        Ok(state) if is_resealed && bytes != *sound => {
            assert_eq!(open(scratch.path(), name).unwrap(), *state);
        }
        // Only a tail may be dropped: the frames from the first damaged one on, if none is whole.
        Ok(state) => {
            let whole = frame_ends.iter().take_while(|&&end| bytes[..end] == sound[..end]).count();
            assert_eq!(*state, states[whole - 1]);
            let mut dropped = frame_ends[whole - 1..].windows(2).map(|ends| ends[0]..ends[1]);
            assert!(dropped.all(|frame| bytes[frame.clone()] != sound[frame]));
        }
    }
    Outcome::of(bytes == *sound, opened.is_ok())
}
