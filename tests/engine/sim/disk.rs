//! A disk in memory. Each operation takes effect, and later completes, in seeded order.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use corelane::log::{BLOCK_BYTES, Disk, File, Io, Mode, Signal};

use super::files::{DirectoryNode, Edit, FileNode, Node, Rename};

#[derive(Clone)]
pub struct MemoryDisk(Rc<Device>);

struct Device {
    root: DirectoryNode,
    random: RefCell<fastrand::Rng>,
    /// By the time at which they are due, which counts steps.
    events: RefCell<Vec<(u64, Event)>>,
    time: Cell<u64>,
    held: RefCell<Vec<&'static str>>,
    /// Each open file holds a clone.
    descriptors: Rc<()>,
    descriptors_max: Cell<usize>,
    /// The modes in which each file has been opened.
    opens: RefCell<BTreeMap<PathBuf, Vec<Mode>>>,
    garbles_cached_reads: Cell<bool>,
    is_cache_empty: Cell<bool>,
    read_bytes: Cell<usize>,
    written_bytes: Cell<usize>,
    rewrites_begun: Cell<usize>,
    capacity: Cell<u64>,
    /// A file, and the position from which its reads fail.
    unreadable: RefCell<Option<(PathBuf, u64)>>,
    /// The writes and syncs that succeed before one fails. It is negative from then on.
    spared: Cell<isize>,
    broken: RefCell<BTreeMap<PathBuf, Breakage>>,
}

/// What becomes of every operation under a directory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Breakage {
    Fails,
    Hangs,
}

struct Event {
    path: Rc<Path>,
    action: Box<dyn FnOnce()>,
}

struct MemoryFile {
    disk: MemoryDisk,
    path: PathBuf,
    node: FileNode,
    mode: Mode,
    _descriptor: Rc<()>,
}

fn failure(kind: ErrorKind, path: &Path) -> io::Error {
    io::Error::new(kind, format!("{}: {kind}", path.display()))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().to_owned()
}

impl MemoryDisk {
    /// An empty disk, whose root is `/`.
    pub fn new(seed: u64) -> Self {
        Self(Rc::new(Device {
            root: DirectoryNode::default(),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            events: RefCell::default(),
            time: Cell::new(0),
            held: RefCell::default(),
            descriptors: Rc::default(),
            descriptors_max: Cell::new(usize::MAX),
            opens: RefCell::default(),
            garbles_cached_reads: Cell::new(false),
            is_cache_empty: Cell::new(false),
            read_bytes: Cell::new(0),
            written_bytes: Cell::new(0),
            rewrites_begun: Cell::new(0),
            capacity: Cell::new(u64::MAX),
            unreadable: RefCell::default(),
            spared: Cell::new(isize::MAX),
            broken: RefCell::default(),
        }))
    }

    /// Another disk with what this one holds now.
    pub fn snapshot(&self, seed: u64) -> Self {
        let Node::Directory(root) = Node::Directory(self.0.root.clone()).snapshot() else {
            unreachable!("a directory's copy is one")
        };
        let copy = Self::new(seed);
        copy.0.root.swap(&root);
        copy
    }

    /// Takes the next step of some operation. False if there is none to take.
    pub fn step(&self) -> bool {
        let is_held = |event: &Event| {
            self.0.held.borrow().iter().any(|text| event.path.to_str().unwrap().contains(text))
        };
        let next = self.0.events.borrow().iter().position(|(_, event)| !is_held(event));
        let Some(next) = next else { return false };
        let (due, event) = self.0.events.borrow_mut().remove(next);
        self.0.time.set(self.0.time.get().max(due));
        (event.action)();
        true
    }

    pub fn is_busy(&self) -> bool {
        !self.0.events.borrow().is_empty()
    }

    /// Stops the operations on paths that contain `text`.
    pub fn hold(&self, text: &'static str) {
        self.0.held.borrow_mut().push(text);
    }

    pub fn release(&self, text: &str) {
        self.0.held.borrow_mut().retain(|held| *held != text);
    }

    /// A write that would take all files together past this fails, and changes nothing.
    pub fn limit_bytes(&self, capacity: u64) {
        self.0.capacity.set(capacity);
    }

    pub fn room(&self) -> u64 {
        match self.0.capacity.get() {
            u64::MAX => u64::MAX,
            capacity => capacity.saturating_sub(self.files("/").values().sum()),
        }
    }

    pub fn fail_reads(&self, path: &str, from: u64) {
        self.0.unreadable.replace(Some((path.into(), from)));
    }

    /// The write or sync after the next `count` fails, and changes nothing.
    pub fn fail_once_after(&self, count: usize) {
        self.0.spared.set(count as isize);
    }

    pub fn break_directory(&self, path: &Path, breakage: Breakage) {
        self.0.broken.borrow_mut().insert(path.into(), breakage);
    }

    /// It has lost power meanwhile.
    pub fn mend_directory(&self, path: &Path) {
        self.0.broken.borrow_mut().remove(path);
        self.find(path).unwrap().lose_power(&mut self.0.random.borrow_mut());
    }

    fn breakage(&self, path: &Path) -> Option<Breakage> {
        self.0.broken.borrow().iter().find(|(root, _)| path.starts_with(root)).map(|(_, it)| *it)
    }

    /// Moves a directory durably, as an operator does between runs.
    pub fn relocate(&self, from: &Path, to: &Path) {
        self.link(to, self.find(from).unwrap()).unwrap();
        self.relink(from, Rename { from: Some(name_of(from)), to: None }).unwrap();
        for path in [from, to] {
            self.directory(path.parent().unwrap()).unwrap().borrow_mut().sync_all();
        }
    }

    /// Puts an empty directory at `path`, durably.
    pub fn format(&self, path: &Path) {
        self.0.broken.borrow_mut().remove(path);
        self.link(path, Node::Directory(DirectoryNode::default())).unwrap();
        self.directory(path.parent().unwrap()).unwrap().borrow_mut().sync_all();
    }

    pub fn has_failed(&self) -> bool {
        self.0.spared.get() < 0
    }

    pub fn limit_descriptors(&self, count: usize) {
        self.0.descriptors_max.set(count);
    }

    pub fn open_descriptors(&self) -> usize {
        Rc::strong_count(&self.0.descriptors) - 1
    }

    /// The process is gone. Of its operations, some had reached the kernel.
    pub fn abandon_operations(&self) {
        for (_, event) in self.0.events.take() {
            if self.0.held.borrow().is_empty() && self.0.random.borrow_mut().bool() {
                (event.action)();
            }
        }
        self.0.events.take();
        self.0.held.take();
        self.0.broken.borrow_mut().values_mut().for_each(|it| *it = Breakage::Fails);
    }

    /// Returns the number of unsynced changes, each of which it has kept, torn or dropped.
    pub fn lose_power(&self) -> usize {
        Node::Directory(self.0.root.clone()).lose_power(&mut self.0.random.borrow_mut())
    }

    pub fn take_opens(&self, path: &str) -> Vec<Mode> {
        self.0.opens.borrow_mut().remove(Path::new(path)).unwrap_or_default()
    }

    /// From now on, every read is said to miss the page cache.
    pub fn empty_cache(&self) {
        self.0.is_cache_empty.set(true);
    }

    /// From now on, one byte in every thousand that the page cache returns is wrong.
    pub fn garble_cached_reads(&self) {
        self.0.garbles_cached_reads.set(true);
    }

    pub fn take_read_bytes(&self) -> usize {
        self.0.read_bytes.take()
    }

    pub fn take_written_bytes(&self) -> usize {
        self.0.written_bytes.take()
    }

    /// How many segments have begun to be rewritten since the last call, as by compaction.
    pub fn take_rewrites_begun(&self) -> usize {
        self.0.rewrites_begun.take()
    }

    /// Every file under `directory`, with its length.
    pub fn files(&self, directory: impl AsRef<Path>) -> BTreeMap<PathBuf, u64> {
        let mut files = BTreeMap::new();
        let Ok(node) = self.directory(directory.as_ref()) else { return files };
        for (name, child) in &node.borrow().current.0 {
            let path = directory.as_ref().join(name);
            match child {
                Node::File(_) => drop(files.insert(path, child.len())),
                Node::Directory(_) => files.extend(self.files(path)),
            }
        }
        files
    }

    pub fn contents(&self, path: impl AsRef<Path>) -> Vec<u8> {
        self.file(path.as_ref()).unwrap().borrow().current.0.clone()
    }

    pub fn durable_contents(&self, path: &Path) -> Vec<u8> {
        self.file(path).unwrap().borrow().durable().0
    }

    pub fn flip(&self, path: &Path, position: usize, bit: u8) {
        self.file(path).unwrap().borrow_mut().flip(position, bit);
    }

    /// Changes a file behind the log's back.
    pub fn tamper(&self, path: impl AsRef<Path>, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut contents = self.contents(&path);
        edit(&mut contents);
        let file = self.file(path.as_ref()).unwrap();
        file.borrow_mut().change(Edit::SetLen(0), true);
        file.borrow_mut().change(Edit::Write(0, contents), true);
    }

    pub fn unlink(&self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        if let Ok(directory) = self.directory(path) {
            let names: Vec<_> = directory.borrow().current.0.keys().cloned().collect();
            names.iter().for_each(|name| self.unlink(path.join(name)));
        }
        if self.find(path).is_ok() {
            self.relink(path, Rename { from: Some(name_of(path)), to: None }).unwrap();
        }
    }

    fn find(&self, path: &Path) -> io::Result<Node> {
        let Some(parent) = path.parent() else { return Ok(Node::Directory(self.0.root.clone())) };
        let name = path.file_name().unwrap().to_str().unwrap();
        let found = self.directory(parent)?.borrow().current.0.get(name).cloned();
        found.ok_or_else(|| failure(ErrorKind::NotFound, path))
    }

    fn directory(&self, path: &Path) -> io::Result<DirectoryNode> {
        match self.find(path)? {
            Node::Directory(directory) => Ok(directory),
            Node::File(_) => Err(failure(ErrorKind::NotADirectory, path)),
        }
    }

    fn file(&self, path: &Path) -> io::Result<FileNode> {
        match self.find(path)? {
            Node::File(file) => Ok(file),
            Node::Directory(_) => Err(failure(ErrorKind::IsADirectory, path)),
        }
    }

    /// Changes the directory that holds `path`.
    fn relink(&self, path: &Path, rename: Rename) -> io::Result<()> {
        self.directory(path.parent().unwrap())?.borrow_mut().change(rename, false);
        Ok(())
    }

    fn link(&self, path: &Path, node: Node) -> io::Result<()> {
        self.relink(path, Rename { from: None, to: Some((name_of(path), node)) })
    }

    fn take_descriptor(&self, path: &Path) -> io::Result<Rc<()>> {
        if Rc::strong_count(&self.0.descriptors) > self.0.descriptors_max.get() {
            return Err(failure(ErrorKind::ResourceBusy, path));
        }
        Ok(self.0.descriptors.clone())
    }

    fn fail_if_due(&self, path: &Path) -> io::Result<()> {
        match self.0.spared.replace(self.0.spared.get() - 1) {
            0 => Err(failure(ErrorKind::Other, path)),
            _ => Ok(()),
        }
    }

    fn schedule(&self, path: Rc<Path>, action: impl FnOnce() + 'static) {
        let mut random = self.0.random.borrow_mut();
        let delay = if random.u8(..16) == 0 { random.u64(..400) } else { random.u64(..10) };
        let (due, mut events) = (self.0.time.get() + 1 + delay, self.0.events.borrow_mut());
        let earlier = events.partition_point(|(other, _)| *other <= due);
        events.insert(earlier, (due, Event { path, action: Box::new(action) }));
    }

    fn start<T: 'static>(
        &self,
        path: &Path,
        effect: impl FnOnce(&Self, &Path) -> io::Result<T> + 'static,
    ) -> Io<T> {
        let outcome = Rc::new(RefCell::new((None, Signal::default())));
        let (disk, shared, path) = (self.clone(), outcome.clone(), Rc::<Path>::from(path));
        self.schedule(path.clone(), move || {
            let result = match disk.breakage(&path) {
                None => effect(&disk, &path),
                Some(Breakage::Fails) => Err(failure(ErrorKind::Other, &path)),
                Some(Breakage::Hangs) => return,
            };
            disk.schedule(path, move || {
                shared.borrow_mut().0 = Some(result);
                shared.borrow_mut().1.raise();
            });
        });
        Box::pin(std::future::poll_fn(move |cx| {
            let (result, done) = &mut *outcome.borrow_mut();
            done.register(cx.waker());
            result.take().map_or(Poll::Pending, Poll::Ready)
        }))
    }
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path, mode: Mode) -> Io<Rc<dyn File>> {
        self.start(path, move |disk, path| {
            let _descriptor = disk.take_descriptor(path)?;
            if mode.writes() && disk.find(path).is_err() {
                disk.link(path, Node::File(FileNode::default()))?;
                let is_rewrite = path.extension().is_some_and(|extension| extension == "cleaned");
                disk.0.rewrites_begun.update(|count| count + usize::from(is_rewrite));
            }
            disk.0.opens.borrow_mut().entry(path.to_owned()).or_default().push(mode);
            let (node, disk, path) = (disk.file(path)?, disk.clone(), path.to_owned());
            Ok(Rc::new(MemoryFile { disk, path, node, mode, _descriptor }) as Rc<dyn File>)
        })
    }

    fn create_dir(&self, path: &Path) -> Io<()> {
        self.start(path, |disk, path| match disk.find(path) {
            Ok(_) => Err(failure(ErrorKind::AlreadyExists, path)),
            Err(_) => disk.link(path, Node::Directory(DirectoryNode::default())),
        })
    }

    fn list(&self, path: &Path) -> Io<Vec<(String, u64)>> {
        self.start(path, |disk, path| {
            let names = disk.directory(path)?.borrow().current.0.clone();
            Ok(names.into_iter().map(|(name, node)| (name, node.len())).collect())
        })
    }

    fn remove(&self, path: &Path) -> Io<()> {
        self.start(path, |disk, path| {
            disk.unlink(path);
            Ok(())
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        assert_eq!(from.parent(), to.parent());
        let to = name_of(to);
        self.start(from, |disk, from| {
            let to = Some((to, disk.find(from)?));
            disk.relink(from, Rename { from: Some(name_of(from)), to })
        })
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(self.room())
    }

    /// It syncs only what is named, so that a path that was left out shows.
    fn sync_together(&self, paths: Vec<PathBuf>) -> Io<bool> {
        self.start(Path::new("/"), move |disk, root| {
            let is_broken = paths.iter().any(|path| disk.breakage(path).is_some());
            if disk.0.random.borrow_mut().u8(..4) == 0 || is_broken {
                return Ok(false);
            }
            disk.fail_if_due(root)?;
            for node in paths.iter().filter_map(|path| disk.find(path).ok()) {
                match node {
                    Node::File(file) => file.borrow_mut().sync_all(),
                    Node::Directory(directory) => directory.borrow_mut().sync_all(),
                }
            }
            Ok(true)
        })
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        self.start(path, |disk, path| {
            disk.take_descriptor(path)?;
            let directory = disk.directory(path)?;
            disk.fail_if_due(path)?;
            let version = directory.borrow().version();
            directory.borrow_mut().sync(version);
            Ok(())
        })
    }
}

impl MemoryFile {
    fn edit(&self, edit: Edit) -> Io<()> {
        assert!(self.mode.writes());
        let (node, is_through) = (self.node.clone(), self.mode == Mode::WriteThrough);
        let disk = self.disk.clone();
        let written = self.disk.start(&self.path, move |disk, path| {
            let reach = match &edit {
                Edit::Write(position, bytes) => position + bytes.len(),
                Edit::SetLen(len) => *len,
            };
            if reach.saturating_sub(node.borrow().current.0.len()) as u64 > disk.room() {
                return Err(failure(ErrorKind::StorageFull, path));
            }
            disk.fail_if_due(path)?;
            let at = node.borrow().version();
            node.borrow_mut().change(edit, false);
            Ok((node, at))
        });
        let path = self.path.clone();
        Box::pin(async move {
            let (node, at) = written.await?;
            if is_through {
                let sync = move |_: &_, _: &_| {
                    node.borrow_mut().sync_one(at);
                    Ok(())
                };
                disk.start(&path, sync).await?;
            }
            Ok(())
        })
    }
}

impl File for MemoryFile {
    fn write(self: Rc<Self>, position: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Io<()> {
        let position = position as usize;
        assert!(position.is_multiple_of(BLOCK_BYTES) && len.is_multiple_of(BLOCK_BYTES));
        // A real buffer holds whatever was there before.
        let mut bytes = vec![0xAA; len];
        fill(&mut bytes);
        self.disk.0.written_bytes.update(|written| written + len);
        self.edit(Edit::Write(position, bytes))
    }

    fn allocate(self: Rc<Self>, bytes: Range<u64>) -> Io<()> {
        let len = self.node.borrow().current.0.len();
        self.edit(Edit::SetLen(len.max(bytes.end as usize)))
    }

    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        let file = self.clone();
        self.disk.start(&self.path, move |disk, path| {
            if file.mode.writes() {
                return Err(failure(ErrorKind::PermissionDenied, path));
            }
            let is_hit =
                |(bad, from): &(PathBuf, u64)| bad == path && position + len as u64 > *from;
            if disk.0.unreadable.borrow().as_ref().is_some_and(is_hit) {
                return Err(failure(ErrorKind::InvalidData, path));
            }
            let node = file.node.borrow();
            let rest = node.current.0.get(position as usize..).unwrap_or_default();
            let mut bytes = rest[..len.min(rest.len())].to_vec();
            if file.mode != Mode::Read && disk.0.garbles_cached_reads.get() {
                bytes.iter_mut().skip(100).step_by(1000).for_each(|byte| *byte ^= 1);
            }
            disk.0.read_bytes.set(disk.0.read_bytes.get() + bytes.len());
            Ok(bytes.into())
        })
    }

    fn misses_cache(&self, _: u64) -> bool {
        self.disk.0.is_cache_empty.get()
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        let (node, version) = (self.node.clone(), self.node.borrow().version());
        self.disk.start(&self.path, move |disk, path| {
            disk.fail_if_due(path)?;
            node.borrow_mut().sync(version);
            Ok(())
        })
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        self.edit(Edit::SetLen(len as usize))
    }
}
