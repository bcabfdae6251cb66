//! Drawn sequences of requests at drawn versions, for the orders that no one thought to write.

use corelane::wire::batch::Codec;
use kafka_protocol::messages::ApiKey;

use super::fetch::{self, wanted};
use super::membership::Member;
use super::positions::{deletion_before, epoch_end, offsets_at};
use super::produce::produce_to;
use super::topics::Topic;
use super::{groups, offsets};
use crate::batches::{drawn, past_ms};
use crate::side::Side;

const STEPS: usize = 100;
const TRIMMED: i32 = 0;
const CASE: &str = "a drawn request";

pub fn log(side: &mut Side, _: i16) {
    let topic = Topic::new(side, "a", 3, &[]);
    let name = topic.name.as_str();
    for step in 0..STEPS as i64 {
        let partition = side.pick(&[0, 0, 0, 1, 1, 2, 3]);
        let offset = side.rng.i64(-1..=step / 3);
        match side.rng.u8(..12) {
            0..5 => {
                let (version, codec) = (side.any_version(ApiKey::Produce), side.pick(&Codec::ALL));
                let mut batch = drawn(side, codec);
                if side.rng.bool() {
                    batch.producer(
                        side.rng.i64(0..3),
                        side.rng.i16(0..3),
                        side.pick(&[0, 0, 1, 2, 3]),
                    );
                }
                side.call(
                    CASE,
                    version,
                    &produce_to(version, &[(&topic, partition, batch.finish())]),
                );
            }
            5..8 => {
                let version = side.any_version(ApiKey::Fetch);
                let first =
                    wanted(partition, offset).with_partition_max_bytes(side.rng.i32(0..2000));
                let parts = [(&topic, first), (&topic, wanted((partition + 1) % 3, offset / 2))];
                let request =
                    fetch::fetch_of(version, &parts).with_isolation_level(side.rng.i8(0..2));
                side.call(CASE, version, &request);
            }
            8..10 => {
                let time = past_ms(side) + side.rng.i64(0..1100);
                // Where records are deleted, Kafka may name one of those as the latest.
                let latest = if partition == TRIMMED { -1 } else { -3 };
                let version = side.any_version(ApiKey::ListOffsets);
                let time = side.pick(&[-1, -2, latest, time, time]);
                side.call(CASE, version, &offsets_at(&[(name, partition, time)]));
            }
            10 => {
                let version = side.any_version(ApiKey::OffsetForLeaderEpoch);
                let request =
                    epoch_end(name, &[partition], side.rng.i32(-1..2), side.rng.i32(-1..2));
                side.call(CASE, version, &request);
            }
            _ => {
                let version = side.any_version(ApiKey::DeleteRecords);
                side.call(CASE, version, &deletion_before(&[(name, TRIMMED, offset / 2)]));
            }
        }
    }
}

/// The group never has a second member, so that no request has to wait for another.
pub fn group(side: &mut Side, _: i16) {
    use ApiKey::*;
    let Topic { name, .. } = &Topic::new(side, "a", 2, &[]);
    let outsider = Member { topic: name.clone(), ..Member::of(&side.name("a")) };
    let (group, mut member) = (outsider.group.as_str(), outsider.clone());
    for step in 0..STEPS as i64 {
        let key = side.pick(&[
            JoinGroup,
            JoinGroup,
            SyncGroup,
            SyncGroup,
            Heartbeat,
            LeaveGroup,
            OffsetCommit,
            OffsetCommit,
            OffsetFetch,
            OffsetDelete,
            DescribeGroups,
            DeleteGroups,
        ]);
        let (version, partition) = (side.any_version(key), side.rng.i32(0..3));
        let (_, variant) = side.pick(&member.variants());
        let sender = side.pick(&[&member, &member, &variant, &outsider]).clone();
        let partitions = [(name.as_str(), &[partition][..])];
        match key {
            JoinGroup => member.enter(side, version),
            SyncGroup => drop(side.call(CASE, version, &sender.syncing(version, &[&member]))),
            Heartbeat => drop(side.call(CASE, version, &sender.beating(version))),
            LeaveGroup => {
                side.call(CASE, version, &member.leaving(version));
                member = outsider.clone();
            }
            OffsetCommit => {
                side.call(
                    CASE,
                    version,
                    &offsets::commit_of(version, &sender, &[(name, partition, step)]),
                );
            }
            OffsetFetch => drop(side.call(
                CASE,
                version,
                &offsets::fetch_of(version, group, Some(&partitions)),
            )),
            OffsetDelete => {
                drop(side.call(CASE, version, &offsets::deletion_of(group, &partitions)))
            }
            DescribeGroups => drop(side.call(CASE, version, &groups::description(&[group]))),
            _ => drop(side.call(CASE, version, &groups::deletion(&[group]))),
        }
    }
}
