//! The numbers that a group may set for itself, within bounds that the broker sets.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::settings::Settings;
use super::{Overrides, Result, quoted, refuse};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Bounded {
    /// Its name on a group, which starts with the protocol's.
    name: &'static str,
    usual: u64,
    allowed: RangeInclusive<u64>,
}

impl Bounded {
    fn bound_keys(name: &str) -> [String; 2] {
        ["min", "max"].map(|end| format!("group.{}", name.replacen('.', &format!(".{end}."), 1)))
    }

    pub fn of(name: &'static str, settings: &Settings) -> Result<Self> {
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
        if !value.parse().is_ok_and(|number| self.allowed.contains(&number)) {
            let ([min_key, max_key], shown) = (Self::bound_keys(self.name), quoted(value));
            let (min, max) = self.allowed.clone().into_inner();
            refuse!("{key} is {shown}; it must be {min} to {max}, as {min_key} and {max_key} say");
        }
        Ok(())
    }

    pub fn validate(&self, own: &Overrides) -> Result<()> {
        own.get(self.name).map_or(Ok(()), |value| self.check(self.name, value))
    }

    /// The bounds may have changed since the group's value was set.
    pub fn for_group(&self, own: Option<&Overrides>) -> u64 {
        let number = own.and_then(|own| own.get(self.name)?.parse().ok()).unwrap_or(self.usual);
        number.clamp(*self.allowed.start(), *self.allowed.end())
    }
}

/// What holds for one group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub session_timeout: Duration,
    pub heartbeat_interval: Duration,
}

/// The settings for the members of one protocol's groups.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberConfig {
    session_timeout: Bounded,
    heartbeat_interval: Bounded,
    pub max_size: usize,
}

impl MemberConfig {
    pub(super) fn of(
        [session, heartbeat, max_size]: [&'static str; 3],
        settings: &Settings,
    ) -> Result<Self> {
        let config = Self {
            session_timeout: Bounded::of(session, settings)?,
            heartbeat_interval: Bounded::of(heartbeat, settings)?,
            max_size: settings.get(max_size),
        };
        config.check_order("group.", None).map(|()| config)
    }

    /// `own` are the group's settings.
    pub fn timing(&self, own: Option<&Overrides>) -> Timing {
        Timing {
            session_timeout: Duration::from_millis(self.session_timeout.for_group(own)),
            heartbeat_interval: Duration::from_millis(self.heartbeat_interval.for_group(own)),
        }
    }

    pub(super) fn validate(&self, own: &Overrides) -> Result<()> {
        self.session_timeout.validate(own)?;
        self.heartbeat_interval.validate(own)?;
        self.check_order("", Some(own))
    }

    fn check_order(&self, prefix: &str, own: Option<&Overrides>) -> Result<()> {
        let Timing { session_timeout, heartbeat_interval } = self.timing(own);
        if session_timeout <= heartbeat_interval {
            let (session, heartbeat) = (self.session_timeout.name, self.heartbeat_interval.name);
            refuse!(
                "{prefix}{session} must be above {prefix}{heartbeat}, or every session would end"
            );
        }
        Ok(())
    }
}
