//! A window against a model that tracks each offset, and a partition's dealings with its coordinator.

use std::ops::Range;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{
    FencedStateEpoch, InvalidRecordState, UnknownTopicOrPartition,
};
use kafka_protocol::protocol::StrBytes;
use proptest::prelude::*;

use super::Verdict::{Finish, Release, Renew};
use super::*;
use crate::config::Delivery;
use crate::ids::{LeaderEpoch, Offset, PartitionId};

const LOCK: Duration = Duration::from_secs(30);
const RULES: Delivery = Delivery {
    lock_duration: LOCK,
    limit: 5,
    locks_max: 25,
    read_committed: false,
    may_renew: true,
};
const LOG_END: Offset = 100;

fn lock(member: u64, now: Instant) -> Lock {
    Lock { holder: Holder { member, connection: member }, until: now + LOCK }
}

fn is_deliverable(offset: Offset) -> bool {
    offset / 10 != 4
}

/// Ten records each.
fn batches(from: Offset) -> Vec<Batch> {
    let batch =
        |at| Batch { offsets: at * 10..at * 10 + 10, is_deliverable: is_deliverable(at * 10) };
    (from / 10..LOG_END / 10).map(batch).collect()
}

fn fetch(
    window: &mut Window,
    lock: Lock,
    records: i64,
    is_strict: bool,
) -> Vec<(Range<Offset>, u8)> {
    take(window, Claim { lock, records, is_strict, is_alone: true }, &RULES)
}

fn take(window: &mut Window, claim: Claim, rules: &Delivery) -> Vec<(Range<Offset>, u8)> {
    let Some((from, _)) = window.next(LOG_END, rules.locks_max) else { return Vec::new() };
    let acquired = window.acquire((from, &batches(from)), claim, rules);
    acquired.into_iter().map(|it| (it.offsets, it.deliveries)).collect()
}

fn acknowledge(
    window: &mut Window,
    lock: Lock,
    offsets: Range<Offset>,
    verdicts: &[Verdict],
) -> bool {
    let all = [Acknowledgement { offsets, verdicts: verdicts.into() }];
    window.acknowledge(&all, lock, RULES.limit).is_ok()
}

#[test]
fn a_slow_record_holds_up_neither_others_nor_its_own_redelivery() {
    let (mut window, now) = (Window::default(), Instant::now());
    let (slow, quick) = (lock(1, now), lock(2, now));
    assert_eq!(fetch(&mut window, slow, 1, true), [(0..1, 1)]);
    for expected in [1..30, 30..40, 50..80, 80..100] {
        let records = if expected.start == 30 { 10 } else { 500 };
        assert_eq!(fetch(&mut window, quick, records, false), [(expected.clone(), 1)]);
        assert!(acknowledge(&mut window, quick, expected, &[Finish]));
    }
    assert!(acknowledge(&mut window, lock(1, now + LOCK), 0..1, &[Renew]));
    window.expire_locks(RULES.limit, now + LOCK);
    assert_eq!((window.start(), fetch(&mut window, quick, 9, false)), (0, vec![]));
    window.expire_locks(RULES.limit, now + LOCK * 2);
    assert!(!acknowledge(&mut window, slow, 0..1, &[Finish]));
    assert_eq!(fetch(&mut window, quick, 9, false), [(0..1, 2)]);
}

#[test]
fn a_record_that_crashes_its_consumers_uses_up_only_its_own_deliveries() {
    for limit in 2..=10 {
        let (mut window, held) = (Window::starting_at(90), lock(1, Instant::now()));
        let claim = Claim { lock: held, records: 10, is_strict: false, is_alone: true };
        let (mut done, mut crashes) = (Vec::new(), 0);
        while let [(offsets, _), ..] = &take(&mut window, claim, &Delivery { limit, ..RULES })[..] {
            if offsets.contains(&93) {
                crashes += 1;
                window.release_where(limit, |_| true);
            } else {
                assert!(acknowledge(&mut window, held, offsets.clone(), &[Finish]));
                done.extend(offsets.clone());
            }
        }
        done.sort_unstable();
        assert_eq!((done, crashes), (vec![90, 91, 92, 94, 95, 96, 97, 98, 99], limit));
    }
}

#[test]
fn a_record_that_turns_suspect_during_a_read_does_not_join_other_partitions_records() {
    let (mut window, rules) = (Window::starting_at(90), Delivery { limit: 2, ..RULES });
    let claim =
        Claim { lock: lock(1, Instant::now()), records: 10, is_strict: false, is_alone: false };
    assert_eq!(take(&mut window, claim, &rules), [(90..100, 1)]);
    window.release_where(rules.limit, |_| true);
    assert_eq!(take(&mut window, claim, &rules), []);
    assert_eq!(take(&mut window, Claim { is_alone: true, ..claim }, &rules), [(90..91, 2)]);
}

#[test]
fn verdicts_below_the_start_are_ignored_and_the_others_keep_their_offsets() {
    let (mut window, held) = (Window::starting_at(97), lock(1, Instant::now()));
    assert_eq!(fetch(&mut window, held, 10, false), [(97..100, 1)]);
    assert!(acknowledge(&mut window, held, 95..100, &[Release, Finish, Finish, Release, Finish]));
    assert_eq!(fetch(&mut window, held, 10, false), [(98..99, 2)]);
}

#[derive(Clone, Debug)]
enum Step {
    Fetch(u64, i64, bool),
    /// The member, which of its offsets comes first, and a verdict for each.
    Acknowledge(u64, usize, Vec<Verdict>),
    Close(u64),
    FailOver,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let verdicts =
        prop::collection::vec(prop::sample::select(&[Finish, Finish, Release, Renew]), 1..8);
    let step = prop_oneof![
        4 => (0..2_u64, 1..30_i64, any::<bool>()).prop_map(|(a, b, c)| Step::Fetch(a, b, c)),
        8 => (0..2_u64, 0..20_usize, verdicts).prop_map(|(a, b, c)| Step::Acknowledge(a, b, c)),
        1 => (0..2_u64).prop_map(Step::Close),
        1 => Just(Step::FailOver),
    ];
    prop::collection::vec(step, 0..80)
}

#[derive(Clone, Copy, Default)]
struct Modelled {
    holder: Option<u64>,
    deliveries: u8,
    is_finished: bool,
}

impl Modelled {
    fn release(&mut self) {
        (self.holder, self.is_finished) = (None, self.deliveries >= RULES.limit);
    }
}

proptest! {
    #[test]
    fn each_record_is_delivered_until_it_is_finished_and_never_after(steps in steps()) {
        let (mut window, now) = (Window::default(), Instant::now());
        let mut model = [Modelled::default(); LOG_END as usize];
        for step in steps.into_iter().chain([Step::FailOver]) {
            match step {
                Step::Fetch(member, records, is_strict) => {
                    let acquired = fetch(&mut window, lock(member, now), records, is_strict);
                    let count: i64 = acquired.iter().map(|(it, _)| it.end - it.start).sum();
                    assert!(count < records + if is_strict { 1 } else { 10 });
                    for (offsets, deliveries) in acquired {
                        for it in &mut model[offsets.start as usize..offsets.end as usize] {
                            assert!(it.holder.is_none() && !it.is_finished);
                            assert_eq!(deliveries, it.deliveries + 1);
                            (it.holder, it.deliveries) = (Some(member), deliveries);
                        }
                    }
                }
                Step::Acknowledge(member, nth, verdicts) => {
                    let is_own = |it: &Modelled| it.holder == Some(member);
                    let Some(first) = (0..model.len()).filter(|&at| is_own(&model[at])).nth(nth) else { continue };
                    let end = first + verdicts.len();
                    let is_taken = acknowledge(&mut window, lock(member, now), first as i64..end as i64, &verdicts);
                    assert_eq!(is_taken, model.get(first..end).is_some_and(|all| all.iter().all(is_own)));
                    for (it, verdict) in model[first..].iter_mut().zip(verdicts).filter(|_| is_taken) {
                        match verdict {
                            Finish => (it.holder, it.is_finished) = (None, true),
                            Release => it.release(),
                            Renew => {}
                        }
                    }
                }
                Step::Close(member) => {
                    window.release_where(RULES.limit, |lock| lock.holder.member == member);
                    model.iter_mut().filter(|it| it.holder == Some(member)).for_each(Modelled::release);
                }
                Step::FailOver => {
                    window = Window::restore(&window.snapshot(None)).unwrap().0;
                    model.iter_mut().for_each(|it| it.deliveries -= u8::from(it.holder.take().is_some()));
                }
            }
        }
        let mut rest = Vec::new();
        while window.start() < LOG_END {
            for (offsets, _) in fetch(&mut window, lock(0, now), 100, false) {
                assert!(acknowledge(&mut window, lock(0, now), offsets.clone(), &[Finish]));
                rest.extend(offsets);
            }
        }
        let unfinished = (0..LOG_END).filter(|&at| is_deliverable(at) && !model[at as usize].is_finished);
        assert_eq!(rest, unfinished.collect::<Vec<_>>());
        assert_eq!((window.unfinished(), window.memory_bytes()), (0, 0));
    }

    #[test]
    fn any_bytes_are_a_snapshot_or_are_refused(bytes in prop::collection::vec(0..40_u8, 0..12)) {
        if let Some((window, _)) = Window::restore(&bytes) {
            assert!(window.start() + window.unfinished() <= window.end());
        }
    }
}

const GROUP: StrBytes = StrBytes::from_static_str("g");
const ID: PartitionId = PartitionId::EVERY;

#[test]
fn a_write_covers_only_those_who_asked_before_it_and_a_fence_confirms_nothing() {
    let (mut table, now, key) = (SharePartitions::new(1 << 20), Instant::now(), (&GROUP, ID));
    assert!(table.open(key, LeaderEpoch(1), RULES, now));
    let (offer, effects) = table.update(key, |it| it.offer(0..LOG_END, true, now)).unwrap();
    assert!(offer == Offer::Nothing(None) && effects.starts_calls);
    assert_eq!(table.next_call(&GROUP).unwrap().requests[0].write, None);
    let ((), effects) = table.update(key, |it| it.on_loaded(7, Window::default(), false)).unwrap();
    assert!(effects.wakes_watchers);

    let mut offer = || table.update(key, |it| it.offer(0..LOG_END, true, now)).unwrap().0;
    let (Offer::Records(plan), Offer::Busy(_)) = (offer(), offer()) else { panic!("one reads") };
    let mut store = || table.update(key, SharePartition::store).unwrap().0;
    let _sharing = (store(), store());
    let call = table.next_call(&GROUP).unwrap();
    assert_eq!((call.requests.len(), call.waiting[0].len()), (1, 2));
    let (mut late, effects) = table.update(key, SharePartition::store).unwrap();
    assert!(!effects.starts_calls && late.try_recv() == Ok(None));

    table.update(key, |it| it.on_refused(FencedStateEpoch, now));
    assert!(late.try_recv().is_err());
    let claim = Claim { lock: lock(1, now), records: 1, is_strict: true, is_alone: false };
    table.update(key, |it| {
        assert_eq!(it.acknowledge(&[], claim.lock), Err(InvalidRecordState));
        it.on_loaded(8, Window::default(), false);
        assert!(it.acquire(plan, (&batches(0), 1000), claim).is_empty());
    });
}

#[test]
fn the_table_opens_no_partition_past_its_memory_and_gives_all_of_it_back() {
    let (mut table, now) = (SharePartitions::new(64 << 10), Instant::now());
    let mut open = |index| {
        let key = (&GROUP, PartitionId { index, ..ID });
        table.open(key, LeaderEpoch(1), RULES, now) && table.update(key, |_| ()).is_some()
    };
    let opened = (0..1000).take_while(|&index| open(index)).count();
    assert!((10..50).contains(&opened) && !table.is_full(), "{opened}");
    while let Some((group, id)) = table.after(None) {
        table.remove(&group, id);
    }
    assert!(table.next_call(&GROUP).is_none());
    assert_eq!(table.memory_bytes(), 0);
}

#[test]
fn groups_that_do_not_exist_make_way_for_those_that_do() {
    let (mut table, now) = (SharePartitions::new(64 << 10), Instant::now());
    let mut load = |group: &StrBytes, answer: &dyn Fn(&mut SharePartition)| {
        assert!(table.open((group, ID), LeaderEpoch(1), RULES, now), "{group:?}");
        table.update((group, ID), |_| ());
        assert!(table.next_call(group).is_some());
        table.update((group, ID), answer);
        assert!(table.next_call(group).is_none());
    };
    let refuse = |it: &mut SharePartition| it.on_refused(UnknownTopicOrPartition, now);
    load(&GROUP, &|it| {
        refuse(it);
        it.on_loaded(7, Window::default(), false);
    });
    (0..100).for_each(|number| load(&format!("missing-{number}").into(), &refuse));
    assert_eq!(table.update((&GROUP, ID), |it| it.token()).unwrap().0, Some(7));
}
