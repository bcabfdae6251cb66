use std::fs;
use std::path::Path;

use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, RaftLogReader, StorageError};
use tempfile::TempDir;

use super::file::{self, FrameFile};
use super::*;

const NODE: NodeId = NodeId(7);

struct InTempDir;

impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for InTempDir {
    async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<Types>> {
        let directory = TempDir::new().unwrap();
        let log = LogStore::open(directory.path(), NODE).unwrap();
        let machine = StateMachine::open(directory.path()).unwrap();
        Ok((directory, log, machine))
    }
}

#[tokio::test]
async fn storage_passes_the_conformance_suite() {
    Suite::test_all(InTempDir).await.unwrap();
}

fn entry(term: u64, index: u64) -> Entry {
    let log_id = LogId::new(Vote::new(term, MemberId(1)).leader_id, index);
    let delta = Delta { version: index, ..Delta::default() };
    Entry { log_id, payload: EntryPayload::Normal(Proposal::of(&delta)) }
}

#[tokio::test]
async fn a_reopened_log_holds_its_identity_vote_and_entries() {
    let directory = TempDir::new().unwrap();
    let mut log = LogStore::open(directory.path(), NODE).unwrap();
    let (member, vote) = (log.member(), Vote::new_committed(2, MemberId(1)));
    log.blocking_append((0..6).map(|index| entry(1, index))).await.unwrap();
    log.purge(entry(1, 1).log_id).await.unwrap();
    log.truncate_after(Some(entry(1, 3).log_id)).await.unwrap();
    log.blocking_append([entry(2, 4)]).await.unwrap();
    log.save_vote(&vote).await.unwrap();
    drop(log);

    let mut log = LogStore::open(directory.path(), NODE).unwrap();
    assert_eq!((log.member(), log.read_vote().await.unwrap()), (member, Some(vote)));
    assert_eq!(log.try_get_log_entries(..).await.unwrap(), [entry(1, 2), entry(1, 3), entry(2, 4)]);
    assert_eq!(log.get_log_state().await.unwrap().last_purged_log_id, Some(entry(1, 1).log_id));
    assert!(LogStore::open(directory.path(), NodeId(8)).is_err());

    fs::remove_file(directory.path().join("log")).unwrap();
    assert_ne!(LogStore::open(directory.path(), NODE).unwrap().member(), member);
}

#[tokio::test]
async fn the_log_gets_a_new_format_version_with_its_first_entry_of_a_new_level() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("log");
    let version = || file::read(&path).unwrap().unwrap().level;
    let mut log = LogStore::open(directory.path(), NODE).unwrap();
    log.blocking_append([entry(1, 0)]).await.unwrap();
    assert_eq!(version(), FeatureLevel::V1);

    let delta = Delta { feature_level: FeatureLevel::V2, ..Delta::default() };
    let raising = Entry { payload: EntryPayload::Normal(Proposal::of(&delta)), ..entry(1, 1) };
    log.blocking_append([raising.clone()]).await.unwrap();
    assert_eq!(version(), FeatureLevel::V2);
    drop(log);
    let mut log = LogStore::open(directory.path(), NODE).unwrap();
    assert_eq!(log.try_get_log_entries(..).await.unwrap(), [entry(1, 0), raising]);
    assert_eq!(version(), FeatureLevel::V2);
}

#[tokio::test]
async fn files_of_a_later_level_are_refused_and_left_alone() {
    let directory = TempDir::new().unwrap();
    let paths = ["log", "snapshot"].map(|name| directory.path().join(name));
    for path in &paths {
        FrameFile::replace(path, FeatureLevel(FeatureLevel::LATEST.0 + 1), b"unknown").unwrap();
    }
    let read_all = || paths.each_ref().map(|path| fs::read(path).unwrap());
    let before = read_all();
    let errors =
        [LogStore::open(directory.path(), NODE).err(), StateMachine::open(directory.path()).err()];
    for error in errors.map(|error| error.unwrap().to_string()) {
        assert!(error.contains("too old") && error.contains("Upgrade this node"), "{error}");
    }
    assert_eq!(read_all(), before);
}

/// Returns the file's bytes, and where its last frame starts.
fn three_frames(path: &Path) -> (Vec<u8>, usize) {
    let mut file = FrameFile::replace(path, FeatureLevel::V1, b"first").unwrap();
    file.append(b"second").unwrap();
    let last_start = fs::read(path).unwrap().len();
    file.append(b"third").unwrap();
    (fs::read(path).unwrap(), last_start)
}

#[test]
fn a_torn_last_frame_is_dropped() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("log");
    let (bytes, last_start) = three_frames(&path);
    for length in last_start..bytes.len() {
        for zeroes in [0, 64] {
            fs::write(&path, [&bytes[..length], &vec![0; zeroes]].concat()).unwrap();
            assert_eq!(file::read(&path).unwrap().unwrap().payloads, [&b"first"[..], b"second"]);
        }
    }
}

#[test]
fn damage_before_the_last_frame_is_an_error() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("log");
    let (bytes, last_start) = three_frames(&path);
    for position in 0..last_start {
        let mut damaged = bytes.clone();
        damaged[position] ^= 0x10;
        fs::write(&path, damaged).unwrap();
        assert!(file::read(&path).is_err(), "byte {position}");
    }
}
