//! Finds out whether this process may use io_uring. glommio would panic or exit where it may not.

use std::{fmt, io};

use io_uring::{IoUring, Probe, opcode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::runtime::predecessor::retry_while;

/// The oldest kernel that has every io_uring operation that glommio uses.
const KERNEL_MIN: (u32, u32) = (5, 8);
/// glommio refuses to start with less.
const LOCKED_BYTES_MIN: u64 = 512 * 1024;
const LOCKED_MEMORY_REMEDY: &str = "raise the limit with `ulimit -l 8192` as root, a memlock line \
    in /etc/security/limits.conf, LimitMEMLOCK=8M under systemd, or --ulimit memlock=8388608 in Docker";

/// Why io_uring cannot be used.
#[derive(Debug)]
pub struct IoUringRefusal {
    cause: String,
    remedy: &'static str,
}

impl fmt::Display for IoUringRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; to get io_uring, {}", self.cause, self.remedy)
    }
}

impl From<io::Error> for IoUringRefusal {
    fn from(error: io::Error) -> Self {
        let (cause, remedy) = match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => (
                "io_uring is blocked or missing",
                "run `sysctl kernel.io_uring_disabled=0` on a kernel with CONFIG_IO_URING, and \
                 give a container a seccomp profile that allows io_uring_setup, io_uring_enter \
                 and io_uring_register (Docker's default does not)",
            ),
            Some(libc::ENOMEM) => (
                "this user's processes have used up their limit on locked memory (ulimit -l)",
                LOCKED_MEMORY_REMEDY,
            ),
            _ => ("io_uring does not start", "remove the cause of that error"),
        };
        Self { cause: format!("{cause}: {error}"), remedy }
    }
}

/// It also raises the soft limit on locked memory to the hard one.
pub fn probe_io_uring() -> Result<(), IoUringRefusal> {
    check_kernel(&rustix::system::uname().release().to_string_lossy())?;
    let maximum = getrlimit(Resource::Memlock).maximum;
    // If this fails, the next check sees the limit that still holds.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
    check_locked_memory(getrlimit(Resource::Memlock).current)?;
    Ok(retry_while(io::ErrorKind::OutOfMemory, try_each_system_call)?)
}

/// A seccomp profile may block any of the three.
fn try_each_system_call() -> io::Result<()> {
    let (ring, mut probe) = (IoUring::new(1)?, Probe::new());
    ring.submitter().register_probe(&mut probe)?;
    ring.submit()?;
    // A sandbox's own kernel may have only some operations. These are the newest that are used.
    let needed = [opcode::Fallocate::CODE, opcode::Statx::CODE, opcode::Recv::CODE];
    match needed.into_iter().all(|code| probe.is_supported(code)) {
        true => Ok(()),
        false => Err(io::Error::from_raw_os_error(libc::ENOSYS)),
    }
}

/// A release that cannot be read passes: opening a ring is the real test.
fn check_kernel(release: &str) -> Result<(), IoUringRefusal> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < KERNEL_MIN => Err(IoUringRefusal {
            cause: format!("Linux {release} is too old for io_uring as Corelane uses it"),
            remedy: "upgrade the kernel to 5.8 or later",
        }),
        _ => Ok(()),
    }
}

fn check_locked_memory(limit: Option<u64>) -> Result<(), IoUringRefusal> {
    let Some(limit) = limit.filter(|&limit| limit < LOCKED_BYTES_MIN) else { return Ok(()) };
    let (limit, needed) = (limit / 1024, LOCKED_BYTES_MIN / 1024);
    let cause = format!(
        "the limit on locked memory (ulimit -l) is {limit} KiB and io_uring needs at least \
         {needed} KiB"
    );
    Err(IoUringRefusal { cause, remedy: LOCKED_MEMORY_REMEDY })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_compare_by_number() {
        for release in ["5.8.0", "5.10.0-28-amd64", "6.1", "10.0-rc1", "unknown"] {
            assert!(check_kernel(release).is_ok(), "{release}");
        }
        for release in ["5.7.19", "5.4.0-150-generic", "4.18.0-553.el8_10.x86_64"] {
            let error = check_kernel(release).unwrap_err().to_string();
            assert!(error.contains(release) && error.contains("5.8 or later"), "{error}");
        }
    }

    #[test]
    fn locked_memory_must_reach_the_minimum() {
        assert!(check_locked_memory(None).is_ok());
        assert!(check_locked_memory(Some(LOCKED_BYTES_MIN)).is_ok());
        assert!(check_locked_memory(Some(LOCKED_BYTES_MIN - 1)).is_err());
    }
}
