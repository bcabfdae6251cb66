//! Holds clients to their byte-rate quotas.

use std::rc::Rc;
use std::sync::Arc;

use super::handle::Connection;
use crate::metadata::QuotaKind;
use crate::runtime::Runtime;
use crate::security::{ConnectionQuota, Security};
use crate::shard::metadata_cache::MetadataCache;

/// A connection, and the client id of its request.
type Client<'a> = (&'a Connection, &'a [u8]);

pub struct ClientQuotas<R> {
    runtime: R,
    security: Arc<Security>,
    metadata: Rc<MetadataCache>,
}

impl<R: Runtime> ClientQuotas<R> {
    pub(crate) fn new(runtime: R, security: Arc<Security>, metadata: Rc<MetadataCache>) -> Self {
        Self { runtime, security, metadata }
    }

    /// `None`, at almost no cost, while the cluster has no quotas.
    #[inline]
    fn with_quota<T>(
        &self,
        (connection, client_id): Client<'_>,
        kind: QuotaKind,
        work: impl FnOnce(&ConnectionQuota) -> T,
    ) -> Option<T> {
        let grants = self.metadata.grants();
        let quotas = Some(&grants.quotas).filter(|quotas| !quotas.is_empty())?;
        let quota = &mut connection.quotas.borrow_mut()[kind as usize];
        quota.refresh(
            (&self.security.buckets, quotas),
            kind,
            (&connection.auth.caller(), client_id),
        );
        Some(work(quota))
    }

    /// The most bytes that a fetch may return now.
    pub fn fetch_allowance(&self, client: Client<'_>) -> usize {
        let allowance =
            |it: &ConnectionQuota| it.allowance(&self.security.buckets, self.runtime.now());
        self.with_quota(client, QuotaKind::Fetch, allowance).unwrap_or(usize::MAX)
    }

    /// Counts `bytes` against the client's quota, and returns the reply's `throttle_time_ms`. The
    /// connection is not read for that long.
    #[inline]
    pub fn charge(&self, client: Client<'_>, kind: QuotaKind, bytes: usize) -> i32 {
        let charge = |quota: &ConnectionQuota| {
            let now = self.runtime.now();
            let pause = quota.charge(&self.security.buckets, bytes, now);
            if pause.as_millis() > 0 {
                let muted_until = client.0.muted_until.get().map_or(now, |until| until.max(now));
                client.0.meter.add_throttle(now + pause - muted_until);
                client.0.muted_until.set(Some(muted_until.max(now + pause)));
            }
            pause.as_millis() as i32
        };
        self.with_quota(client, kind, charge).unwrap_or(0)
    }
}
