//! Ends the process one way or another, recovers, and checks every promise.

use corelane::log::Journals;

use super::{Life, Subject, World};
use crate::sim::ROOT;

impl World {
    pub(super) fn restart(&mut self) {
        if self.random.u8(..6) == 0 {
            self.come_to_rest();
            self.machine.stop();
        }
        let mut lost_power = self.interrupt();
        if self.random.u8(..4) == 0 {
            self.machine.add_root();
        }
        // Between the feature levels, the journals are split and joined.
        let was_shared = self.machine.journals == Journals::Shared;
        self.machine.journals = match self.random.u8(..4) {
            0 => Journals::Shared,
            _ if was_shared => Journals::NewlyOwn,
            _ => Journals::Own,
        };
        if lost_power && self.random.u8(..3) == 0 {
            self.move_partitions();
        }
        while self.random.u8(..3) == 0 {
            self.machine.begin_recovery(self.random.usize(1..4));
            for _ in 0..self.random.usize(..400) {
                self.machine.step();
            }
            lost_power |= self.interrupt();
        }
        self.machine.start(self.random.usize(1..4)).unwrap();
        self.tasks.clear();

        let mut subjects = std::mem::take(&mut self.subjects);
        subjects.retain(|subject| self.check(&mut subject.borrow_mut(), lost_power));
        let count: usize = self.machine.shards.iter().map(|s| s.store().logs().count()).sum();
        assert_eq!(count, subjects.len(), "a deleted log has come back");
        self.subjects = subjects;
        self.check_directories();
        self.machine.shards.iter().for_each(|shard| shard.store().clear_suspicion());
    }

    /// As an operator may do while the node is stopped.
    fn move_partitions(&mut self) {
        for subject in &self.subjects {
            let (name, roots) = (subject.borrow().identity.to_string(), &self.machine.roots);
            let mut places = roots.iter().map(|root| root.join(&name));
            let to = self.random.choice(roots).unwrap().join(&name);
            let from = places.find(|path| !self.machine.disk.files(path).is_empty());
            if let Some(from) = from.filter(|from| *from != to) {
                self.machine.disk.relocate(&from, &to);
            }
        }
    }

    /// Returns whether the power went too.
    fn interrupt(&mut self) -> bool {
        let loses_power = self.random.u8(..3) > 0;
        if loses_power {
            self.machine.lose_power()
        } else {
            self.machine.crash()
        }
        loses_power
    }

    /// Returns whether the log exists, and takes what it holds as the new truth.
    fn check(&mut self, subject: &mut Subject, lost_power: bool) -> bool {
        let (name, is_live) = (subject.identity.clone(), subject.life == Life::Live);
        let Some((shard, key)) = self.machine.find(&name) else {
            assert!(!is_live || (!subject.is_known && subject.stored == 0), "{name} is gone");
            return false;
        };
        shard.store()[key].configure(subject.settings);
        let start = shard.store()[key].start();
        let end = shard.store()[key].end();
        let contents = self.machine.read_all(&name).unwrap();
        let is_suspect = self.machine.suspects.contains(&name.id());
        assert!(!is_suspect || subject.settings.flush_messages > 1, "{name} always synced");
        let promised = if lost_power && is_suspect { subject.synced } else { subject.stored };
        assert!(end >= promised, "{name} ends at {end}, and had stored {promised}");

        // A record stored after a cut proves the cut synced.
        let (history, stored) = (&subject.history, subject.stored);
        let older =
            subject.before_cuts.iter().rev().filter(|old| old.agrees_below(history, stored));
        let found = [history].into_iter().chain(older).find(|h| h.explains(&contents, start..end));
        subject.history = found.unwrap_or_else(|| panic!("{name} holds wrong records")).clone();
        assert!(start >= subject.stored_start, "{name} has deleted records again");
        subject.history.start = start;
        subject.history.truncate(end);
        subject.history.check_state(&shard.store()[key]);
        let latest =
            self.machine.block_on(async move { shard.find_latest_time(key, i64::MAX).await });
        subject.history.check_latest(start..end, latest.unwrap());

        subject.note_synced();
        subject.is_truncating = false;
        subject.life = if is_live { Life::Live } else { Life::Replaced };
        true
    }

    /// The segments hold the batches and nothing else, and no other partition has files.
    fn check_directories(&mut self) {
        let files = self.machine.disk.files(ROOT).into_keys();
        let mut segments: Vec<_> = files
            .filter(|p| p.extension().is_some_and(|e| e != "idx" && e != "journal" && e != "new"))
            .collect();
        for subject in &self.subjects {
            let subject = subject.borrow();
            let directory = subject.identity.to_string();
            let own = segments.extract_if(.., |path| path.parent().unwrap().ends_with(&directory));
            let contents: Vec<_> = own.map(|path| self.machine.disk.contents(path)).collect();
            assert!(
                subject
                    .history
                    .explains(&contents.concat(), subject.history.start..subject.history.end())
            );
        }
        assert_eq!(segments, Vec::<std::path::PathBuf>::new());
    }
}
