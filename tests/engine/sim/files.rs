//! Files and directories that remember what has not been synced, and can lose it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;

use super::filler;

const SECTOR_BYTES: usize = 512;

/// Contents that change in steps, of which a prefix is synced.
pub trait Contents: Clone + Default {
    type Change;

    fn apply(&mut self, change: &Self::Change);
    /// Applies as much of an unsynced change as a power cut lets through.
    fn apply_torn(&mut self, change: &Self::Change, random: &mut Rng);
}

pub struct Volatile<C: Contents> {
    pub current: C,
    synced: C,
    /// Each with whether it was written through.
    unsynced: Vec<(C::Change, bool)>,
    synced_count: usize,
}

impl<C: Contents> Default for Volatile<C> {
    fn default() -> Self {
        Self { current: C::default(), synced: C::default(), unsynced: Vec::new(), synced_count: 0 }
    }
}

impl<C: Contents> Volatile<C> {
    pub fn change(&mut self, change: C::Change, is_written_through: bool) {
        self.current.apply(&change);
        self.unsynced.push((change, is_written_through));
    }

    /// The number of changes so far: a sync vouches only for those made before it began.
    pub fn sync_all(&mut self) {
        self.sync(self.version());
    }

    pub fn version(&self) -> usize {
        self.synced_count + self.unsynced.len()
    }

    pub fn sync(&mut self, version: usize) {
        let count = version.saturating_sub(self.synced_count);
        self.unsynced.drain(..count).for_each(|(change, _)| self.synced.apply(&change));
        self.synced_count += count;
    }

    /// Syncs only the change that was made at `version`.
    pub fn sync_one(&mut self, version: usize) {
        if let Some(at) = version.checked_sub(self.synced_count) {
            self.unsynced[at].1 = true;
        }
    }

    /// What is sure to survive a power loss.
    pub fn durable(&self) -> C {
        let mut durable = self.synced.clone();
        let through = self.unsynced.iter().filter(|(_, is_through)| *is_through);
        through.for_each(|(change, _)| durable.apply(change));
        durable
    }

    fn lose_power(&mut self, random: &mut Rng) -> usize {
        let at_risk = self.unsynced.iter().filter(|(_, is_through)| !is_through).count();
        for (change, is_written_through) in self.unsynced.drain(..) {
            if is_written_through {
                self.synced.apply(&change);
            } else {
                self.synced.apply_torn(&change, random);
            }
        }
        self.current = self.synced.clone();
        at_risk
    }
}

#[derive(Clone, Default)]
pub struct Data(pub Vec<u8>);

pub enum Edit {
    Write(usize, Vec<u8>),
    SetLen(usize),
}

impl Volatile<Data> {
    /// The bit stays flipped whatever a power loss keeps.
    pub fn flip(&mut self, position: usize, bit: u8) {
        let written = self.unsynced.iter_mut().filter_map(|(edit, _)| match edit {
            Edit::Write(start, bytes) => bytes.get_mut(position.checked_sub(*start)?),
            Edit::SetLen(_) => None,
        });
        let kept = [&mut self.current, &mut self.synced].map(|data| data.0.get_mut(position));
        written.chain(kept.into_iter().flatten()).for_each(|byte| *byte ^= 1 << bit);
    }
}

impl Contents for Data {
    type Change = Edit;

    fn apply(&mut self, edit: &Edit) {
        let (Edit::Write(reach, _) | Edit::SetLen(reach)) = *edit;
        self.0.extend_from_slice(&vec![0; reach.saturating_sub(self.0.len())]);
        let Edit::Write(position, bytes) = edit else { return self.0.truncate(reach) };
        let (over, beyond) = bytes.split_at(bytes.len().min(self.0.len() - position));
        self.0[*position..][..over.len()].copy_from_slice(over);
        self.0.extend_from_slice(beyond);
    }

    fn apply_torn(&mut self, edit: &Edit, random: &mut Rng) {
        match (edit, random.u8(..3)) {
            (_, 0) => {}
            (Edit::Write(position, bytes), 1) => {
                let len = self.0.len();
                self.apply(&Edit::SetLen(len.max(position + bytes.len())));
                let sectors = self.0[*position..].chunks_mut(SECTOR_BYTES);
                for (old, new) in sectors.zip(bytes.chunks(SECTOR_BYTES)) {
                    match random.u8(..4) {
                        0 => {}
                        1 => old.copy_from_slice(filler(random, SECTOR_BYTES)),
                        _ => old.copy_from_slice(new),
                    }
                }
                if random.bool() {
                    self.0.truncate(len);
                }
            }
            _ => self.apply(edit),
        }
    }
}

#[derive(Clone, Default)]
pub struct Names(pub BTreeMap<String, Node>);

/// Takes away one name and gives another, in one step.
pub struct Rename {
    pub from: Option<String>,
    pub to: Option<(String, Node)>,
}

impl Contents for Names {
    type Change = Rename;

    fn apply(&mut self, rename: &Rename) {
        if let Some(name) = &rename.from {
            self.0.remove(name);
        }
        self.0.extend(rename.to.clone());
    }

    fn apply_torn(&mut self, rename: &Rename, random: &mut Rng) {
        if random.bool() {
            self.apply(rename);
        }
    }
}

pub type FileNode = Rc<RefCell<Volatile<Data>>>;
pub type DirectoryNode = Rc<RefCell<Volatile<Names>>>;

#[derive(Clone)]
pub enum Node {
    File(FileNode),
    Directory(DirectoryNode),
}

impl Node {
    pub fn len(&self) -> u64 {
        if let Self::File(file) = self { file.borrow().current.0.len() as u64 } else { 0 }
    }

    /// A copy of what it holds now, all of it synced.
    pub fn snapshot(&self) -> Self {
        fn settled<C: Contents>(contents: C) -> Rc<RefCell<Volatile<C>>> {
            let volatile =
                Volatile { current: contents.clone(), synced: contents, ..Volatile::default() };
            Rc::new(volatile.into())
        }
        match self {
            Self::File(file) => Self::File(settled(file.borrow().current.clone())),
            Self::Directory(directory) => {
                let children = &directory.borrow().current.0;
                let copies = children.iter().map(|(name, child)| (name.clone(), child.snapshot()));
                Self::Directory(settled(Names(copies.collect())))
            }
        }
    }

    /// Returns the number of changes that were not synced.
    pub fn lose_power(&self, random: &mut Rng) -> usize {
        match self {
            Self::File(file) => file.borrow_mut().lose_power(random),
            Self::Directory(directory) => {
                let own = directory.borrow_mut().lose_power(random);
                let children = &directory.borrow().current.0;
                own + children.values().map(|child| child.lose_power(random)).sum::<usize>()
            }
        }
    }
}
