//! Checks that the machine can run shards, so that a failure comes with its remedy.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

use crate::config::NodeConfig;
use crate::log::Disks;
use crate::shard::reserved_descriptors;

/// The permission bits of the group and of others.
const NOT_OWNER: u32 = 0o077;

/// Sets the umask, raises the limit on open files, and checks that it is high enough.
pub fn check(config: &NodeConfig) -> Result<()> {
    // Nearly every file of a node holds records or credentials.
    umask(Mode::from_raw_mode(NOT_OWNER));
    raise_open_files_limit();
    if !config.is_broker {
        return Ok(());
    }
    check_open_files(getrlimit(Resource::Nofile).current, config)
}

/// Closes the data directories to other users, since the umask does not reach what an operator or
/// an earlier release has made. A directory that all users share, as `/tmp`, stays as it is.
pub fn make_data_private(disks: &Disks) {
    let open_mode = |path: &Path| {
        path.metadata().ok().map(|file| file.mode()).filter(|mode| mode & NOT_OWNER != 0)
    };
    for directory in disks.online_roots().map(|root| disks.path(root)) {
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

fn raise_open_files_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the soft limit on open files to the hard one: {error}");
    }
}

fn check_open_files(limit: Option<u64>, config: &NodeConfig) -> Result<()> {
    const A_FEW_CLIENTS: u64 = 16;
    let needed = reserved_descriptors(config) + A_FEW_CLIENTS;
    let limit = limit.unwrap_or(u64::MAX);
    ensure!(
        limit >= needed,
        "the limit on open files (ulimit -n) is {limit} and this node needs at least {needed}; \
         raise it with `ulimit -n 65536` as root, a nofile line in /etc/security/limits.conf, \
         LimitNOFILE=65536 under systemd, or --ulimit nofile=65536 in Docker"
    );
    Ok(())
}
