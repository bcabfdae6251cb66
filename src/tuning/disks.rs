//! The file system and the devices under a data directory.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::host::Host;

/// Deeper than any real stack of encryption, volumes and RAID.
const LAYERS_MAX: usize = 8;

pub(crate) struct Mount {
    pub point: PathBuf,
    /// What is mounted, as a path in its own file system. It is `/` unless this is a bind mount.
    pub root: PathBuf,
    pub file_system: String,
    pub options: Vec<String>,
    /// `major:minor`.
    device: String,
}

impl Mount {
    /// A line of `/proc/self/mountinfo`.
    fn parse(line: &str) -> Option<Self> {
        let (mount, volume) = line.split_once(" - ")?;
        let (mount, volume) = (Vec::from_iter(mount.split(' ')), Vec::from_iter(volume.split(' ')));
        let ([_, _, device, root, point, options, ..], [file_system, _, volume_options, ..]) =
            (&mount[..], &volume[..])
        else {
            return None;
        };
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        let [point, root] = [point, root].map(|path| {
            escapes.iter().fold(path.to_string(), |path, (code, c)| path.replace(code, c))
        });
        Some(Self {
            point: point.into(),
            root: root.into(),
            file_system: file_system.to_string(),
            options: options.split(',').chain(volume_options.split(',')).map(Into::into).collect(),
            device: device.to_string(),
        })
    }

    pub fn holding(host: &Host, directory: &Path) -> io::Result<Self> {
        let (directory, table) =
            (host.nearest_directory(directory), host.text("/proc/self/mountinfo")?);
        let above =
            table.lines().filter_map(Self::parse).filter(|m| directory.starts_with(&m.point));
        // Of two mounts on one point, the later hides the earlier.
        let nearest = above.max_by_key(|mount| mount.point.components().count());
        nearest.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// The whole disks under it, through partitions, RAID and the device mapper.
    pub fn disks(&self, host: &Host) -> BTreeSet<String> {
        disks_under(host, &Path::new("/sys/dev/block").join(&self.device), LAYERS_MAX)
    }
}

fn disks_under(host: &Host, link: &Path, layers: usize) -> BTreeSet<String> {
    let Ok(mut device) = host.resolve(link) else { return BTreeSet::new() };
    if host.resolve(device.join("partition")).is_ok() {
        device.pop();
    }
    let parts = device.join("slaves");
    match host.names(&parts) {
        names if names.is_empty() || layers == 0 => {
            device.file_name().map(|name| name.to_string_lossy().into()).into_iter().collect()
        }
        names => names.iter().flat_map(|n| disks_under(host, &parts.join(n), layers - 1)).collect(),
    }
}

pub(super) fn is_spinning(host: &Host, disk: &str) -> bool {
    // Virtual disks claim to spin, whatever is behind them.
    let is_virtual = disk.starts_with("vd") || disk.starts_with("xvd");
    !is_virtual && host.value(format!("/sys/block/{disk}/queue/rotational")).is_ok_and(|v| v == "1")
}
