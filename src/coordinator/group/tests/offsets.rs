use super::*;

const MINUTE_MS: u64 = 60_000;
const SHORT_RETENTION: &[(&str, &str)] =
    &[("offsets.retention.minutes", "1"), ("offsets.retention.check.interval.ms", "1000")];

pub(super) fn commit_request(
    topic: &'static str,
    partitions: i32,
    offset: i64,
) -> OffsetCommitRequest {
    let partition = |index| {
        OffsetCommitRequestPartition::default()
            .with_partition_index(index)
            .with_committed_offset(offset)
    };
    let topic = OffsetCommitRequestTopic::default()
        .with_name(TopicName(topic.into()))
        .with_partitions((0..partitions).map(partition).collect());
    OffsetCommitRequest::default().with_group_id(GroupId(GROUP)).with_topics(vec![topic])
}

impl World {
    pub(super) fn commit(
        &mut self,
        by: Option<&JoinGroupResponse>,
        topic: &'static str,
        offset: i64,
    ) -> Result<Written, ResponseError> {
        let request = commit_request(topic, 1, offset)
            .with_member_id(by.map(|member| member.member_id.clone()).unwrap_or_default())
            .with_generation_id_or_member_epoch(by.map_or(-1, |member| member.generation_id));
        self.turn().commit(9, &request).map(|commit| commit.written)
    }

    fn visible(&mut self) -> Vec<i64> {
        self.turn().offsets(&GROUP).map(|(_, committed)| committed.offset).collect()
    }
}

#[test]
fn full_memory_stops_growth_but_no_group_that_is_there() {
    let mut world = World::new(&[]);
    let [first, second] = world.stable();
    drop(world.commit(Some(&first), "t", 1).unwrap());
    world.log.full = Some(Activity::Active);
    assert!(world.commit(Some(&first), "t", 2).is_ok());
    assert_eq!(world.commit(Some(&first), "u", 1).err(), Some(CoordinatorNotAvailable));
    assert_eq!(answered(world.arrive()).error_code, CoordinatorNotAvailable.code());
    world.leave(&second);
    let again = world.rejoin(&first.member_id);
    world.settle([again]);
    assert_eq!(world.state(), "Stable 1");
}

#[test]
fn a_deleted_group_gives_all_its_memory_back() {
    let mut world = World::new(&[]);
    let [member] = world.stable();
    (1..4).for_each(|offset| drop(world.commit(Some(&member), "t", offset).unwrap()));
    world.fail_over();
    let uses = |world: &World| {
        [Activity::Active, Activity::Idle].map(|kind| world.coordinator.memory_bytes(kind) > 0)
    };
    assert_eq!(uses(&world), [true, false]);
    world.leave(&member);
    assert_eq!(uses(&world), [false, true]);
    drop(world.turn().delete(&GROUP).unwrap());
    world.replicate();
    assert_eq!(uses(&world), [false, false]);
}

#[test]
fn idle_groups_that_fill_their_memory_stop_no_group_with_members() {
    let mut world = World::new(&[]);
    world.log.full = Some(Activity::Idle);
    assert_eq!(world.commit(None, "t", 1).err(), Some(CoordinatorNotAvailable));
    let [member] = world.stable();
    drop(world.commit(Some(&member), "t", 2).unwrap());
    world.leave(&member);
    drop(world.commit(None, "t", 3).unwrap());
    assert_eq!(world.visible(), [3]);
}

#[test]
fn a_commit_is_answered_and_seen_only_once_it_is_replicated() {
    let mut world = World::new(&[]);
    drop(world.commit(None, "t", 1).unwrap());
    world.stall();
    let mut written = world.commit(None, "t", 2).unwrap();
    assert!(is_waiting(&mut written));
    assert_eq!(world.visible(), [1]);
    world.replicate();
    assert_eq!((answered(written), world.visible()), (Ok(()), vec![2]));
}

#[test]
fn a_commit_that_timed_out_still_counts_once_the_log_has_it() {
    let mut world = World::new(&[]);
    world.stall();
    let written = world.commit(None, "t", 1).unwrap();
    world.pass(5000);
    assert_eq!((answered(written), world.visible()), (Err(CoordinatorNotAvailable), vec![]));
    world.replicate();
    assert_eq!(world.visible(), [1]);
}

#[test]
fn a_refused_append_leaves_no_trace() {
    let mut world = World::new(&[]);
    assert_eq!(
        world.turn().commit(9, &commit_request("t", 1000, 1)).err(),
        Some(UnknownServerError)
    );
    world.log.refusal = Some(NotEnoughReplicas);
    assert_eq!(world.commit(None, "t", 1).err(), Some(CoordinatorNotAvailable));
    assert_eq!(answered(world.arrive()).error_code, CoordinatorNotAvailable.code());
    assert_eq!((&*world.state(), world.visible()), ("Dead", vec![]));
}

#[test]
fn only_the_present_generation_commits() {
    let mut world = World::new(&[]);
    let [member] = world.stable();
    assert_eq!(world.commit(None, "t", 1).err(), Some(UnknownMemberId));
    let _newcomer = world.arrive();
    // Members commit on their way into a rebalance.
    drop(world.commit(Some(&member), "t", 2).unwrap());
    let rejoined = answered(world.rejoin(&member.member_id));
    assert_eq!(world.commit(Some(&member), "t", 3).err(), Some(IllegalGeneration));
    assert_eq!(world.commit(Some(&rejoined), "t", 4).err(), Some(RebalanceInProgress));
    assert_eq!(world.visible(), [2]);
}

#[test]
fn long_metadata_fails_its_partition_alone() {
    let mut world = World::new(&[("offset.metadata.max.bytes", "3")]);
    let mut request = commit_request("t", 2, 7);
    request.topics[0].partitions[0].committed_metadata = Some("four".into());
    request.topics[0].partitions[1].committed_metadata = Some("ééé".into());
    assert_eq!(
        world.turn().commit(9, &request).unwrap().results,
        [Err(OffsetMetadataTooLarge), Ok(())]
    );
    world.fail_over();
    assert_eq!(&*world.turn().offset(&GROUP, &("t".into(), 1)).unwrap().metadata, "ééé");
}

#[test]
fn deleting_a_group_takes_every_offset_and_a_commit_in_flight_too() {
    let mut world = World::new(&[]);
    for first in (0..1000).step_by(100) {
        let mut request = commit_request("t", first + 100, 1);
        request.topics[0].partitions.drain(..first as usize);
        world.turn().commit(9, &request).unwrap();
    }
    world.stall();
    drop(world.commit(None, "u", 1).unwrap());
    let written = world.turn().delete(&GROUP).unwrap();
    world.replicate();
    assert_eq!((answered(written), world.visible()), (Ok(()), vec![]));
    world.fail_over();
    assert_eq!((&*world.state(), world.visible()), ("Dead", vec![]));
}

#[test]
fn what_members_read_cannot_be_deleted() {
    let mut world = World::new(&[]);
    let [member] = world.stable();
    drop(world.commit(Some(&member), "t", 1).unwrap());
    drop(world.commit(Some(&member), "u", 2).unwrap());
    assert_eq!(world.turn().delete(&GROUP).err(), Some(NonEmptyGroup));
    let deleted = world.turn().delete_offsets(&GROUP, &[("t".into(), 0), ("u".into(), 0)]).unwrap();
    assert_eq!(
        (deleted.results, world.visible()),
        (vec![Err(GroupSubscribedToTopic), Ok(())], vec![1])
    );
}

#[test]
fn offsets_expire_once_no_member_has_needed_them_for_the_retention() {
    let mut world = World::new(SHORT_RETENTION);
    let [member] = world.stable();
    drop(world.commit(Some(&member), "t", 1).unwrap());
    drop(world.commit(Some(&member), "u", 2).unwrap());
    world.pass_beating(2 * MINUTE_MS, &member);
    assert_eq!(world.visible(), [1]);

    world.leave(&member);
    world.pass(MINUTE_MS - 1000);
    world.fail_over();
    assert_eq!(world.visible(), [1]);
    world.pass(1000);
    assert_eq!((&*world.state(), world.visible()), ("Dead", vec![]));
    assert_eq!(world.coordinator.next_deadline(), None);
}

#[test]
fn expiry_does_not_delete_a_fresh_commit_in_flight() {
    let mut world = World::new(SHORT_RETENTION);
    drop(world.commit(None, "t", 1).unwrap());
    world.pass(MINUTE_MS - 1000);
    world.stall();
    drop(world.commit(None, "t", 2).unwrap());
    world.pass(2000);
    world.replicate();
    assert_eq!(world.visible(), [2]);
}

#[test]
fn an_old_client_chooses_its_own_retention() {
    let mut world = World::new(SHORT_RETENTION);
    world.turn().commit(2, &commit_request("t", 1, 1).with_retention_time_ms(5000)).unwrap();
    world.fail_over();
    assert_eq!(world.visible(), [1]);
    world.pass(5000);
    assert_eq!(world.state(), "Dead");
}

#[test]
fn a_topic_that_is_made_again_starts_without_offsets_even_if_no_coordinator_saw_it_go() {
    for is_seen in [true, false] {
        let mut world = World::new(&[]);
        drop(world.commit(None, "t", 1).unwrap());
        drop(world.commit(None, "u", 2).unwrap());
        let old_id = world.log.topics.insert("t", TopicId(Uuid::from_u128(9))).unwrap();
        assert_eq!(world.visible(), [2]);
        if is_seen {
            world.coordinator.on_topics_deleted(world.now)
        } else {
            world.fail_over()
        }
        world.pass(0);
        // With the old id back, only a tombstone can hide the offset.
        world.log.topics.insert("t", old_id);
        world.fail_over();
        assert_eq!(world.visible(), [2]);
    }
}

#[test]
fn a_sweep_of_many_groups_takes_several_turns() {
    let mut world = World::new(SHORT_RETENTION);
    for number in 0..2500 {
        let request = commit_request("t", 1, 1).with_group_id(GroupId(number.to_string().into()));
        world.turn().commit(9, &request).unwrap();
    }
    world.now += Duration::from_millis(MINUTE_MS);
    let left = [(); 3].map(|()| world.turn().list(&ListGroupsRequest::default()).len());
    assert_eq!(left, [1500, 500, 0]);
}

#[test]
fn records_have_kafkas_layout() {
    let committed = Committed {
        offset: 5,
        leader_epoch: 2,
        metadata: "m".into(),
        commit_ms: 7,
        expire_ms: None,
        topic_id: Some(TopicId(Uuid::from_bytes([9; 16]))),
    };
    let change = (("t".into(), 3), Some(committed));
    let (key, value) = records::offset("g", &change);
    assert_eq!(key, b"\0\x01\0\x01g\0\x01t\0\0\0\x03");
    let fields = b"\0\x04\0\0\0\0\0\0\0\x05\0\0\0\x02\x02m\0\0\0\0\0\0\0\x07\x01\0\x10";
    let value = value.unwrap();
    assert_eq!(value, [&fields[..], &[9; 16]].concat());
    let decoded = records::decode(&key, Some(&value));
    assert!(matches!(decoded, Some(records::Entry::Offset(_, read)) if read == change));
    assert!((0..value.len()).all(|cut| records::decode(&key, Some(&value[..cut])).is_none()));
}
