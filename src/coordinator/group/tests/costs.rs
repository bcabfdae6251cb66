use super::*;
use crate::coordinator::group::classic::members::VISITS;

/// Members join, sync, join again and commit. Then half leave, and the others' sessions end one
/// by one. Returns how often a member was looked at in a pass over the group.
fn visits_in_the_life_of(size: usize) -> usize {
    let mut world = World::new(&[]);
    world.log.batch_bytes_max = Some(usize::MAX);
    VISITS.set(0);
    let ids: Vec<_> = (0..size).map(|_| answered(world.rejoin(&"".into())).member_id).collect();
    let mut members = Vec::new();
    for _ in 0..2 {
        let joins: Vec<_> = ids.iter().map(|id| world.rejoin(id)).collect();
        world.pass(2 * DELAY_MS);
        members = joins.into_iter().map(answered).collect();
        let syncs: Vec<_> = members.iter().map(|member| world.sync(member).unwrap()).collect();
        world.replicate();
        assert!(syncs.into_iter().all(|sync| answered(sync).error_code == 0));
    }
    assert!(members.iter().all(|member| member.generation_id == 2));
    for member in &members {
        world.pass(1);
        drop(world.commit(Some(member), "t", 1).unwrap());
    }
    members.iter().step_by(2).for_each(|member| world.leave(member));
    world.pass(SESSION_MS);
    assert_eq!(world.state(), "Empty 0");
    VISITS.get()
}

#[test]
fn a_group_of_ten_times_the_members_costs_ten_times_as_much() {
    let [small, large] = [500, 5000].map(visits_in_the_life_of);
    assert!(small >= 500 && large <= 11 * small, "{small} and {large}");
}
