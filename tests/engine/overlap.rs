//! Commits, bypasses, syncs and a checkpoint's steps that are all under way at once.

use std::time::Duration;

use corelane::ids::{LeaderEpoch, Offset};
use corelane::log::{AppendOrigin, Identity, LogSettings, TICK};
use corelane::wire::batch::stamp;

use crate::damage::{JOURNAL, find};
use crate::sim::{Machine, batch, filler, for_each_seed, identity};
use crate::storage::Fixture;

/// More than may bypass the journal at once.
const LOGS: u64 = 12;

/// A log, and every batch that it was given.
struct Subject {
    identity: Identity,
    always_syncs: bool,
    batches: Vec<Vec<u8>>,
}

impl Subject {
    fn create(machine: &Machine, number: u64, always_syncs: bool) -> Self {
        let identity = identity(&format!("t{number}"), number + 1, 0);
        let flush_messages = if always_syncs { 1 } else { u64::MAX };
        let settings =
            LogSettings { flush_messages, segment_bytes: 600_000, ..LogSettings::default() };
        machine.shards[0].store().create(identity.clone(), settings);
        Self { identity, always_syncs, batches: Vec::new() }
    }

    fn append(&mut self, machine: &Machine, value: &[u8]) {
        let ((shard, key), mut batch) =
            (machine.find(&self.identity).unwrap(), batch(0, value).to_vec());
        stamp(&mut batch, self.batches.len() as Offset, LeaderEpoch(0));
        shard.store().append(key, &batch, AppendOrigin::Leader);
        self.batches.push(batch);
    }

    fn stored(&self, machine: &Machine) -> Offset {
        let (shard, key) = machine.find(&self.identity).unwrap();
        shard.store()[key].stored()
    }
}

/// Lets a record wait for the disk for a second and a half.
fn make_the_disk_the_limit(machine: &mut Machine, subject: &mut Subject) {
    machine.disk.hold("journal");
    subject.append(machine, &[0; 5000]);
    for _ in 0..30 {
        machine.settle();
        machine.tick(TICK);
    }
    machine.disk.release("journal");
    machine.settle();
}

#[test]
fn runs_of_middling_size_are_written_once_only_while_the_disk_is_the_limit() {
    const MIDDLING: usize = 70_000;
    let mut machine = Machine::new(1);
    machine.start(1).unwrap();
    let mut subjects: Vec<_> = (0..LOGS).map(|n| Subject::create(&machine, n, true)).collect();
    let bypassed_runs = |machine: &mut Machine, subjects: &mut [Subject], len| {
        let before = machine.shards[0].store().bypassed_bytes();
        subjects.iter_mut().for_each(|subject| subject.append(machine, &vec![1; len]));
        machine.settle();
        assert!(subjects.iter().all(|it| it.stored(machine) == it.batches.len() as Offset));
        (machine.shards[0].store().bypassed_bytes() - before) / len as u64
    };
    assert_eq!(bypassed_runs(&mut machine, &mut subjects, MIDDLING), 0);
    make_the_disk_the_limit(&mut machine, &mut subjects[0]);
    assert_eq!(bypassed_runs(&mut machine, &mut subjects, MIDDLING), LOGS);
    assert_eq!(bypassed_runs(&mut machine, &mut subjects, 10_000), 0);
    (0..10).for_each(|_| machine.tick(TICK));
    assert_eq!(bypassed_runs(&mut machine, &mut subjects, MIDDLING), 0);
}

#[test]
fn a_power_loss_may_keep_a_commit_and_lose_the_one_before_it() {
    let keeps_only_the_later = |seed| {
        let mut machine = Machine::new(seed);
        machine.memory_bytes = 16 << 20;
        machine.start(1).unwrap();
        let mut subject = Subject::create(&machine, 0, true);
        subject.append(&machine, b"acknowledged");
        machine.settle();
        for value in [&b"earlier"[..], &b"later".repeat(24_000)] {
            subject.append(&machine, value);
            while machine.executor.step() {}
        }
        let is_kept = |machine: &Machine, text| {
            find(&machine.disk.durable_contents(JOURNAL.as_ref()), text).is_some()
        };
        while !is_kept(&machine, "earlier") && !is_kept(&machine, "later") {
            assert!(machine.step());
        }
        assert_eq!(subject.stored(&machine), 1);
        machine.lose_power();
        let has_gap = is_kept(&machine, "later") && !is_kept(&machine, "earlier");
        machine.start(1).unwrap();
        let end = subject.stored(&machine) as usize;
        assert!(machine.suspects.is_empty() && (end == 1 || (end > 1 && !has_gap)));
        assert!(machine.read_all(&subject.identity).unwrap() == subject.batches[..end].concat());
        has_gap
    };
    assert!((0..40).filter(|&seed| keeps_only_the_later(seed)).count() > 0);
}

#[test]
fn a_crash_among_busy_logs_loses_nothing_stored_and_is_not_taken_for_damage() {
    for_each_seed(60, |seed| {
        let (mut machine, mut random) = (Machine::new(seed), fastrand::Rng::with_seed(seed));
        machine.memory_bytes = 16 << 20;
        machine.start(1).unwrap();
        let create = |number| Subject::create(&machine, number, seed % 2 == 0 || number % 2 == 0);
        let mut subjects: Vec<_> = (0..LOGS).map(create).collect();
        machine.tick(TICK);
        machine.settle();
        if seed % 3 > 0 {
            make_the_disk_the_limit(&mut machine, &mut subjects[0]);
        }
        for _ in 0..random.usize(20..200) {
            let len = random.choice([100, 5000, 20_000, 20_000, 70_000, 140_000]).unwrap();
            subjects[random.usize(..LOGS as usize)].append(&machine, filler(&mut random, len));
            match random.u8(..60) {
                0 => machine.tick(Duration::from_secs(31)),
                1..6 => machine.tick(TICK),
                _ => {}
            }
            (0..random.usize(..12)).for_each(|_| _ = machine.step());
        }
        let stored: Vec<_> = subjects.iter().map(|it| it.stored(&machine)).collect();
        let loses_power = random.u8(..4) > 0;
        if loses_power {
            machine.lose_power()
        } else {
            machine.crash()
        }
        machine.start(1).unwrap();

        for (subject, stored) in subjects.iter().zip(stored) {
            let (name, end) = (&subject.identity, subject.stored(&machine));
            let is_suspect = machine.suspects.contains(&name.id());
            assert!(!is_suspect || (loses_power && !subject.always_syncs), "{name} is suspect");
            assert!(end >= stored || is_suspect, "{name} ends at {end}, and had stored {stored}");
            let contents = machine.read_all(name).unwrap();
            assert!(contents == subject.batches[..end as usize].concat(), "{name} is wrong");
        }
    });
}

#[test]
fn an_unsynced_commit_does_not_wait_for_the_sync_of_earlier_ones() {
    let overtakes = |round: usize| {
        let mut log = Fixture::new();
        log.configure(|settings| settings.flush_messages = u64::MAX);
        // Each number of commits gives the disk another order of events.
        log.append(1 + round, 10);
        log.commit(&batch(0, "earlier"));
        log.machine.tick(TICK);
        while log.machine.executor.step() {}
        let (shard, key) = log.find();
        shard.store().append(key, &batch(0, "later"), AppendOrigin::Client(LeaderEpoch(0)));
        while !shard.store()[key].is_end_stored() {
            assert!(log.machine.step());
        }
        find(&log.machine.disk.durable_contents(JOURNAL.as_ref()), "earlier").is_none()
    };
    assert!((0..25).any(overtakes));
}

#[test]
fn a_checkpoint_in_steps_has_each_log_as_it_was_when_it_began() {
    for_each_seed(4, |seed| {
        let mut machine = Machine::new(seed);
        machine.start(1).unwrap();
        let mut subjects: Vec<_> = (0..200).map(|n| Subject::create(&machine, n, true)).collect();
        // Their last blocks make the checkpoint longer than one write.
        subjects.iter_mut().for_each(|subject| subject.append(&machine, &[1; 3500]));
        machine.settle();
        machine.tick(Duration::from_secs(31));
        for subject in subjects.iter_mut().rev() {
            machine.step();
            subject.append(&machine, b"meanwhile");
        }
        machine.settle();
        assert!(machine.disk.contents("/checkpoint/shard-0").len() > 1 << 20);
        machine.lose_power();
        machine.start(1).unwrap();
        for subject in &subjects {
            assert!(machine.read_all(&subject.identity).unwrap() == subject.batches.concat());
        }
    });
}
