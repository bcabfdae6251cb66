//! A node whose files were damaged serves what was written, or says that something is damaged.
//!
//! Half the damage gets a true checksum, as a faulty writer would give it. Records may then be
//! missing, but those that are served were written, and the node does not panic.

use std::ops::Range;
use std::path::{Path, PathBuf};

use corelane::ids::LeaderEpoch;
use corelane::log::{AppendOrigin, BLOCK_BYTES, RecoveryError};
use corelane::wire::batch::batches;

use super::batches::resealed;
use super::directory::{
    CRASHED, Directory, Files, Logs, SHARDS, STOPPED, contents, identities, machine_with, read_logs,
};
use super::sim::{Machine, batch};
use super::{Input, Outcome, within};

/// A magic number, a checksum of all that follows, a version and the body's length.
const ENVELOPE_BYTES: usize = 16;
/// A few times the largest file.
const ALLOCATION_BYTES_MAX: usize = 1 << 20;

/// What a recovery that reports no damage must give.
#[derive(PartialEq)]
enum Promise {
    Everything,
    OnlyWhatWasWritten,
    /// A batch has other contents and a true checksum.
    Nothing,
}

fn paths(directory: &Directory, is_wanted: impl Fn(&str, &[u8]) -> bool) -> Vec<PathBuf> {
    let files =
        directory.files.iter().filter(|(path, bytes)| is_wanted(path.to_str().unwrap(), bytes));
    files.map(|(path, _)| path.clone()).collect()
}

/// The envelopes that follow each other from the start of a file, each with its body.
fn frames(file: &[u8]) -> Vec<Range<usize>> {
    let frame_at = |start: usize| {
        let envelope = file.get(start..start + ENVELOPE_BYTES).filter(|e| e.starts_with(b"CL"))?;
        let body_bytes = u32::from_le_bytes(*envelope.last_chunk()?) as usize;
        Some(start..start + ENVELOPE_BYTES + body_bytes)
    };
    std::iter::successors(frame_at(0), |last| frame_at(last.end.next_multiple_of(BLOCK_BYTES)))
        .collect()
}

/// Returns whether the frame has a true checksum again.
fn damage_frame(input: &mut Input, file: &mut Vec<u8>, frame: Range<usize>) -> bool {
    let is_resealed = input.flag();
    let sound = &file[frame.clone()];
    let bytes = if is_resealed {
        let body = input.damaged(&sound[ENVELOPE_BYTES..]);
        let checked = [&sound[8..12], &(body.len() as u32).to_le_bytes(), &body].concat();
        [&sound[..4], &crc32c::crc32c(&checked).to_le_bytes(), &checked].concat()
    } else {
        input.overwritten(sound)
    };
    let end = frame.start + bytes.len();
    file.splice(frame.start..end.min(file.len()), bytes);
    is_resealed
}

pub fn check_journal(input: &mut Input) -> Outcome {
    let mut files = CRASHED.files.clone();
    let journals =
        paths(&CRASHED, |path, bytes| path.ends_with(".journal") && bytes.starts_with(b"CL"));
    let commits: Vec<_> = (journals.iter())
        .flat_map(|path| frames(&files[path]).into_iter().map(move |frame| (path, frame)))
        .collect();
    let (path, frame) = input.pick(&commits).clone();
    let file = files.get_mut(path).unwrap();
    // Damage to a shard's last commit looks like a write that was torn, and never acknowledged.
    let is_last =
        CRASHED.logs.values().filter_map(|(_, log)| batches(log).last()).any(|(header, last)| {
            header.leader_epoch() == LeaderEpoch(3) && file[frame.clone()].ends_with(last)
        });
    let is_resealed = damage_frame(input, file, frame);
    let promise =
        if is_resealed || is_last { Promise::OnlyWhatWasWritten } else { Promise::Everything };
    recover(&CRASHED, &files, promise)
}

pub fn check_checkpoint(input: &mut Input) -> Outcome {
    let directory = if input.flag() { &*STOPPED } else { &*CRASHED };
    let mut files = directory.files.clone();
    // A sync marker is never synced, so a crash may leave it without a frame.
    let written = paths(directory, |path, bytes| {
        path.starts_with("/checkpoint/") && bytes.starts_with(b"CL")
    });
    let path = input.pick(&written).clone();
    let file = files.get_mut(&path).unwrap();
    let frame = frames(file).remove(0);
    let is_resealed = damage_frame(input, file, frame);
    maybe_shorten(input, &mut files, &path);
    let promise = if is_resealed { Promise::OnlyWhatWasWritten } else { Promise::Everything };
    recover(directory, &files, promise)
}

pub fn check_segment(input: &mut Input) -> Outcome {
    let directory = if input.flag() { &*STOPPED } else { &*CRASHED };
    let mut files = directory.files.clone();
    let is_wanted = |path: &str, bytes: &[u8]| {
        !bytes.is_empty() && (path.ends_with(".log") || path.ends_with(".idx"))
    };
    let path = input.pick(&paths(directory, is_wanted)).clone();
    let file = files.get_mut(&path).unwrap();
    let mut promise = Promise::Everything;
    let lengths: Vec<_> = batches(file).map(|(_, batch)| batch.len()).collect();
    // One batch, or the first marks of an index. Most of a large batch is alike.
    let skipped = input.below(lengths.len().max(1));
    let (start, len) = (lengths[..skipped].iter().sum::<usize>(), lengths.get(skipped).copied());
    let part = start..start + len.unwrap_or(72).min(200);
    let damaged = input.overwritten(&file[part.clone()]);
    file[part].copy_from_slice(&damaged);
    if let Some(len) = len.filter(|_| input.below(4) == 3) {
        let sealed = resealed(file[start..start + len].to_vec());
        file[start..start + len].copy_from_slice(&sealed);
        promise = Promise::Nothing;
    }
    maybe_shorten(input, &mut files, &path);
    recover(directory, &files, promise)
}

fn maybe_shorten(input: &mut Input, files: &mut Files, path: &Path) {
    let file = files.get_mut(path).unwrap();
    match input.below(16) {
        14 => file.truncate(input.below(file.len())),
        15 => drop(files.remove(path)),
        _ => {}
    }
}

fn recover(directory: &Directory, files: &Files, promise: Promise) -> Outcome {
    let is_unharmed = *files == directory.files;
    let promise = if is_unharmed { Promise::Everything } else { promise };
    let mut machine = machine_with(files);
    // A write at a false position would be sparse on a real disk, and here takes memory.
    machine.disk.limit_bytes(ALLOCATION_BYTES_MAX as u64);
    let is_accepted = within(ALLOCATION_BYTES_MAX, || {
        if machine.start(SHARDS).is_err() {
            return false;
        }
        let (logs, is_whole) = read_logs(&mut machine);
        let is_accepted = is_whole && machine.suspects.is_empty();
        for (name, (_, bytes)) in &logs {
            let headers = batches(bytes).map(|(header, _)| header);
            let is_ordered = headers.is_sorted_by(|a, b| a.next_offset() <= b.base_offset());
            assert!(is_ordered, "{name} is out of order");
            for (header, batch) in batches(bytes).filter(|_| promise != Promise::Nothing) {
                assert!(
                    directory.written.contains(contents(batch)),
                    "{name} never held {header:?}"
                );
            }
        }
        let after = append_and_crash(&mut machine);
        if promise == Promise::Everything {
            assert!(!is_accepted || logs == directory.logs, "the logs changed unnoticed");
            check_appended(&logs, &after.unwrap());
        }
        is_accepted
    });
    Outcome::of(is_unharmed, is_accepted)
}

/// Searches each log and adds a record to it. Returns the logs as they are after a restart.
fn append_and_crash(machine: &mut Machine) -> Result<Logs, RecoveryError> {
    let added = batch(machine.clock.now_ms(), "added");
    for log in identities(machine) {
        let (shard, key) = machine.find(&log).unwrap();
        let epoch = shard.store()[key].epochs().last().unwrap_or_default();
        shard.store().append(key, &added, AppendOrigin::Client(epoch));
        let _found_or_damaged =
            machine.block_on(async move { shard.find_latest_time(key, i64::MAX).await });
    }
    machine.settle();
    machine.crash();
    machine.start(SHARDS)?;
    Ok(read_logs(machine).0)
}

fn check_appended(before: &Logs, after: &Logs) {
    assert!(after.keys().eq(before.keys()));
    for ((name, (_, before)), (_, after)) in before.iter().zip(after.values()) {
        let kept: Vec<_> = batches(after).map(|(_, batch)| batch).collect();
        assert!(batches(before).all(|(_, batch)| kept.contains(&batch)), "{name} has lost records");
        assert!(after.ends_with(b"added\0"), "{name} has lost its new record");
    }
}
