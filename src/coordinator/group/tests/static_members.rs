use super::*;

fn start(
    world: &mut World,
    version: i16,
    instance: &'static str,
    protocols: &[&'static str],
) -> PendingReply<JoinGroupResponse> {
    let request = join_request(&"".into(), protocols).with_group_instance_id(Some(instance.into()));
    world.send_join(version, &request)
}

fn pair(world: &mut World) -> [JoinGroupResponse; 2] {
    let joins = ["a", "b"].map(|instance| start(world, 9, instance, &["range", "other"]));
    world.settle(joins)
}

#[test]
fn a_restarted_member_keeps_its_assignment_and_fences_its_predecessor() {
    let mut world = World::new(&[]);
    let [_, old] = pair(&mut world);
    world.stall();
    let mut join = start(&mut world, 9, "b", &["range"]);
    assert!(is_waiting(&mut join));
    world.replicate();
    let new = answered(join);
    world.fail_over();

    assert_eq!((new.generation_id, &*world.state()), (1, "Stable 2"));
    assert_eq!(answered(world.sync(&new).unwrap()).assignment, old.member_id.as_bytes());
    let stale = HeartbeatRequest::default()
        .with_group_id(GroupId(GROUP))
        .with_member_id(old.member_id)
        .with_group_instance_id(Some("b".into()));
    assert_eq!(world.with_catalog(|turn, all| turn.heartbeat(&stale, all)), Err(FencedInstanceId));
}

#[test]
fn a_restarted_leader_is_kept_from_assigning_again() {
    for version in [8, 9] {
        let mut world = World::new(&[]);
        let [old, _] = pair(&mut world);
        let join = start(&mut world, version, "a", &["range"]);
        world.replicate();
        let new = answered(join);
        let expected =
            if version == 9 { (&new.member_id, true, 2) } else { (&old.member_id, false, 0) };
        assert_eq!((&new.leader, new.skip_assignment, new.members.len()), expected);
    }
}

#[test]
fn a_return_that_the_log_refuses_changes_nothing() {
    let mut world = World::new(&[]);
    let [old, _] = pair(&mut world);
    let before = world.turn().describe(&GROUP);
    world.log.refusal = Some(NotEnoughReplicas);
    assert_eq!(
        answered(start(&mut world, 9, "a", &["range"])).error_code,
        CoordinatorNotAvailable.code()
    );
    assert_eq!((world.turn().describe(&GROUP), world.heartbeat(&old)), (before, Ok(())));
}

#[test]
fn a_return_that_changes_the_protocol_rebalances_and_a_duplicate_fences_it() {
    let mut world = World::new(&[]);
    pair(&mut world);
    let first = start(&mut world, 9, "b", &["other"]);
    assert_eq!(world.state(), "PreparingRebalance 2");
    drop(start(&mut world, 9, "b", &["other"]));
    assert_eq!(answered(first).error_code, FencedInstanceId.code());
}

#[test]
fn a_late_static_member_keeps_its_place_but_not_the_lead() {
    let mut world = World::new(&[]);
    let [late, _] = pair(&mut world);
    let join = start(&mut world, 9, "b", &["other"]);
    world.pass_beating(REBALANCE_MS, &late);
    let joined = answered(join);
    assert_eq!((&joined.leader, joined.members.len()), (&joined.member_id, 2));
}

#[test]
fn an_operator_removes_members_by_instance_id() {
    let mut world = World::new(&[]);
    let [a, _] = pair(&mut world);
    let named = |instance: &'static str| {
        MemberIdentity::default().with_group_instance_id(Some(instance.into()))
    };
    let leaving = [named("b").with_member_id(a.member_id), named("b"), named("c")];
    assert_eq!(
        world.turn().leave(&GROUP, &leaving),
        [Err(FencedInstanceId), Ok(()), Err(UnknownMemberId)]
    );
    assert_eq!(world.state(), "PreparingRebalance 1");
}

#[test]
fn a_return_rebalances_if_its_topics_have_changed() {
    for (topics, state) in [
        (&["t", "t"][..], "Stable 2"),
        (&["u"], "PreparingRebalance 2"),
        (&["t", "u"], "PreparingRebalance 2"),
        (&[], "PreparingRebalance 2"),
    ] {
        for fails_over in [false, true] {
            let mut world = World::new(&[]);
            pair(&mut world);
            if fails_over {
                world.fail_over();
            }
            let mut request =
                join_request(&"".into(), &["range"]).with_group_instance_id(Some("b".into()));
            request.protocols[0].metadata = subscription(topics);
            drop(world.send_join(9, &request));
            assert_eq!(world.state(), state, "{topics:?}");
        }
    }
}
