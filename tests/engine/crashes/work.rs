//! The things that happen to logs while the process runs.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use corelane::ids::LeaderEpoch;
use corelane::log::{Limit, LogKey, LogSettings, ReadError, Storage, TICK};

use super::{Life, Subject, World};
use crate::sim::{Task, identity};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// A subject whose log is in its store.
struct Target {
    subject: Rc<RefCell<Subject>>,
    shard: Rc<Storage>,
    key: LogKey,
}

/// `None` if the log changed meanwhile.
fn unless_disturbed<T>(result: Result<T, ReadError>) -> Option<T> {
    match result {
        Err(ReadError::Changed) => None,
        other => Some(other.unwrap()),
    }
}

impl World {
    pub(super) fn act(&mut self) {
        match (self.random.u8(..100), self.pick()) {
            (0..3, _) | (_, None) => self.create(),
            (3, Some(target)) => self.delete(&target),
            (4..12, Some(target)) if target.subject.borrow().life == Life::Replaced => {
                self.delete(&target);
            }
            (4..9, Some(target)) => self.truncate(target),
            (9..20, Some(target)) => self.read(target),
            (20..24, Some(target)) => self.search(target),
            (24..30, _) => self.machine.tick(TICK),
            (30..34, _) => self.machine.tick(Duration::from_secs(31)),
            (34, _) => self.come_to_rest(),
            (35..42, Some(Target { shard, key, .. })) => {
                let log = &mut shard.store()[key];
                log.raise_high_watermark(self.random.i64(0..=log.stored()));
                if self.random.bool() {
                    log.note_consumer(self.machine.clock.now());
                }
            }
            (_, Some(target)) => self.append(&target),
        }
        let steps = if self.random.u8(..8) == 0 { 100 } else { 10 };
        for _ in 0..self.random.usize(..steps) {
            self.machine.step();
        }
        self.note_promises();
    }

    fn targets(&self) -> Vec<Target> {
        let present = self.subjects.iter().filter(|s| s.borrow().life != Life::Deleted);
        let target = |subject: &Rc<RefCell<Subject>>| {
            let (shard, key) = self.machine.find(&subject.borrow().identity).unwrap();
            Target { subject: subject.clone(), shard, key }
        };
        present.map(target).collect()
    }

    fn pick(&mut self) -> Option<Target> {
        let targets = self.targets();
        self.random.choice(targets)
    }

    fn note_promises(&self) {
        for Target { subject, shard, key } in self.targets() {
            let (mut subject, stored) = (subject.borrow_mut(), shard.store()[key].stored());
            if stored > subject.stored && subject.settings.flush_messages == 1 {
                subject.synced = stored;
                subject.is_known = true;
            }
            subject.stored = stored;
        }
    }

    fn create(&mut self) {
        self.version += 1;
        let name = self.random.choice(NAMES).unwrap();
        let identity = identity(name, self.version, self.random.u32(..6));
        let shard = self.machine.shards[identity.lane().shard(self.machine.shards.len())].clone();
        for old in self.targets() {
            if old.subject.borrow().identity.to_string() == identity.to_string() {
                old.subject.borrow_mut().life = Life::Replaced;
                if Rc::ptr_eq(&old.shard, &shard) || self.random.bool() {
                    self.delete(&old);
                }
            }
        }
        let settings = LogSettings {
            segment_bytes: self.random.choice([2000, 30_000, 400_000]).unwrap(),
            flush_messages: self.random.choice([1, 1, 7, u64::MAX]).unwrap(),
            ..LogSettings::default()
        };
        shard.store().create(identity.clone(), settings);
        self.subjects.push(Rc::new(RefCell::new(Subject {
            identity,
            settings,
            life: Life::Live,
            epoch: LeaderEpoch(0),
            history: Default::default(),
            before_cut: None,
            stored: 0,
            synced: 0,
            is_known: false,
            is_truncating: false,
        })));
    }

    fn delete(&mut self, target: &Target) {
        target.subject.borrow_mut().life = Life::Deleted;
        target.shard.store().delete(target.key);
    }

    fn append(&mut self, Target { subject, shard, key }: &Target) {
        let subject = &mut *subject.borrow_mut();
        if subject.is_truncating {
            return;
        }
        subject.epoch.0 += i32::from(self.random.u8(..10) == 0);
        for _ in 0..self.random.u8(1..4) {
            let (base, now_ms) = (subject.history.end(), self.machine.clock.now_ms());
            let batch = subject.history.extend(&mut self.random, subject.epoch, now_ms);
            if self.random.bool() {
                shard.store().append_replicated(*key, &batch);
            } else {
                assert_eq!(shard.store().append(*key, &batch, subject.epoch), base);
            }
        }
    }

    fn truncate(&mut self, Target { subject, shard, key }: Target) {
        if std::mem::replace(&mut subject.borrow_mut().is_truncating, true) {
            return;
        }
        let end = subject.borrow().history.end();
        let reach = if self.random.bool() { end.min(10) } else { end };
        let offset = end - self.random.i64(0..=reach);
        self.spawn(async move {
            let cut = unless_disturbed(shard.find_cut(key, offset).await);
            let subject = &mut *subject.borrow_mut();
            subject.is_truncating = false;
            let Some(cut) = cut else { return };
            assert_eq!(cut.is_some(), offset < end);
            let Some(cut) = cut else { return };
            shard.store().truncate(key, cut);
            subject.before_cut = Some(subject.history.clone());
            subject.history.truncate(offset);
            subject.history.check_state(&shard.store()[key]);
            subject.epoch.0 += 1;
            subject.stored = subject.history.end();
            subject.synced = subject.history.end();
        });
    }

    fn read(&mut self, Target { subject, shard, key }: Target) {
        let end = subject.borrow().history.end();
        let from = self.random.i64(0..=end);
        let limit = Limit {
            end: self.random.i64(from..=end),
            bytes: self.random.choice([0, 500, 20_000, 1 << 20]).unwrap(),
            at_least_one: self.random.bool(),
        };
        if let Some(records) = shard.store().read_hot(key, from, limit) {
            subject.borrow().history.check_read(from, limit, &records);
        }
        self.spawn(async move {
            if let Some(records) = unless_disturbed(shard.read(key, from, limit).await) {
                subject.borrow().history.check_read(from, limit, &records);
            }
        });
    }

    fn search(&mut self, Target { subject, shard, key }: Target) {
        let timestamp = self.machine.clock.now_ms() - self.random.i64(0..100_000);
        self.spawn(async move {
            // What is appended during a search may or may not be found.
            let expected = subject.borrow().history.find_time(timestamp);
            if let Some(found) = unless_disturbed(shard.find_time(key, timestamp).await) {
                assert!(
                    found == expected || found == subject.borrow().history.find_time(timestamp)
                );
            }
        });
    }

    fn spawn(&mut self, work: impl Future<Output = ()> + 'static) {
        self.tasks.push(self.machine.executor.spawn(work));
    }

    /// Everything completes, and is synced.
    pub(super) fn come_to_rest(&mut self) {
        for target in self.targets() {
            if target.subject.borrow().life == Life::Replaced {
                self.delete(&target);
            }
        }
        self.machine.settle();
        for Target { shard, key, .. } in self.targets() {
            let log = &shard.store()[key];
            assert_eq!(log.stored(), log.end(), "a commit needs no tick");
        }
        let tasks = std::mem::take(&mut self.tasks);
        self.machine.tick_until(|_| tasks.iter().all(Task::is_done));
        self.machine.tick(TICK);
        self.machine.settle();
        self.subjects.retain(|subject| subject.borrow().life == Life::Live);
        for subject in &self.subjects {
            subject.borrow_mut().note_synced();
        }
    }
}

impl Subject {
    pub(super) fn note_synced(&mut self) {
        self.before_cut = None;
        (self.stored, self.synced) = (self.history.end(), self.history.end());
        self.is_known = true;
    }
}
