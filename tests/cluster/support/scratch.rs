//! A test's directory, and its turn to run nodes.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread;

use tempfile::TempDir;

/// More would starve each other's heartbeats on a small machine.
const TESTS_AT_ONCE: usize = 2;

static RUNNING: Mutex<usize> = Mutex::new(0);
static TURN_ENDED: Condvar = Condvar::new();

thread_local! {
    /// A test with two clusters takes one turn, or two such tests would wait for each other.
    static OWN_TURN: RefCell<Weak<Turn>> = const { RefCell::new(Weak::new()) };
}

struct Turn;

impl Turn {
    fn take() -> Arc<Self> {
        OWN_TURN.with_borrow(Weak::upgrade).unwrap_or_else(|| {
            let running = RUNNING.lock().unwrap();
            *TURN_ENDED.wait_while(running, |running| *running >= TESTS_AT_ONCE).unwrap() += 1;
            let turn = Arc::new(Turn);
            OWN_TURN.set(Arc::downgrade(&turn));
            turn
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *RUNNING.lock().unwrap() -= 1;
        TURN_ENDED.notify_one();
    }
}

/// An empty directory that is removed afterwards, unless the test fails.
pub struct Scratch {
    dir: TempDir,
    _turn: Arc<Turn>,
}

impl Scratch {
    /// Waits for the test's turn.
    pub fn new() -> Self {
        let _turn = Turn::take();
        // Not under /tmp, which is often a tmpfs and then has no direct I/O.
        let dir = TempDir::with_prefix_in("cluster-", env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { dir, _turn }
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if thread::panicking() {
            self.dir.disable_cleanup(true);
            eprintln!("data and logs are kept in {}", self.path().display());
        }
    }
}
