//! Keeps track of the thread on which a real node would run the present code.

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
pub enum Thread {
    /// The simulation itself, or its network, timers and doorbells. It may wake any task.
    Kernel,
    /// By the address of its runtime.
    Shard(usize),
    Helper,
}

thread_local! {
    static CURRENT: Cell<Thread> = const { Cell::new(Thread::Kernel) };
}

impl Thread {
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        /// A seed that fails by a panic must not disturb the next.
        struct Restore(Thread);

        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }

        let _outer = Restore(CURRENT.replace(self));
        work()
    }

    /// Whether the present code may wake this thread's tasks.
    pub fn may_be_woken(self) -> bool {
        [self, Self::Kernel].contains(&CURRENT.get())
    }
}
