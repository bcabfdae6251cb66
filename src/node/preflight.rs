//! Checks that the machine can run shards, so that a failure comes with its remedy.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

use crate::config::NodeConfig;
use crate::shard::reserved_descriptors;

/// The oldest kernel that has every io_uring operation that glommio uses.
const KERNEL_MIN: (u32, u32) = (5, 8);
/// glommio refuses to start with less.
const LOCKED_BYTES_MIN: u64 = 512 * 1024;
const LOCKED_MEMORY_REMEDY: &str = "raise it with `ulimit -l 8192` as root, a memlock line in \
    /etc/security/limits.conf, LimitMEMLOCK=8M under systemd, or --ulimit memlock=8388608 in Docker";

/// The permission bits of the group and of others.
const NOT_OWNER: u32 = 0o077;

/// Sets the limits and the umask that a process may set for itself, then checks what shards need.
pub fn check(config: &NodeConfig) -> Result<()> {
    // Nearly every file of a node holds records or credentials.
    umask(Mode::from_raw_mode(NOT_OWNER));
    raise_soft_limit(Resource::Nofile);
    raise_soft_limit(Resource::Memlock);
    if !config.is_broker {
        return Ok(());
    }
    check_kernel(&rustix::system::uname().release().to_string_lossy())?;
    check_locked_memory(getrlimit(Resource::Memlock).current)?;
    check_open_files(getrlimit(Resource::Nofile).current, config.shard_cores.len())?;
    open_ring().map(drop).map_err(|error| explain_ring_failure(&error))
}

/// Closes the data directories to other users, since the umask does not reach what an operator or
/// an earlier release has made. A directory that all users share, as `/tmp`, stays as it is.
pub fn make_data_private(config: &NodeConfig) {
    let open_mode = |path: &Path| {
        path.metadata().ok().map(|file| file.mode()).filter(|mode| mode & NOT_OWNER != 0)
    };
    for directory in config.log_dirs() {
        let Some(mode) = open_mode(directory) else { continue };
        let is_closed = mode & libc::S_ISVTX == 0
            && fs::set_permissions(directory, Permissions::from_mode(mode & !NOT_OWNER)).is_ok();
        let is_open = |name: &&str| open_mode(&directory.join(name)).is_some();
        if !is_closed && ["journal", "quorum"].iter().any(is_open) {
            tracing::warn!(
                "other users can read the data in {directory:?}; run `chmod -R go=` on the node's \
                 files there"
            );
        }
    }
}

fn raise_soft_limit(resource: Resource) {
    let maximum = getrlimit(resource).maximum;
    if let Err(error) = setrlimit(resource, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the soft limit {resource:?} to the hard one: {error}");
    }
}

/// A release that cannot be read passes: opening a ring is the real test.
fn check_kernel(release: &str) -> Result<()> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    if let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) {
        ensure!(
            (major, minor) >= KERNEL_MIN,
            "Linux {release} is too old for the io_uring operations that Corelane uses; upgrade \
             the kernel to {}.{} or later",
            KERNEL_MIN.0,
            KERNEL_MIN.1
        );
    }
    Ok(())
}

fn check_locked_memory(limit: Option<u64>) -> Result<()> {
    let limit = limit.unwrap_or(u64::MAX);
    ensure!(
        limit >= LOCKED_BYTES_MIN,
        "the limit on locked memory (ulimit -l) is {} KiB and io_uring needs at least {} KiB; \
         {LOCKED_MEMORY_REMEDY}",
        limit / 1024,
        LOCKED_BYTES_MIN / 1024
    );
    Ok(())
}

fn check_open_files(limit: Option<u64>, shard_count: usize) -> Result<()> {
    const A_FEW_CLIENTS: u64 = 16;
    let needed = reserved_descriptors(shard_count) + A_FEW_CLIENTS;
    let limit = limit.unwrap_or(u64::MAX);
    ensure!(
        limit >= needed,
        "the limit on open files (ulimit -n) is {limit} and this node needs at least {needed}; \
         raise it with `ulimit -n 65536` as root, a nofile line in /etc/security/limits.conf, \
         LimitNOFILE=65536 under systemd, or --ulimit nofile=65536 in Docker"
    );
    Ok(())
}

fn open_ring() -> io::Result<OwnedFd> {
    // A zeroed `struct io_uring_params`, which is 120 bytes long.
    let mut parameters = [0u64; 15];
    // SAFETY: the kernel reads and writes only `parameters`, which outlives the call.
    let fd = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1u32, parameters.as_mut_ptr()) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

fn explain_ring_failure(error: &io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => anyhow!(
            "io_uring is blocked or missing: {error}; in a container, use a seccomp profile that \
             allows io_uring_setup, io_uring_enter and io_uring_register (Docker's default does \
             not); on a host, run `sysctl kernel.io_uring_disabled=0` and check that the kernel \
             has CONFIG_IO_URING"
        ),
        Some(libc::ENOMEM) => anyhow!(
            "io_uring cannot lock memory: {error}; this user's processes share the limit on \
             locked memory (ulimit -l); {LOCKED_MEMORY_REMEDY}"
        ),
        _ => anyhow!("cannot set up io_uring: {error}"),
    }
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
