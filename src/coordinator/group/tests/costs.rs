use super::consumers::Consumer;
use super::*;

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

/// Members join a millisecond apart and beat as they are told to until the group is stable. Then
/// they leave, at the same pace. Returns how many members and partitions were looked at, and how
/// many bytes were written.
fn cost_of_consumers(is_share: bool, size: usize, partitions: i32) -> [usize; 2] {
    let mut world = World { is_share, ..World::new(&[("group.share.max.size", "5000")]) };
    world.log.batch_bytes_max = Some(1 << 20);
    world.catalog.set("t", partitions);
    VISITS.set(0);
    let mut all: Vec<_> = (0..size).map(|number| Consumer::new(&format!("m{number}"))).collect();
    let mut due: std::collections::BTreeSet<_> = (0..size).map(|at| (at as i64, at)).collect();
    let mut leaving_from = None;
    while let Some((ms, at)) = due.pop_first() {
        world.pass((ms - world.now_ms()) as u64);
        if leaving_from.is_some_and(|from| ms >= from + at as i64) {
            world.depart(&all[at], -1);
            continue;
        }
        world.beat(&mut all[at]);
        due.insert((ms + i64::from(all[at].interval_ms), at));
        let is_stable = world.turn().list(&Default::default())[0].group_state.as_str() == "Stable";
        let is_even = || all.iter().all(|it| it.owned.len() == partitions as usize / size);
        // A share group is always called stable.
        if leaving_from.is_none() && ms >= size as i64 && is_stable && (!is_share || is_even()) {
            assert!(is_even());
            leaving_from = Some(ms);
        }
    }
    [VISITS.get(), world.log.batches.iter().map(Bytes::len).sum()]
}

#[test]
fn a_consumer_group_of_ten_times_the_members_or_partitions_costs_about_ten_times_as_much() {
    assert_costs_are_in_proportion(false);
}

#[test]
fn a_share_group_of_ten_times_the_members_or_partitions_costs_about_ten_times_as_much() {
    assert_costs_are_in_proportion(true);
}

fn assert_costs_are_in_proportion(is_share: bool) {
    let [visits, bytes] = cost_of_consumers(is_share, 5000, 5000);
    let [fewer_visits, fewer_bytes] = cost_of_consumers(is_share, 500, 500);
    println!("{fewer_bytes} and {bytes} bytes");
    // Those that stay take partitions over while the others leave. Quadratic growth would be 100.
    assert!(bytes < 15 * fewer_bytes, "{fewer_bytes} and {bytes} bytes");
    let [small, large] =
        [10_000, 100_000].map(|partitions| cost_of_consumers(is_share, 10, partitions));
    for (small, large) in small.into_iter().zip(large).chain([(fewer_visits, visits)]) {
        println!("{small} and {large}");
        assert!(large <= 12 * small, "{small} and {large}");
    }
}
