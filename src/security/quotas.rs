//! Byte-rate quotas. A connection without a quota touches no shared state.
//!
//! Clients with one quota may be on any shard, so they share one atomic word: the time until
//! which they have used it up.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::Caller;
use crate::metadata::{QuotaEntity, QuotaKind, QuotaName, Quotas};

/// Above this many buckets, those that no connection uses are dropped.
const BUCKETS_KEPT: usize = 100_000;
/// The most that Kafka's `throttle_time_ms` can say.
const THROTTLE_MAX: Duration = Duration::from_millis(i32::MAX as u64);

pub struct QuotaBuckets {
    burst: Duration,
    /// The first time that a caller gave, from which the buckets count.
    origin: OnceLock<Instant>,
    /// A key is a hash, since a client id may be 32 KiB long.
    by_key: Mutex<HashMap<u64, Arc<AtomicU64>>>,
    keys: RandomState,
}

struct Limit {
    bytes_per_second: u64,
    /// In nanoseconds since the origin.
    spent_until: Arc<AtomicU64>,
}

/// One connection's produce or fetch quota. It is looked up again when the quotas, the user or the
/// client id change.
#[derive(Default)]
pub struct ConnectionQuota {
    decided_by: Option<(Arc<Quotas>, Arc<str>, Vec<u8>)>,
    limit: Option<Limit>,
}

impl QuotaBuckets {
    pub fn new(burst: Duration) -> Self {
        Self { burst, origin: OnceLock::new(), by_key: Mutex::default(), keys: RandomState::new() }
    }

    fn limit(&self, quotas: &Quotas, flow: QuotaKind, user: &str, client: &str) -> Option<Limit> {
        let parties =
            |name: &str| [QuotaName::Named(name.into()), QuotaName::Default, QuotaName::Unnamed];
        let mut entities = parties(user).into_iter().flat_map(|user| {
            parties(client).map(|client| (QuotaEntity { user: user.clone(), client }, flow))
        });
        let ((entity, _), &rate) = entities.find_map(|key| quotas.get_key_value(&key))?;
        let user = (entity.user != QuotaName::Unnamed).then_some(user);
        let client = (entity.client != QuotaName::Unnamed).then_some(client);
        // The rate is part of the key, so that a client whose quota is raised does not keep its old
        // debt.
        let key = self.keys.hash_one((flow, rate, user, client));
        let mut buckets = self.by_key.lock().expect("its holders do not panic");
        if buckets.len() >= BUCKETS_KEPT && buckets.len() == buckets.capacity() {
            buckets.retain(|_, bucket| Arc::strong_count(bucket) > 1);
        }
        Some(Limit { bytes_per_second: rate, spent_until: buckets.entry(key).or_default().clone() })
    }

    fn nanos_at(&self, now: Instant) -> u64 {
        now.saturating_duration_since(*self.origin.get_or_init(|| now)).as_nanos() as u64
    }
}

impl ConnectionQuota {
    pub fn refresh(
        &mut self,
        (buckets, quotas): (&QuotaBuckets, &Arc<Quotas>),
        flow: QuotaKind,
        (caller, client_id): (&Caller, &[u8]),
    ) {
        let is_current = self.decided_by.as_ref().is_some_and(|(known, principal, id)| {
            Arc::ptr_eq(known, quotas) && *principal == caller.principal && id == client_id
        });
        if !is_current {
            let client = String::from_utf8_lossy(client_id);
            self.limit = buckets.limit(quotas, flow, caller.user(), &client);
            self.decided_by = Some((quotas.clone(), caller.principal.clone(), client_id.into()));
        }
    }

    /// How many bytes a fetch may return: what is left of the burst, and at least a second's worth.
    /// A client that is still throttled gets none.
    pub fn allowance(&self, buckets: &QuotaBuckets, now: Instant) -> usize {
        let Some(limit) = &self.limit else { return usize::MAX };
        let ahead = limit.spent_until.load(Ordering::Relaxed).saturating_sub(buckets.nanos_at(now));
        if Duration::from_nanos(ahead).saturating_sub(buckets.burst).as_millis() > 0 {
            return 0;
        }
        let left = buckets.burst.saturating_sub(Duration::from_nanos(ahead));
        (left.as_secs_f64().max(1.0) * limit.bytes_per_second as f64) as usize
    }

    /// Counts `bytes` against the quota, and returns how long the client is now throttled.
    pub fn charge(&self, buckets: &QuotaBuckets, bytes: usize, now: Instant) -> Duration {
        let Some(limit) = &self.limit else { return Duration::ZERO };
        let now = buckets.nanos_at(now);
        let cost = (bytes as f64 * 1e9 / limit.bytes_per_second as f64) as u64;
        let after = |before: u64| before.max(now).saturating_add(cost);
        let before = limit.spent_until.update(Ordering::Relaxed, Ordering::Relaxed, after);
        Duration::from_nanos(after(before) - now).saturating_sub(buckets.burst).min(THROTTLE_MAX)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn party(name: &str) -> QuotaName {
        match name {
            "-" => QuotaName::Unnamed,
            "*" => QuotaName::Default,
            name => QuotaName::Named(name.into()),
        }
    }

    fn quotas(entities: &[(&str, &str)]) -> Arc<Quotas> {
        let key = |&(user, client)| {
            (QuotaEntity { user: party(user), client: party(client) }, QuotaKind::Fetch)
        };
        Arc::new(entities.iter().map(key).zip((1_u64..).map(|step| step * 1000)).collect())
    }

    fn quota(
        buckets: &QuotaBuckets,
        quotas: &Arc<Quotas>,
        user: &str,
        client: &str,
    ) -> ConnectionQuota {
        let (mut quota, caller) =
            (ConnectionQuota::default(), Caller::new(user, Ipv4Addr::LOCALHOST.into()));
        quota.refresh((buckets, quotas), QuotaKind::Fetch, (&caller, client.as_bytes()));
        quota
    }

    #[test]
    fn the_most_specific_quota_holds_in_kafkas_order() {
        let buckets = QuotaBuckets::new(SECOND);
        let order = [
            ("u", "c"),
            ("u", "*"),
            ("u", "-"),
            ("*", "c"),
            ("*", "*"),
            ("*", "-"),
            ("-", "c"),
            ("-", "*"),
        ];
        for first in 0..order.len() {
            let quota = quota(&buckets, &quotas(&order[first..]), "u", "c");
            assert_eq!(quota.allowance(&buckets, Instant::now()), 1000, "{first}");
        }
        let unlimited = quota(&buckets, &quotas(&order[..4]), "v", "d");
        assert_eq!(unlimited.charge(&buckets, 1 << 30, Instant::now()), Duration::ZERO);
    }

    #[test]
    fn a_users_clients_share_a_burst_and_then_wait_for_the_excess() {
        let (buckets, quotas) = (QuotaBuckets::new(10 * SECOND), quotas(&[("*", "-")]));
        let [first, second, other] =
            [("u", "a"), ("u", "b"), ("v", "a")].map(|(u, c)| quota(&buckets, &quotas, u, c));
        let start = Instant::now();
        assert_eq!(first.charge(&buckets, 6000, start), Duration::ZERO);
        assert_eq!(second.allowance(&buckets, start), 4000);
        assert_eq!(second.charge(&buckets, 7000, start), 3 * SECOND);
        assert_eq!(other.charge(&buckets, 7000, start), Duration::ZERO);
        assert_eq!([0, 3].map(|s| first.allowance(&buckets, start + s * SECOND)), [0, 1000]);
        assert_eq!(first.charge(&buckets, 1000, start + 3 * SECOND), SECOND);
        assert_eq!(first.charge(&buckets, 11_000, start + 100 * SECOND), SECOND);
    }
}
