//! A key store or trust store that is read again when its files change.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use rustls::pki_types::UnixTime;

use crate::config::KeySource;

/// Each file's inode, length and time of change.
type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

pub(super) struct Reloading<T> {
    sources: Vec<KeySource>,
    stamps: Stamps,
    /// The second in which the files, as they are now, were last refused.
    refused_at: Option<u64>,
    pub contents: T,
}

impl<T> Reloading<T> {
    pub fn open(sources: &[KeySource], read: impl FnOnce() -> Result<T>) -> Result<Self> {
        let stamps = stamps(sources);
        Ok(Self { sources: sources.into(), stamps, refused_at: None, contents: read()? })
    }

    /// Calls `read` with the present contents if the files have changed, and returns whether its
    /// result replaced them. Refused files are tried again once a second, since a certificate may
    /// become valid, or a failed read may succeed.
    pub fn refresh(&mut self, now: UnixTime, read: impl FnOnce(&T) -> Result<T>) -> bool {
        let stamps = stamps(&self.sources);
        let has_changed = self.stamps != stamps;
        if !has_changed && self.refused_at.is_none_or(|second| second == now.as_secs()) {
            return false;
        }
        self.stamps = stamps;
        match read(&self.contents) {
            Ok(contents) => {
                tracing::info!("read the changed TLS files");
                (self.contents, self.refused_at) = (contents, None);
            }
            Err(error) => {
                if has_changed {
                    tracing::warn!("the earlier TLS files stay in use: {error:#}");
                }
                self.refused_at = Some(now.as_secs());
            }
        }
        self.refused_at.is_none()
    }
}

fn stamps(sources: &[KeySource]) -> Stamps {
    let stamp = |source: &KeySource| {
        let KeySource::File(_, path) = source else { return None };
        let file = path.metadata().ok()?;
        Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    };
    sources.iter().map(stamp).collect()
}
