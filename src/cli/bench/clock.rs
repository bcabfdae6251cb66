//! A run's time, and the timer that paces it.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};

pub const SECOND_NS: u64 = 1_000_000_000;

/// Nanoseconds since the run began. It is not an `Instant`, since a timerfd needs the raw time.
#[derive(Clone, Copy)]
pub struct Clock {
    origin_ns: u64,
}

impl Clock {
    pub fn start() -> Self {
        Self { origin_ns: monotonic_ns() }
    }

    pub fn now_ns(self) -> u64 {
        monotonic_ns() - self.origin_ns
    }

    pub fn until(self, moment_ns: u64) -> Duration {
        Duration::from_nanos(moment_ns.saturating_sub(self.now_ns()))
    }
}

fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * SECOND_NS + now.tv_nsec as u64
}

/// A fixed schedule of sends. epoll's own timeout counts in milliseconds, which is too coarse.
pub struct Pacer {
    timer: OwnedFd,
    rate: u64,
    sent: u64,
}

impl Pacer {
    pub fn new(rate: u32, registry: &Registry, token: Token) -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        registry.register(&mut SourceFd(&timer.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self { timer, rate: rate.into(), sent: 0 })
    }

    /// The number and intended time of the next send, if that is before `moment_ns`.
    pub fn take_due(&mut self, moment_ns: u64) -> Option<(u64, u64)> {
        let due = (self.sent, self.due_ns());
        (due.1 < moment_ns).then(|| self.sent += 1).map(|()| due)
    }

    /// Wakes the poll when the next send is due. Setting a timer clears it, so it is never read.
    pub fn arm(&self, clock: Clock) -> io::Result<()> {
        let at = clock.origin_ns + self.due_ns() + 1;
        let it_value = Timespec { tv_sec: (at / SECOND_NS) as _, tv_nsec: (at % SECOND_NS) as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once)?;
        Ok(())
    }

    fn due_ns(&self) -> u64 {
        self.sent / self.rate * SECOND_NS + self.sent % self.rate * SECOND_NS / self.rate
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_sends_keep_their_intended_times() {
        let poll = mio::Poll::new().unwrap();
        let mut pacer = Pacer::new(3, poll.registry(), Token(0)).unwrap();
        let due: Vec<_> = std::iter::from_fn(|| pacer.take_due(SECOND_NS + 1)).collect();
        assert_eq!(due, [(0, 0), (1, 333_333_333), (2, 666_666_666), (3, SECOND_NS)]);
    }
}
