//! The settings of share groups, for all groups and for each.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Unit};

use super::group_bounds::{Bounded, MemberConfig};
use super::settings::Settings;
use super::{Overrides, Result, quoted, refuse};

const OFFSET_RESET: &str = "share.auto.offset.reset";

/// The table of keys says what each field means.
#[derive(Clone, Debug, PartialEq)]
pub struct ShareConfig {
    pub members: MemberConfig,
    pub sessions_max: usize,
    lock_duration: Bounded,
    delivery_limit: Bounded,
    locks_max: Bounded,
}

/// How one group's records are delivered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delivery {
    pub lock_duration: Duration,
    pub limit: u8,
    /// The unfinished records of a partition at which no new one is delivered.
    pub locks_max: i64,
    pub read_committed: bool,
    pub may_renew: bool,
}

/// Where a group starts in a partition that it has not read before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OffsetReset {
    Earliest,
    Latest,
    /// At the first record from this many milliseconds ago on.
    ByDuration(i64),
}

impl OffsetReset {
    fn parse(text: &str) -> Option<Self> {
        match text {
            "earliest" => Some(Self::Earliest),
            "latest" => Some(Self::Latest),
            _ => iso_duration_ms(text.strip_prefix("by_duration:")?)
                .filter(|&millis| millis >= 0)
                .map(Self::ByDuration),
        }
    }

    pub fn of(own: Option<&Overrides>) -> Self {
        own.and_then(|own| Self::parse(own.get(OFFSET_RESET)?)).unwrap_or(Self::Latest)
    }
}

/// Reads a duration such as `PT30M` or `P1DT12H`.
pub fn iso_duration_ms(text: &str) -> Option<i64> {
    let total = |span: Span| span.total((Unit::Millisecond, SpanRelativeTo::days_are_24_hours()));
    text.parse().and_then(total).ok().map(|millis| millis as i64)
}

impl ShareConfig {
    pub(super) fn of(settings: &Settings) -> Result<Self> {
        let keys =
            ["share.session.timeout.ms", "share.heartbeat.interval.ms", "group.share.max.size"];
        Ok(Self {
            members: MemberConfig::of(keys, settings)?,
            sessions_max: settings.get("group.share.max.share.sessions"),
            lock_duration: Bounded::of("share.record.lock.duration.ms", settings)?,
            delivery_limit: Bounded::of("share.delivery.count.limit", settings)?,
            locks_max: Bounded::of("share.partition.max.record.locks", settings)?,
        })
    }

    /// `own` are the group's settings.
    pub fn delivery(&self, own: Option<&Overrides>) -> Delivery {
        let is =
            |key: &str, value: &str| own.and_then(|own| own.get(key)).is_some_and(|it| it == value);
        Delivery {
            lock_duration: Duration::from_millis(self.lock_duration.for_group(own)),
            limit: self.delivery_limit.for_group(own) as u8,
            locks_max: self.locks_max.for_group(own) as i64,
            read_committed: is("share.isolation.level", "read_committed"),
            may_renew: !is("share.renew.acknowledge.enable", "false"),
        }
    }

    pub(super) fn validate(&self, own: &Overrides) -> Result<()> {
        if let Some(value) = own.get(OFFSET_RESET).filter(|it| OffsetReset::parse(it).is_none()) {
            refuse!(
                "{OFFSET_RESET} is {}, expected earliest, latest, or a time such as \
                 by_duration:PT30M",
                quoted(value)
            );
        }
        let numbers = [&self.lock_duration, &self.delivery_limit, &self.locks_max];
        numbers.into_iter().try_for_each(|number| number.validate(own))?;
        self.members.validate(own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::NodeConfig;

    #[test]
    fn a_groups_own_settings_are_checked_and_obeyed() {
        let groups = NodeConfig::from_pairs(&[]).unwrap().groups;
        let own = |key: &str, value: &str| Overrides::from([(key.into(), value.into())]);
        for (key, value, advice) in [
            (OFFSET_RESET, "none", "by_duration:PT30M"),
            (OFFSET_RESET, "by_duration:-PT1S", "by_duration:PT30M"),
            ("share.isolation.level", "all", "read_uncommitted or read_committed"),
            ("share.delivery.count.limit", "11", "group.share.max.delivery.count.limit"),
        ] {
            let error = groups.validate(&own(key, value)).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
        let reset = OffsetReset::of(Some(&own(OFFSET_RESET, "by_duration:PT2S")));
        assert_eq!(
            (reset, OffsetReset::of(None)),
            (OffsetReset::ByDuration(2000), OffsetReset::Latest)
        );
        let delivery = groups.share.delivery(Some(&own("share.delivery.count.limit", "3")));
        assert_eq!((delivery.limit, delivery.locks_max, delivery.read_committed), (3, 2000, false));
    }
}
