//! The task in which a shard waits for its sockets, writes, timers and mail.
//!
//! Each time that glommio sleeps and wakes, it sets and cancels timers in nine calls to its rings,
//! and interrupts the other shards with a memory barrier. This sleeps in one call to the shard's own
//! [`Ring`]. It can always run, so glommio never sleeps, and never looks at its own rings.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use glommio::{Task, TaskQueueHandle};

use super::ring::{Ring, Watch};
use super::tasks;
use crate::runtime::linux::doorbell::Doorbell;
use crate::runtime::linux::timer;

pub(super) struct Poller {
    ring: Rc<Ring>,
    doorbell: Arc<Doorbell>,
    doorbell_watch: Watch,
    spin: Duration,
}

impl Poller {
    /// It polls for `spin` before it sleeps.
    pub fn start(ring: Rc<Ring>, doorbell: Arc<Doorbell>, spin: Duration) -> io::Result<Task<()>> {
        doorbell.install()?;
        let poller = Self { doorbell_watch: Watch::for_reading(&ring), ring, doorbell, spin };
        let task = glommio::spawn_local_into(poller.run(), TaskQueueHandle::default());
        Ok(task.expect("the queue exists"))
    }

    async fn run(mut self) {
        loop {
            if tasks::run_all().await {
                self.wait();
            } else {
                self.ring.enter(0);
            }
            self.doorbell.set_asleep(false);
            self.ring.wake_ready();
            self.doorbell.wake_reader_if_rung();
            timer::wake_due(Instant::now());
            tasks::begin_turn();
        }
    }

    fn has_work(&self) -> bool {
        self.ring.has_completions() || self.doorbell.is_rung() || tasks::is_next_turn_wanted()
    }

    /// After this, mail and timers also cause a completion in the ring.
    fn prepare_to_sleep(&mut self) {
        let descriptor = self.doorbell.descriptor();
        if self.doorbell_watch.poll(&Context::from_waker(Waker::noop())).is_ready() {
            let _ = rustix::io::read(descriptor, &mut [0; size_of::<u64>()]);
            self.doorbell_watch.arm(descriptor);
        }
        self.set_alarm();
        self.doorbell.set_asleep(true);
    }

    fn set_alarm(&self) {
        timer::next_deadline().into_iter().for_each(|deadline| self.ring.set_alarm(deadline));
    }

    fn wait(&mut self) {
        if self.has_work() {
            return self.ring.enter(0);
        }
        if !self.spin.is_zero() && self.finds_work_by(Instant::now() + self.spin) {
            return;
        }
        self.prepare_to_sleep();
        self.ring.enter(usize::from(!self.has_work()));
    }

    fn finds_work_by(&self, deadline: Instant) -> bool {
        self.set_alarm();
        while !self.has_work() && Instant::now() < deadline {
            self.ring.enter(0);
        }
        self.has_work()
    }
}
