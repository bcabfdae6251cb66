//! Polls a task only when it has been woken, so a lost wake-up shows as a stall.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;

type Woken = Arc<Mutex<Vec<u64>>>;

struct TaskWaker {
    id: u64,
    woken: Woken,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = self.woken.lock().unwrap();
        if !woken.contains(&self.id) {
            woken.push(self.id);
        }
    }
}

pub struct Executor {
    tasks: RefCell<BTreeMap<u64, (LocalBoxFuture<'static, ()>, Waker)>>,
    next_id: Cell<u64>,
    woken: Woken,
    random: RefCell<fastrand::Rng>,
}

/// A task's result, once it has one.
pub struct Task<T>(Rc<RefCell<Option<T>>>);

impl<T> Task<T> {
    pub fn is_done(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub fn take(&self) -> Option<T> {
        self.0.take()
    }
}

impl Executor {
    pub fn new(seed: u64) -> Self {
        Self {
            tasks: RefCell::default(),
            next_id: Cell::new(0),
            woken: Woken::default(),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
        }
    }

    pub fn spawn<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> Task<T> {
        let id = self.next_id.replace(self.next_id.get() + 1);
        let waker = Waker::from(Arc::new(TaskWaker { id, woken: self.woken.clone() }));
        waker.wake_by_ref();
        let result = Rc::new(RefCell::new(None));
        let task = Task(result.clone());
        let work = async move { drop(result.replace(Some(work.await))) };
        self.tasks.borrow_mut().insert(id, (Box::pin(work), waker));
        task
    }

    /// Polls one woken task. False if there is none.
    pub fn step(&self) -> bool {
        let id = {
            let mut woken = self.woken.lock().unwrap();
            let Some(at) = self.random.borrow_mut().choice(0..woken.len()) else { return false };
            woken.swap_remove(at)
        };
        let task = self.tasks.borrow_mut().remove(&id);
        if let Some((mut work, waker)) = task
            && work.as_mut().poll(&mut Context::from_waker(&waker)).is_pending()
        {
            self.tasks.borrow_mut().insert(id, (work, waker));
        }
        true
    }

    /// Drops every task where it stands.
    pub fn kill(&self) {
        drop(self.tasks.take());
    }
}

/// Time that passes only when a test says so.
pub struct Clock {
    origin: Instant,
    elapsed: Cell<Duration>,
    alarms: RefCell<Vec<(Instant, Waker)>>,
}

impl Default for Clock {
    fn default() -> Self {
        Self { origin: Instant::now(), elapsed: Cell::default(), alarms: RefCell::default() }
    }
}

impl Clock {
    const ORIGIN_MS: i64 = 1_700_000_000_000;

    pub fn now(&self) -> Instant {
        self.origin + self.elapsed.get()
    }

    pub fn now_ms(&self) -> i64 {
        Self::ORIGIN_MS + self.elapsed.get().as_millis() as i64
    }

    pub fn advance(&self, by: Duration) {
        self.elapsed.set(self.elapsed.get() + by);
        let mut alarms = self.alarms.borrow_mut();
        alarms.extract_if(.., |(at, _)| *at <= self.now()).for_each(|(_, waker)| waker.wake());
    }

    pub fn poll_until(&self, cx: &Context<'_>, at: Instant) -> Poll<()> {
        if at <= self.now() {
            return Poll::Ready(());
        }
        self.alarms.borrow_mut().push((at, cx.waker().clone()));
        Poll::Pending
    }
}
