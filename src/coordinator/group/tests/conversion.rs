use kafka_protocol::protocol::Encodable;

use super::consumers::Consumer;
use super::*;
use crate::wire::consumer_protocol::{assigned_partitions, assignment};

fn of_t(indexes: &[i32]) -> Bytes {
    assignment([("t".into(), indexes.into())].into())
}

/// A stable classic group whose members have these assignments.
fn classic<const N: usize>(world: &mut World, shares: [Bytes; N]) -> [JoinGroupResponse; N] {
    let joins: [_; N] = std::array::from_fn(|_| world.arrive());
    world.pass(2 * DELAY_MS);
    let members = joins.map(answered);
    let shares = members.iter().zip(shares).map(|(member, share)| {
        let named = SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone());
        named.with_assignment(share)
    });
    let request = SyncGroupRequest::default()
        .with_group_id(GroupId(GROUP))
        .with_member_id(members[0].member_id.clone())
        .with_generation_id(members[0].generation_id)
        .with_assignments(shares.collect());
    drop(world.turn().sync(&request).unwrap());
    world.replicate();
    members
}

/// Joins again as a cooperative member that owns these partitions, and returns its assignment.
fn rejoin_owning(world: &mut World, member: &mut JoinGroupResponse, owned: &[i32]) -> Vec<i32> {
    let owned = consumer_protocol_subscription::TopicPartition::default()
        .with_topic(TopicName("t".into()))
        .with_partitions(owned.into());
    let subscription = ConsumerProtocolSubscription::default().with_topics(vec!["t".into()]);
    let mut metadata = vec![0, 1];
    subscription.with_owned_partitions(vec![owned]).encode(&mut metadata, 1).unwrap();
    let mut request = join_request(&member.member_id, &["range"]);
    request.protocols[0].metadata = metadata.into();
    let joined = world.send_join(9, &request);
    world.replicate();
    *member = answered(joined);
    let synced = answered(world.sync(member).unwrap());
    assigned_partitions(&synced.assignment).unwrap().remove("t").unwrap_or_default()
}

#[test]
fn a_live_group_converts_and_converts_back_without_two_owners() {
    let mut world = World::new(&[]);
    let [mut old] = classic(&mut world, [of_t(&[0, 1, 2, 3])]);
    let mut new = Consumer::new("new");
    world.beat(&mut new);
    world.fail_over();
    assert_eq!((world.state(), world.described().members.len()), ("Dead".into(), 2));
    assert_eq!(world.heartbeat(&old), Err(RebalanceInProgress));
    assert!(world.commit(Some(&old), "t", 5).is_ok());
    assert_eq!(rejoin_owning(&mut world, &mut old, &[0, 1, 2, 3]), [0, 1]);
    world.beat(&mut new);
    assert_eq!(new.indexes(), [0; 0]);
    assert_eq!(rejoin_owning(&mut world, &mut old, &[0, 1]), [0, 1]);
    world.beat(&mut new);
    assert_eq!((new.indexes(), world.heartbeat(&old)), (vec![2, 3], Ok(())));

    world.depart(&new, -1);
    for _ in 0..2 {
        assert_eq!(world.state(), "PreparingRebalance 1");
        assert!(world.commit(Some(&old), "t", 6).is_ok());
        world.fail_over();
    }
    let leader = answered(world.rejoin(&old.member_id));
    assert_eq!((leader.leader, leader.generation_id), (old.member_id, old.generation_id + 1));
}

#[test]
fn the_way_back_waits_until_the_classic_members_are_of_one_generation() {
    let mut world = World::new(&[]);
    let [mut first, mut second] = classic(&mut world, [of_t(&[0]), of_t(&[1, 2, 3])]);
    let mut new = Consumer::new("new");
    world.beat(&mut new);
    rejoin_owning(&mut world, &mut first, &[]);
    world.depart(&new, -1);
    assert!(
        world.commit(Some(&first), "t", 1).is_ok() && world.commit(Some(&second), "t", 1).is_ok()
    );
    assert_eq!(world.state(), "Dead");
    rejoin_owning(&mut world, &mut second, &[]);
    rejoin_owning(&mut world, &mut first, &[]);
    assert_eq!(world.state(), "PreparingRebalance 2");
}

#[test]
fn every_prefix_of_a_conversion_in_several_batches_has_one_whole_group() {
    let mut world = World::new(&[]);
    classic(&mut world, [0, 1, 2, 3].map(|index| of_t(&[index])));
    let start = world.log.batches.len();
    world.log.batch_bytes_max = Some(700);
    let mut new = Consumer::new("new");
    world.beat(&mut new);
    let (all, mut kinds) = (world.log.batches.clone(), Vec::new());
    for end in start..=all.len() {
        world.log.batches = all[..end].to_vec();
        world.fail_over();
        let consumer = world.turn().describe_consumer(&GROUP);
        let held = consumer.iter().flat_map(|group| &group.members);
        let held = held.filter(|member| !member.assignment.topic_partitions.is_empty()).count();
        assert!(held == 4 || world.state() == "Stable 4");
        kinds.push(consumer.is_some());
        // The records of a conversion that did not finish are deleted, once.
        let cleaned = world.log.batches.len();
        assert_eq!(cleaned > end, consumer.is_none() && end > start);
        world.fail_over();
        assert_eq!(world.log.batches.len(), cleaned);
    }
    assert!(kinds.is_sorted() && kinds[..3] == [false; 3] && kinds.contains(&true), "{kinds:?}");
}

#[test]
fn a_group_whose_conversion_would_lose_something_or_is_forbidden_stays_classic() {
    let with_data = [&of_t(&[0])[..17], &[0, 0, 0, 1, 7]].concat().into();
    for (policy, share) in [("bidirectional", with_data), ("downgrade", of_t(&[0]))] {
        let mut world = World::new(&[("group.consumer.migration.policy", policy)]);
        classic(&mut world, [share]);
        assert_eq!(world.try_beat(&mut Consumer::new("new")), Err(GroupIdNotFound));
        assert_eq!(world.state(), "Stable 1");
    }
}

#[test]
fn an_empty_group_changes_its_protocol_freely_and_keeps_its_offsets() {
    let mut world = World::new(&[("group.consumer.migration.policy", "disabled")]);
    drop(world.commit(None, "t", 7).unwrap());
    let mut new = Consumer::new("new");
    world.beat(&mut new);
    world.depart(&new, -1);
    world.fail_over();
    world.stable::<1>();
    world.fail_over();
    assert_eq!(world.state(), "Stable 1");
    assert_eq!(world.turn().offset(&GROUP, &("t".into(), 0)).map(|it| it.offset), Some(7));
}

#[test]
fn a_classic_member_that_does_not_join_again_in_time_is_removed() {
    let mut world = World::new(&[]);
    let [old] = classic(&mut world, [of_t(&[0, 1, 2, 3])]);
    let mut new = Consumer::new("new");
    world.beat(&mut new);
    world.pass_beating(REBALANCE_MS, &old);
    world.beat(&mut new);
    assert_eq!((new.indexes().len(), world.heartbeat(&old)), (4, Err(UnknownMemberId)));
}

#[test]
fn a_join_that_is_refused_leaves_a_classic_group_alone() {
    for (max_size, full, mut joiner, error) in [
        ("2", None, Consumer::matching("new", "("), InvalidRegularExpression),
        ("1", None, Consumer::new("new"), GroupMaxSizeReached),
        ("2", Some(Activity::Active), Consumer::new("new"), CoordinatorNotAvailable),
    ] {
        let mut world = World::new(&[("group.consumer.max.size", max_size)]);
        classic(&mut world, [of_t(&[0, 1, 2, 3])]);
        let written = world.log.batches.len();
        world.log.full = full;
        assert_eq!(world.try_beat(&mut joiner), Err(error));
        assert_eq!((world.state(), world.log.batches.len()), ("Stable 1".into(), written));
    }
}
