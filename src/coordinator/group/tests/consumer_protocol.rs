use super::consumers::Consumer;
use super::*;

const CONSUMER_SESSION_MS: u64 = 45_000;

/// The first has been told to give up partitions 2 and 3, for which the second waits.
fn revoking(world: &mut World) -> [Consumer; 2] {
    let [mut first, mut second] = ["a", "b"].map(Consumer::new);
    world.converge(std::slice::from_mut(&mut first));
    world.beat(&mut second);
    world.beat(&mut first);
    assert_eq!((first.indexes(), second.indexes()), (vec![0, 1], vec![]));
    assert!(first.epoch < second.epoch);
    [first, second]
}

#[test]
fn a_partition_moves_only_once_its_owner_has_let_go_even_across_a_failover() {
    let mut world = World::new(&[]);
    let [mut first, mut second] = revoking(&mut world);
    for _ in 0..2 {
        // Without a list, it owns what it last reported.
        world.send_beat(&first.bare_request(first.epoch)).unwrap();
        world.beat(&mut second);
        assert_eq!(second.indexes(), [0; 0]);
        assert_eq!(world.described().group_state.as_str(), "Reconciling");
        world.fail_over();
    }
    world.beat(&mut first);
    world.beat(&mut second);
    assert_eq!((first.indexes(), second.indexes()), (vec![0, 1], vec![2, 3]));
    assert_eq!(world.described().group_state.as_str(), "Stable");
}

#[test]
fn a_settled_group_writes_nothing_and_a_failover_changes_nothing() {
    let mut world = World::new(&[]);
    world.catalog.hidden = Some("u");
    let mut all =
        [Consumer::new("a"), Consumer::of_instance("b", "i"), Consumer::matching("c", ".")];
    all[0].joining.rack_id = Some("north".into());
    all[0].joining.server_assignor = Some("uniform".into());
    world.converge(&mut all);
    let before = (world.described(), world.log.batches.len());
    world.fail_over();
    world.converge(&mut all);
    assert_eq!((world.described(), world.log.batches.len()), before);
}

#[test]
fn members_ask_often_while_the_group_reconciles_and_less_often_if_that_lasts() {
    let mut world = World::new(&[]);
    let [mut first, mut second] = revoking(&mut world);
    assert_eq!((first.interval_ms, second.interval_ms), (20, 20));
    for expected in [500, 1000, 1000] {
        world.pass(4000);
        world.beat(&mut second);
        assert_eq!(second.interval_ms, expected);
    }
    let own = [("consumer.heartbeat.interval.ms".into(), "7000".into())];
    world.catalog.settings = Some(own.into());
    world.beat(&mut first);
    world.beat(&mut second);
    assert_eq!(second.interval_ms, 7000);
}

#[test]
fn a_member_hears_only_what_is_replicated_and_others_are_not_held_up() {
    let mut world = World::new(&[]);
    let [mut first, second] = revoking(&mut world);
    world.beat(&mut first);
    world.stall();
    let mut written = world.send_beat(&second.full_request()).unwrap().written;
    let mut repeated = world.send_beat(&second.full_request()).unwrap().written;
    world.beat(&mut first);
    assert!(is_waiting(&mut written) && is_waiting(&mut repeated));
    world.replicate();
    assert_eq!((answered(written), answered(repeated)), (Ok(()), Ok(())));
}

#[test]
fn what_the_log_refuses_does_not_happen() {
    let mut world = World::new(&[]);
    let [mut first, second] = world.pair();
    let before = world.described();
    world.log.refusal = Some(NotEnoughReplicas);
    assert_eq!(world.try_beat(&mut Consumer::new("c")), Err(CoordinatorNotAvailable));
    assert_eq!(world.send_beat(&second.bare_request(-1)).err(), Some(CoordinatorNotAvailable));
    world.catalog.set("t", 6);
    for _ in 0..2 {
        world.pass(CONSUMER_SESSION_MS - 1);
        world.beat(&mut first);
    }
    assert_eq!(world.described(), before);
    world.log.refusal = None;
    world.pass(1000);
    world.beat(&mut first);
    assert_eq!(first.indexes().len(), 6);
}

#[test]
fn the_previous_epoch_is_accepted_only_from_a_member_that_missed_a_reply() {
    let mut world = World::new(&[]);
    let [first, _] = revoking(&mut world);
    let lost = world.send_beat(&first.full_request()).unwrap().response;
    assert_eq!(lost.member_epoch, first.epoch + 1);
    assert_eq!(world.send_beat(&first.full_request()).unwrap().response, lost);
    let mut greedy = first.clone();
    greedy.owned.insert((1, 3));
    let with_epoch = |epoch| first.full_request().with_member_epoch(epoch);
    for request in
        [greedy.full_request(), first.bare_request(first.epoch), with_epoch(1), with_epoch(9)]
    {
        assert_eq!(world.send_beat(&request).err(), Some(FencedMemberEpoch));
    }
    assert_eq!(world.send_beat(&Consumer::new("c").bare_request(2)).err(), Some(UnknownMemberId));
}

#[test]
fn a_member_that_does_not_revoke_or_is_silent_is_removed_also_after_a_failover() {
    let mut world = World::new(&[]);
    let [mut first, mut second] = revoking(&mut world);
    world.fail_over();
    world.pass(REBALANCE_MS - 1);
    world.send_beat(&first.bare_request(first.epoch)).unwrap();
    world.pass(1);
    assert_eq!(world.try_beat(&mut first), Err(UnknownMemberId));
    world.catalog.settings = Some([("consumer.session.timeout.ms".into(), "50000".into())].into());
    world.beat(&mut second);
    assert_eq!(second.indexes(), [0, 1, 2, 3]);
    world.fail_over();
    world.pass(49_999);
    assert_eq!(world.described().members.len(), 1);
    world.pass(1);
    assert_eq!(world.described().group_state.as_str(), "Empty");
    assert_eq!(world.coordinator.memory_bytes(Activity::Active), 0);
}

#[test]
fn a_commit_at_an_older_epoch_counts_for_partitions_held_since_then() {
    let mut world = World::new(&[]);
    let [mut first, second] = revoking(&mut world);
    let old = first.epoch;
    assert_eq!(world.commit_at(&first, old, 4), Ok(()));
    world.beat(&mut first);
    world.fail_over();
    assert_eq!(world.commit_at(&first, old, 2), Ok(()));
    assert_eq!(world.commit_at(&first, old, 3), Err(StaleMemberEpoch));
    assert_eq!(world.commit_at(&first, old - 1, 2), Err(StaleMemberEpoch));
    assert_eq!(world.commit_at(&first, first.epoch + 1, 2), Err(StaleMemberEpoch));
    world.depart(&second, -1);
    world.beat(&mut first);
    assert_eq!(world.commit_at(&first, old, 3), Err(StaleMemberEpoch));
    assert_eq!(world.commit(None, "t", 1).err(), Some(UnknownMemberId));
}

#[test]
fn a_static_members_partitions_wait_for_its_next_process() {
    let mut world = World::new(&[]);
    let mut pair = [Consumer::new("a"), Consumer::of_instance("b", "i")];
    world.converge(&mut pair);
    let ([mut other, mut old], mut new) = (pair, Consumer::of_instance("c", "i"));
    assert_eq!(world.try_beat(&mut new), Err(UnreleasedInstanceId));
    world.depart(&old, -2);
    world.fail_over();
    assert_eq!(world.try_beat(&mut old), Err(FencedMemberEpoch));
    world.beat(&mut other);
    world.beat(&mut new);
    world.fail_over();
    assert_eq!((&new.owned, new.epoch, other.epoch), (&old.owned, old.epoch, old.epoch));
    assert_eq!(world.try_beat(&mut old), Err(FencedInstanceId));
    assert_eq!(world.described().members.len(), 2);
}

#[test]
fn a_pattern_follows_the_topics_that_its_member_may_describe() {
    let mut world = World::new(&[]);
    assert_eq!(world.try_beat(&mut Consumer::matching("a", "(")), Err(InvalidRegularExpression));
    assert!(world.turn().list(&Default::default()).is_empty());
    world.catalog.hidden = Some("t-secret");
    ["t-secret", "at", "t-new"].iter().for_each(|name| world.catalog.set(name, 1));
    let all = &mut [Consumer::matching("a", "t.*")];
    world.converge(all);
    assert_eq!(all[0].topics(), [1, 5].into());
    world.catalog.set("t-new", 0);
    world.catalog.set("t-newer", 1);
    world.converge(all);
    assert_eq!(all[0].topics(), [1, 6].into());
    world.catalog.hidden = None;
    for _ in 0..20 {
        world.pass(30_000);
        world.converge(all);
    }
    assert_eq!(all[0].topics(), [1, 3, 6].into());
}

#[test]
fn many_names_are_matched_in_steps_during_which_a_loaded_member_keeps_its_partitions() {
    let mut world = World::new(&[]);
    (0..4500).for_each(|number| world.catalog.set(&format!("other-{number}"), 1));
    let mut consumer = Consumer::matching("a", "t");
    for expected in [[0, 0, 4], [4, 4, 4]] {
        let counts = [(); 3].map(|()| {
            world.beat(&mut consumer);
            consumer.owned.len()
        });
        assert_eq!(counts, expected);
        world.fail_over();
    }
}

#[test]
fn the_assignor_is_the_one_that_most_members_ask_for() {
    let mut world = World::new(&[("group.consumer.max.size", "2")]);
    let mut pair = [Consumer::of_instance("a", "z"), Consumer::of_instance("b", "y")];
    pair[0].joining.server_assignor = Some("sticky".into());
    assert_eq!(world.try_beat(&mut pair[0]), Err(UnsupportedAssignor));
    pair[0].joining.server_assignor = Some("range".into());
    world.converge(&mut pair);
    assert_eq!(pair.map(|it| it.indexes()), [[2, 3], [0, 1]]);
    assert_eq!(world.try_beat(&mut Consumer::new("c")), Err(GroupMaxSizeReached));
}

#[test]
fn full_memory_stops_new_members_and_partitions_but_not_a_rebalance() {
    let mut world = World::new(&[]);
    let [mut first, second] = world.pair();
    world.log.full = Some(Activity::Active);
    assert_eq!(world.try_beat(&mut Consumer::new("c")), Err(CoordinatorNotAvailable));
    world.depart(&second, -1);
    world.beat(&mut first);
    world.catalog.set("t", 1000);
    world.beat(&mut first);
    assert_eq!(first.indexes(), [0, 1, 2, 3]);
}

#[test]
fn partitions_that_do_not_fit_wait_for_room_while_the_others_are_reassigned() {
    for fails_over in [false, true] {
        let mut world = World::new(&[]);
        let [mut first, second] = world.pair();
        world.log.full = Some(Activity::Active);
        world.catalog.set("t", 6);
        if fails_over {
            world.fail_over();
        }
        world.beat(&mut first);
        assert_eq!((first.indexes(), first.interval_ms), (vec![0, 1], 1000));
        world.depart(&second, -1);
        world.beat(&mut first);
        assert_eq!((first.indexes(), first.interval_ms), (vec![0, 1, 2, 3], 1000));
        world.log.full = None;
        world.pass(1000);
        world.beat(&mut first);
        assert_eq!(first.indexes().len(), 6);
    }
}

#[test]
fn members_are_not_hurried_while_the_log_refuses_a_new_target() {
    let mut world = World::new(&[]);
    let [mut first, _] = world.pair();
    world.log.refusal = Some(NotEnoughReplicas);
    world.catalog.set("t", 6);
    world.beat(&mut first);
    assert_eq!((first.indexes(), first.interval_ms), (vec![0, 1], 1000));
}

#[test]
fn a_member_that_changes_its_pattern_keeps_its_partitions_until_that_is_resolved() {
    let mut world = World::new(&[]);
    (0..4500).for_each(|number| world.catalog.set(&format!("other-{number}"), 1));
    let mut consumer = Consumer::matching("a", "t|u");
    world.converge(std::slice::from_mut(&mut consumer));
    consumer.joining.subscribed_topic_regex = Some("t".into());
    world.send_beat(&consumer.full_request()).unwrap();
    let held = world.described().members[0].assignment.topic_partitions.len();
    assert_eq!(held, 2);
    consumer.epoch = world.described().members[0].member_epoch;
    world.converge(std::slice::from_mut(&mut consumer));
    assert_eq!(consumer.topics(), [1].into());
}

#[test]
fn offsets_last_while_their_topic_is_read_and_for_the_retention_after_that() {
    let retention =
        [("offsets.retention.minutes", "1"), ("offsets.retention.check.interval.ms", "1000")];
    let mut world = World::new(&retention);
    let mut consumer = Consumer::new("a");
    world.beat(&mut consumer);
    world.commit_at(&consumer, consumer.epoch, 1).unwrap();
    for _ in 0..3 {
        world.pass(40_000);
        world.beat(&mut consumer);
    }
    let deletion = world.turn().delete_offsets(&GROUP, &[("t".into(), 0)]).unwrap();
    assert_eq!(deletion.results, [Err(GroupSubscribedToTopic)]);
    assert_eq!(world.turn().delete(&GROUP).err(), Some(NonEmptyGroup));
    world.depart(&consumer, -1);
    world.fail_over();
    world.pass(59_000);
    assert_eq!(world.turn().offsets(&GROUP).count(), 1);
    world.pass(2000);
    world.fail_over();
    assert!(world.turn().list(&Default::default()).is_empty());
}
