//! The things that happen to logs while the process runs.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use corelane::config::{Cleanup, TopicConfig};
use corelane::ids::LeaderEpoch;
use corelane::log::{AppendOrigin, Limit, LogKey, LogSettings, ReadError, Storage, TICK};

use super::model::History;
use super::{Life, Subject, World};
use crate::sim::{CountingHost, Task, identity};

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
            (35..45, Some(target)) => self.commit(&target),
            (45..49, Some(target)) => self.drop_front(&target),
            (49..58, Some(target)) if target.subject.borrow().settings.cleanup.compacts => {
                self.compact(target)
            }
            (58..61, Some(target)) => self.purge(target),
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
            subject.stored_start = shard.store()[key].stored_start();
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
            cleanup: Cleanup {
                compacts: self.random.bool(),
                retention_ms: self.random.choice([None, Some(200_000)]).unwrap(),
                retention_bytes: self.random.choice([None, Some(20_000)]).unwrap(),
                file_delete_delay: Duration::from_secs(self.random.u64(..2)),
                segment_ms: self.random.choice([20_000, i64::MAX]).unwrap(),
                delete_retention_ms: self.random.i64(0..40_000),
                ..TopicConfig::default().cleanup
            },
            ..LogSettings::default()
        };
        shard.store().create(identity.clone(), settings);
        self.subjects.push(Rc::new(RefCell::new(Subject {
            identity,
            settings,
            life: Life::Live,
            epoch: LeaderEpoch(0),
            history: Default::default(),
            before_cuts: Vec::new(),
            stored_start: 0,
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
                shard.store().append(*key, &batch, AppendOrigin::Leader);
            } else {
                assert_eq!(
                    shard.store().append(*key, &batch, AppendOrigin::Client(subject.epoch)),
                    base
                );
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
            let log = &shard.store()[key];
            assert!(
                log.end() <= offset
                    && (subject.settings.cleanup.compacts
                        || log.end() == 0
                        || log.end() > offset - 3)
            );
            subject.before_cuts.push(subject.history.clone());
            if log.end() == 0 {
                subject.history = History::default();
            } else {
                subject.history.truncate(log.end());
            }
            subject.history.check_state(log);
            subject.epoch.0 += 1;
            (subject.stored_start, subject.stored) = (log.stored_start(), log.stored());
            subject.synced = log.stored();
        });
    }

    fn commit(&mut self, Target { subject, shard, key }: &Target) {
        let (log, subject) = (&mut shard.store()[*key], &mut *subject.borrow_mut());
        log.raise_high_watermark(log.end() - self.random.i64(0..5));
        if subject.settings.cleanup.compacts {
            subject.history.allow_compaction(log.high_watermark());
        }
        if self.random.bool() {
            log.note_consumer(log.end(), self.machine.clock.now());
        }
    }

    fn drop_front(&mut self, Target { subject, shard, key }: &Target) {
        let (mut store, subject) = (shard.store(), &mut *subject.borrow_mut());
        let (start, end, committed) =
            (store[*key].start(), store[*key].end(), store[*key].high_watermark());
        match self.random.u8(..8) {
            0 if !subject.is_truncating => {
                let at = end + self.random.i64(1..10);
                store.restart(*key, at);
                subject
                    .before_cuts
                    .push(std::mem::replace(&mut subject.history, History::starting_at(at)));
                return;
            }
            1..4 => drop(store.advance_start(*key, self.random.i64(start..=end))),
            _ => drop(store.enforce_retention(*key)),
        }
        subject.history.start = store[*key].start();
        assert!((start..=committed).contains(&subject.history.start));
    }

    fn compact(&mut self, Target { shard, key, .. }: Target) {
        let map_bytes = self.random.choice([0, 100, 1 << 20]).unwrap();
        shard.store().allow_format_2();
        shard.store().roll_if_aged(key);
        self.spawn(async move {
            unless_disturbed(shard.compact(key, map_bytes, &CountingHost::default()).await);
        });
    }

    fn purge(&mut self, Target { shard, key, .. }: Target) {
        self.spawn(async move {
            unless_disturbed(shard.purge(key, &CountingHost::default()).await);
        });
    }

    fn read(&mut self, Target { subject, shard, key }: Target) {
        let (start, end) = (subject.borrow().history.start, subject.borrow().history.end());
        let from = self.random.i64(start..=end);
        let limit = Limit {
            end: self.random.i64(from..=end),
            bytes: self.random.choice([0, 500, 20_000, 1 << 20]).unwrap(),
            at_least_one: self.random.bool(),
        };
        if let Some(records) = shard.store().read_hot(key, from, limit) {
            subject.borrow().history.check_read(from, limit, &records);
        }
        self.spawn(async move {
            // A cut may have come first, and what is appended during the read may be left out.
            let limit = Limit { end: limit.end.min(subject.borrow().history.end()), ..limit };
            match shard.read(key, from, limit).await {
                Ok(records) => subject.borrow().history.check_read(from, limit, &records),
                Err(ReadError::BeforeStart) => assert!(from < subject.borrow().history.start),
                failed => assert!(unless_disturbed(failed).is_none()),
            }
        });
    }

    fn search(&mut self, Target { subject, shard, key }: Target) {
        let timestamp = self.machine.clock.now_ms() - self.random.i64(0..100_000);
        self.spawn(async move {
            // What is appended or dropped during a search may or may not be found.
            let (start, end) = (subject.borrow().history.start, subject.borrow().history.end());
            if let Some(found) = unless_disturbed(shard.find_time(key, timestamp, i64::MAX).await) {
                let history = &subject.borrow().history;
                history.check_search(history.start..end, timestamp, found);
                assert!(found.is_none_or(|at| at.offset >= start));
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
        self.before_cuts.clear();
        (self.stored, self.synced) = (self.history.end(), self.history.end());
        (self.stored_start, self.is_known) = (self.history.start, true);
    }
}
