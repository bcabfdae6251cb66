//! The settings of the `consumer` group protocol, for all groups and for each.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::settings::Settings;
use super::table::GROUP_KEYS;
use super::{Overrides, Result, quoted, refuse};

const SESSION: &str = GROUP_KEYS[0];
const HEARTBEAT: &str = GROUP_KEYS[1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignor {
    Uniform,
    Range,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.name() == name)
    }
}

/// The table of keys says what each field means.
#[derive(Clone, Debug, PartialEq)]
pub struct ConsumerConfig {
    session_timeout: Bounded,
    heartbeat_interval: Bounded,
    pub max_size: usize,
    /// Never empty.
    pub assignors: Vec<Assignor>,
    pub may_upgrade: bool,
    pub may_downgrade: bool,
    pub regex_refresh_interval: Duration,
}

/// What holds for one group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub session_timeout: Duration,
    pub heartbeat_interval: Duration,
}

/// A time in milliseconds that a group may set for itself.
#[derive(Clone, Debug, PartialEq)]
struct Bounded {
    /// Its name on a group.
    name: &'static str,
    usual: u64,
    allowed: RangeInclusive<u64>,
}

impl Bounded {
    fn bound_keys(name: &str) -> [String; 2] {
        ["min", "max"].map(|end| name.replacen("consumer", &format!("group.consumer.{end}"), 1))
    }

    fn of(name: &'static str, settings: &Settings) -> Result<Self> {
        let ([min_key, max_key], key) = (Self::bound_keys(name), format!("group.{name}"));
        let [min, max, usual] = [&min_key, &max_key, &key].map(|key| settings.get::<u64>(key));
        if min > max {
            refuse!("{min_key} ({min}) must not exceed {max_key} ({max})");
        }
        // A default gives way to the bounds, so that a file which sets only those works.
        let bounded = Self { name, usual: usual.clamp(min, max), allowed: min..=max };
        settings.explicit(&key).map_or(Ok(()), |value| bounded.check(&key, value))?;
        Ok(bounded)
    }

    fn check(&self, key: &str, value: &str) -> Result<()> {
        if !value.parse().is_ok_and(|millis| self.allowed.contains(&millis)) {
            let ([min_key, max_key], shown) = (Self::bound_keys(self.name), quoted(value));
            let (min, max) = self.allowed.clone().into_inner();
            refuse!("{key} is {shown}; it must be {min} to {max}, as {min_key} and {max_key} say");
        }
        Ok(())
    }

    /// The bounds may have changed since the group's value was set.
    fn for_group(&self, own: Option<&Overrides>) -> Duration {
        let millis = own.and_then(|own| own.get(self.name)?.parse().ok()).unwrap_or(self.usual);
        Duration::from_millis(millis.clamp(*self.allowed.start(), *self.allowed.end()))
    }
}

impl ConsumerConfig {
    pub(super) fn of(settings: &Settings) -> Result<Self> {
        let policy = settings.get::<String>("group.consumer.migration.policy");
        let assignors = settings.list("group.consumer.assignors").into_iter();
        let config = Self {
            session_timeout: Bounded::of(SESSION, settings)?,
            heartbeat_interval: Bounded::of(HEARTBEAT, settings)?,
            max_size: settings.get("group.consumer.max.size"),
            assignors: assignors.filter_map(Assignor::named).collect(),
            may_upgrade: ["bidirectional", "upgrade"].contains(&&*policy),
            may_downgrade: ["bidirectional", "downgrade"].contains(&&*policy),
            regex_refresh_interval: settings.millis("group.consumer.regex.refresh.interval.ms"),
        };
        if config.assignors.is_empty() {
            refuse!("group.consumer.assignors is empty; name uniform, range or both");
        }
        config.check_order("group.", None).map(|()| config)
    }

    /// `own` are the group's settings.
    pub fn timing(&self, own: Option<&Overrides>) -> Timing {
        Timing {
            session_timeout: self.session_timeout.for_group(own),
            heartbeat_interval: self.heartbeat_interval.for_group(own),
        }
    }

    /// Checks the settings that a group is to have.
    pub fn validate(&self, own: &Overrides) -> Result<()> {
        for (key, value) in own {
            let all = [&self.session_timeout, &self.heartbeat_interval];
            let Some(bounded) = all.into_iter().find(|bounded| bounded.name == key) else {
                let known = GROUP_KEYS.join(" and ");
                refuse!("a group has no setting {}; it has {known}", quoted(key));
            };
            bounded.check(key, value)?;
        }
        self.check_order("", Some(own))
    }

    fn check_order(&self, prefix: &str, own: Option<&Overrides>) -> Result<()> {
        let Timing { session_timeout, heartbeat_interval } = self.timing(own);
        if session_timeout <= heartbeat_interval {
            refuse!(
                "{prefix}{SESSION} must be above {prefix}{HEARTBEAT}, or every session would end"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::NodeConfig;

    fn config(pairs: &[(&str, &str)]) -> Result<ConsumerConfig> {
        NodeConfig::from_pairs(pairs).map(|config| config.groups.consumer)
    }

    #[test]
    fn a_default_gives_way_to_the_bounds_but_a_chosen_value_does_not() {
        let least = ("group.consumer.min.heartbeat.interval.ms", "5000");
        let own = [(HEARTBEAT.to_owned(), "2000".to_owned())].into();
        for own in [None, Some(&own)] {
            assert_eq!(config(&[least]).unwrap().timing(own).heartbeat_interval.as_secs(), 5);
        }
        let error = config(&[least, ("group.consumer.heartbeat.interval.ms", "10")]).unwrap_err();
        assert!(error.to_string().contains("must be 5000 to 15000"), "{error}");
        assert!(config(&[("group.consumer.max.session.timeout.ms", "1")]).is_err());
        assert!(config(&[("group.consumer.assignors", "")]).is_err());
    }

    #[test]
    fn a_groups_own_settings_are_checked() {
        let config = config(&[("group.consumer.min.session.timeout.ms", "500")]).unwrap();
        let check = |key: &str, value: &str| {
            config.validate(&[(key.into(), value.into())].into()).map_err(|it| it.to_string())
        };
        assert_eq!(check(SESSION, "1001"), Ok(()));
        assert!(check(SESSION, "1000").unwrap_err().contains("must be above"));
        assert!(check(HEARTBEAT, "x").unwrap_err().contains("must be 1000 to 15000"));
        assert!(check("retention.ms", "1").unwrap_err().contains("has no setting"));
    }
}
