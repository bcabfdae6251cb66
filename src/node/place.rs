//! Tells whether the file system that held a directory is still mounted there.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::tuning::{Host, Mount};

/// Where a directory is. Mount points alone say little, since systemd and Docker bind one over the
/// directory whether or not its disk is there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Place {
    pub mount_point: PathBuf,
    /// The path from the root of its file system, which is longer when the disk is not mounted.
    inner_path: PathBuf,
}

impl Place {
    pub fn of(directory: &Path) -> Option<Self> {
        let resolved = directory.canonicalize().ok()?;
        let mount = Mount::holding(&Host::under(Path::new("/")).ok()?, &resolved).ok()?;
        let inner_path = mount.root.join(resolved.strip_prefix(&mount.point).ok()?);
        (inner_path != resolved).then_some(Self { mount_point: mount.point, inner_path })
    }

    pub fn is_unmounted(&self, now: Option<&Self>) -> bool {
        let depth = |place: &Self| place.inner_path.components().count();
        now.is_none_or(|now| {
            depth(now) > depth(self) || !now.mount_point.starts_with(&self.mount_point)
        })
    }
}
