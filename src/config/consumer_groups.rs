//! The settings of the `consumer` group protocol, for all groups and for each.

use std::time::Duration;

use super::group_bounds::MemberConfig;
use super::settings::Settings;
use super::table::GROUP_KEYS;
use super::{Result, refuse};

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
    pub members: MemberConfig,
    /// Never empty.
    pub assignors: Vec<Assignor>,
    pub may_upgrade: bool,
    pub may_downgrade: bool,
    pub regex_refresh_interval: Duration,
}

impl ConsumerConfig {
    pub(super) fn of(settings: &Settings) -> Result<Self> {
        let policy = settings.get::<String>("group.consumer.migration.policy");
        let assignors = settings.list("group.consumer.assignors").into_iter();
        let config = Self {
            members: MemberConfig::of([SESSION, HEARTBEAT, "group.consumer.max.size"], settings)?,
            assignors: assignors.filter_map(Assignor::named).collect(),
            may_upgrade: ["bidirectional", "upgrade"].contains(&&*policy),
            may_downgrade: ["bidirectional", "downgrade"].contains(&&*policy),
            regex_refresh_interval: settings.millis("group.consumer.regex.refresh.interval.ms"),
        };
        if config.assignors.is_empty() {
            refuse!("group.consumer.assignors is empty; name uniform, range or both");
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{GroupConfig, NodeConfig};

    fn config(pairs: &[(&str, &str)]) -> Result<GroupConfig> {
        NodeConfig::from_pairs(pairs).map(|config| config.groups)
    }

    #[test]
    fn a_default_gives_way_to_the_bounds_but_a_chosen_value_does_not() {
        let least = ("group.consumer.min.heartbeat.interval.ms", "5000");
        let own = [(HEARTBEAT.to_owned(), "2000".to_owned())].into();
        for own in [None, Some(&own)] {
            assert_eq!(
                config(&[least]).unwrap().consumer.members.timing(own).heartbeat_interval.as_secs(),
                5
            );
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
