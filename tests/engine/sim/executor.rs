//! Polls a task only when it has been woken, so a lost wake-up shows as a stall.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use futures_util::future::LocalBoxFuture;

/// The mean length of a turn whose tasks keep waking each other.
const TURN_STEPS: u8 = 64;

type Spawned = (LocalBoxFuture<'static, ()>, Waker);

#[derive(Default)]
struct Woken {
    ids: Mutex<Vec<usize>>,
    /// Read at every step, where taking the lock would be the main cost.
    has_any: AtomicBool,
}

struct TaskWaker {
    id: usize,
    woken: Arc<Woken>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = self.woken.ids.lock().unwrap();
        if !woken.contains(&self.id) {
            woken.push(self.id);
            self.woken.has_any.store(true, Relaxed);
        }
    }
}

pub struct Executor {
    /// By id. No id is used twice, so an old waker wakes nobody.
    tasks: RefCell<Vec<Option<Spawned>>>,
    woken: Arc<Woken>,
    next_turn: RefCell<Vec<Waker>>,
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
            woken: Arc::default(),
            next_turn: RefCell::default(),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
        }
    }

    pub fn spawn<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> Task<T> {
        let id = self.tasks.borrow().len();
        let waker = Waker::from(Arc::new(TaskWaker { id, woken: self.woken.clone() }));
        waker.wake_by_ref();
        let result = Rc::new(RefCell::new(None));
        let task = Task(result.clone());
        let work = async move { drop(result.replace(Some(work.await))) };
        self.tasks.borrow_mut().push(Some((Box::pin(work), waker)));
        task
    }

    pub fn is_ready(&self) -> bool {
        self.woken.has_any.load(Relaxed) || !self.next_turn.borrow().is_empty()
    }

    /// Wakes a task once no other is ready, or after a random number of steps.
    pub fn wake_next_turn(&self, waker: &Waker) {
        self.next_turn.borrow_mut().push(waker.clone());
    }

    /// Polls one woken task. False if there is none.
    pub fn step(&self) -> bool {
        if !self.next_turn.borrow().is_empty()
            && (!self.woken.has_any.load(Relaxed) || self.random.borrow_mut().u8(..TURN_STEPS) == 0)
        {
            self.next_turn.take().into_iter().for_each(Waker::wake);
        }
        let id = {
            let mut woken = self.woken.ids.lock().unwrap();
            let Some(at) = self.random.borrow_mut().choice(0..woken.len()) else { return false };
            self.woken.has_any.store(woken.len() > 1, Relaxed);
            woken.swap_remove(at)
        };
        let task = self.tasks.borrow_mut()[id].take();
        if let Some((mut work, waker)) = task
            && work.as_mut().poll(&mut Context::from_waker(&waker)).is_pending()
        {
            self.tasks.borrow_mut()[id] = Some((work, waker));
        }
        true
    }

    /// Drops every task where it stands.
    pub fn kill(&self) {
        let tasks: Vec<_> = self.tasks.borrow_mut().iter_mut().filter_map(Option::take).collect();
        drop(tasks);
    }
}
