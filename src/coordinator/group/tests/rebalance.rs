use super::*;

#[test]
fn a_new_member_is_sent_away_with_an_id_that_lapses() {
    let mut world = World::new(&[]);
    let invited = [(); 2].map(|()| answered(world.rejoin(&"".into())));
    assert_eq!(invited[0].error_code, MemberIdRequired.code());
    assert_eq!(world.state(), "Empty 0");

    let join = world.rejoin(&invited[0].member_id);
    world.pass(SESSION_MS);
    assert_eq!(answered(join).leader, invited[0].member_id);
    assert_eq!(answered(world.rejoin(&invited[1].member_id)).error_code, UnknownMemberId.code());
}

#[test]
fn no_more_ids_are_given_out_while_ten_thousand_are_unused() {
    let mut world = World::new(&[]);
    let knock = |world: &mut World| answered(world.rejoin(&"".into())).error_code;
    assert!((0..10_000).all(|_| knock(&mut world) == MemberIdRequired.code()));
    assert_eq!(knock(&mut world), CoordinatorLoadInProgress.code());
    world.pass(SESSION_MS);
    assert_eq!(knock(&mut world), MemberIdRequired.code());
}

#[test]
fn a_member_may_offer_thirty_two_protocols() {
    let mut world = World::new(&[]);
    for (count, error) in [(32, MemberIdRequired), (33, InvalidRequest)] {
        let request = join_request(&"".into(), &vec!["a"; count]);
        assert_eq!(answered(world.send_join(4, &request)).error_code, error.code());
    }
}

#[test]
fn the_first_rebalance_waits_while_members_keep_coming_but_not_past_their_timeout() {
    let mut world = World::new(&[]);
    let mut first = world.arrive();
    for _ in 0..REBALANCE_MS / DELAY_MS {
        assert!(is_waiting(&mut first));
        drop(world.arrive());
        world.pass(DELAY_MS);
    }
    let first = answered(first);
    assert_eq!((first.generation_id, first.members.len()), (1, 11));
}

#[test]
fn members_vote_among_the_protocols_that_all_support() {
    let mut world = World::new(&[]);
    let offers: [&[_]; 3] = [&["a", "b", "c"], &["c", "b"], &["d", "c", "b"]];
    let [leader, ..] = offers.map(|offer| world.send_join(3, &join_request(&"".into(), offer)));
    for misfit in [
        join_request(&"".into(), &["a"]),
        join_request(&"".into(), &[]),
        join_request(&"".into(), &["b"]).with_protocol_type("connect".into()),
    ] {
        assert_eq!(
            answered(world.send_join(3, &misfit)).error_code,
            InconsistentGroupProtocol.code()
        );
    }
    world.pass(2 * DELAY_MS);
    assert_eq!(answered(leader).protocol_name.as_deref(), Some("c"));
}

#[test]
fn a_newcomer_starts_a_rebalance_that_ends_once_all_are_back() {
    let mut world = World::new(&[]);
    let [old] = world.stable();
    let mut new = world.arrive();
    assert_eq!(world.heartbeat(&old), Err(RebalanceInProgress));
    assert_eq!(world.sync(&old).err(), Some(RebalanceInProgress));
    assert!(is_waiting(&mut new));

    let (leader, new) = (answered(world.rejoin(&old.member_id)), answered(new));
    assert_eq!((leader.generation_id, leader.members.len(), new.members.len()), (2, 2, 0));
    assert_eq!(world.heartbeat(&old), Err(IllegalGeneration));
    assert_eq!(world.heartbeat(&new), Ok(()));
}

#[test]
fn joining_again_rebalances_only_for_the_leader_or_a_changed_member() {
    for (by_leader, protocols, state) in [
        (false, &["range"][..], "Stable 2"),
        (true, &["range"], "PreparingRebalance 2"),
        (false, &["other", "range"], "PreparingRebalance 2"),
    ] {
        let mut world = World::new(&[]);
        let [leader, follower] = world.stable();
        let id = if by_leader { leader.member_id } else { follower.member_id };
        drop(world.send_join(9, &join_request(&id, protocols)));
        assert_eq!(world.state(), state);
    }
}

#[test]
fn a_silent_member_is_removed_when_its_session_ends() {
    let mut world = World::new(&[]);
    let [silent, alive] = world.stable();
    world.pass_beating(SESSION_MS - 1000, &alive);
    assert_eq!(world.state(), "Stable 2");
    world.pass(1000);
    assert_eq!(world.heartbeat(&silent), Err(UnknownMemberId));
    assert_eq!(answered(world.rejoin(&alive.member_id)).leader, alive.member_id);
}

#[test]
fn a_member_that_waits_outlives_its_session_and_one_that_never_rejoins_does_not() {
    let mut world = World::new(&[]);
    let [waiting, busy] = world.stable();
    let mut join = world.rejoin(&waiting.member_id);
    world.pass_beating(REBALANCE_MS - 1000, &busy);
    assert!(is_waiting(&mut join));
    world.pass(1000);
    assert_eq!(answered(join).members.len(), 1);
    assert_eq!(world.heartbeat(&busy), Err(UnknownMemberId));
}

#[test]
fn a_leader_that_never_assigns_is_removed() {
    let mut world = World::new(&[]);
    let joins = [world.arrive(), world.arrive()];
    world.pass(2 * DELAY_MS);
    let [leader, follower] = joins.map(answered);
    let sync = world.sync(&follower).unwrap();
    world.pass_beating(REBALANCE_MS, &leader);
    assert_eq!(answered(sync).error_code, RebalanceInProgress.code());
    assert_eq!(world.state(), "PreparingRebalance 1");
}

#[test]
fn an_assignment_is_handed_out_only_once_it_is_replicated() {
    for (refusal, wait_ms, code, state) in [
        (None, 4999, 0, "Stable 1"),
        (None, 5000, CoordinatorNotAvailable.code(), "PreparingRebalance 1"),
        (Some(NotEnoughReplicas), 0, CoordinatorNotAvailable.code(), "PreparingRebalance 1"),
    ] {
        let mut world = World::new(&[]);
        let join = world.arrive();
        world.pass(DELAY_MS);
        world.stall();
        world.log.refusal = refusal;
        let sync = world.sync(&answered(join)).unwrap();
        world.pass(wait_ms);
        world.replicate();
        assert_eq!((answered(sync).error_code, &*world.state()), (code, state));
    }
}

#[test]
fn a_new_coordinator_carries_on_from_the_last_assignment() {
    let mut world = World::new(&[]);
    let [leader, follower] = world.stable();
    let before = world.turn().describe(&GROUP);
    let mut join = world.arrive();
    world.fail_over();
    assert!(join.try_recv().is_err());
    assert_eq!(world.turn().describe(&GROUP), before);
    assert_eq!(answered(world.rejoin(&follower.member_id)), follower);

    world.pass_beating(SESSION_MS, &leader);
    world.leave(&leader);
    world.fail_over();
    assert_eq!(world.state(), "Empty 0");
}

#[test]
fn a_full_group_turns_newcomers_away_and_shrinks_to_a_lower_limit() {
    let mut world = World::new(&[("group.max.size", "2")]);
    let [first, second] = world.stable();
    assert_eq!(answered(world.arrive()).error_code, GroupMaxSizeReached.code());
    assert_eq!(world.state(), "Stable 2");

    world.config.max_size = 1;
    world.fail_over();
    let kept = world.rejoin(&first.member_id);
    assert_eq!(answered(world.rejoin(&second.member_id)).error_code, GroupMaxSizeReached.code());
    assert_eq!(answered(kept).members.len(), 1);
}

#[test]
fn names_too_long_for_a_record_are_refused() {
    let mut world = World::new(&[]);
    let long = StrBytes::from_string("x".repeat(40_000));
    let request = || join_request(&"".into(), &["range"]);
    for (request, error) in [
        (request().with_group_id(GroupId(long.clone())), InvalidGroupId),
        (request().with_group_instance_id(Some(long.clone())), InvalidRequest),
        (request().with_protocol_type(long.clone()), InvalidRequest),
    ] {
        assert_eq!(answered(world.send_join(9, &request)).error_code, error.code());
    }
    assert!(world.log.batches.is_empty());
}

#[test]
fn a_stable_group_asks_for_about_one_turn_in_a_session() {
    let mut world = World::new(&[]);
    assert_eq!(world.coordinator.next_deadline(), None);
    let [member] = world.stable();
    world.pass_beating(REBALANCE_MS, &member);
    let mut deadlines = std::collections::BTreeSet::new();
    for _ in 0..90 {
        world.pass_beating(1000, &member);
        deadlines.insert(world.coordinator.next_deadline());
    }
    assert!(deadlines.len() <= 11, "{deadlines:?}");
}

#[test]
fn a_member_is_described_with_its_last_assignment_during_a_rebalance() {
    let mut world = World::new(&[]);
    let [leader] = world.stable();
    let _newcomer = world.arrive();
    let members = world.turn().describe(&GROUP).unwrap().members;
    let described = members.iter().find(|member| member.member_id == leader.member_id).unwrap();
    assert_eq!(described.member_assignment, leader.member_id.as_bytes());
    assert!(described.member_metadata.is_empty());
}
