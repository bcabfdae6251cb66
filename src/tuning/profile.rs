//! The profiles, which are built into the binary.

use serde::Deserialize;

const COMMON: &str = include_str!("../../tuning/common.toml");

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Profile {
    Throughput,
    LowLatency,
}

#[derive(Deserialize)]
pub struct Item {
    pub name: String,
    pub reason: String,
    #[serde(flatten)]
    pub(super) check: Check,
}

/// A check with `advice` is for the operator to fix, since that needs a reboot, a remount or a login.
#[derive(Deserialize)]
#[serde(tag = "check", rename_all = "kebab-case")]
pub(super) enum Check {
    /// `{core}`, `{ssd}` or `{hdd}` in the path stands for each core or disk that the node uses.
    File {
        path: String,
        #[serde(flatten)]
        want: Want,
    },
    NetworkInterrupts {
        cores: Cores,
    },
    /// Whether a node that is started from this shell would get io_uring.
    IoBackend,
    TransmitQueues,
    ReceiveQueues,
    Limit {
        row: String,
        at_least: u64,
        advice: String,
    },
    NotRunning {
        process: String,
        advice: String,
    },
    /// The file must list every shard's core.
    KernelCores {
        path: String,
        advice: String,
    },
    FileSystem {
        one_of: Vec<String>,
        advice: String,
    },
    MountOptions {
        with: Vec<String>,
        without: Vec<String>,
        advice: String,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Want {
    /// Any of these is accepted. Otherwise the first is set.
    OneOf(Vec<String>),
    /// A bound for each of the file's numbers.
    AtLeast(Vec<u64>),
    AtMost(Vec<u64>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Cores {
    All,
    /// The cores that run no shard.
    Spare,
}

impl Profile {
    pub fn items(self) -> Vec<Item> {
        #[derive(Deserialize)]
        struct File {
            item: Vec<Item>,
        }
        let own = match self {
            Self::Throughput => include_str!("../../tuning/throughput.toml"),
            Self::LowLatency => include_str!("../../tuning/low-latency.toml"),
        };
        let parse = |text| toml::from_str::<File>(text).expect("a test parses every profile").item;
        [COMMON, own].into_iter().flat_map(parse).collect()
    }
}

impl Want {
    /// The acceptable value nearest to `current`. `None` if `current` is not of the expected form.
    pub fn nearest(&self, current: &str) -> Option<String> {
        let (bounds, limit): (_, fn(u64, u64) -> u64) = match self {
            Self::OneOf(words) => {
                return words.iter().find(|word| *word == current).or(words.first()).cloned();
            }
            Self::AtLeast(bounds) => (bounds, u64::max),
            Self::AtMost(bounds) => (bounds, u64::min),
        };
        let numbers: Vec<u64> =
            current.split(' ').map(|n| n.parse().ok()).collect::<Option<_>>()?;
        let limited = numbers.iter().zip(bounds).map(|(&n, &bound)| limit(n, bound).to_string());
        (numbers.len() == bounds.len()).then(|| limited.collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::ValueEnum;

    use super::*;

    #[test]
    fn every_item_has_a_name_of_its_own_and_a_reason() {
        for profile in Profile::value_variants() {
            let items = profile.items();
            let names: BTreeSet<_> = items.iter().map(|item| &item.name).collect();
            assert_eq!(names.len(), items.len(), "{profile:?}");
            assert!(items.iter().all(|item| item.reason.ends_with('.')), "{profile:?}");
        }
    }

    #[test]
    fn a_bound_leaves_alone_what_is_already_past_it() {
        let want = Want::AtLeast(vec![4, 16, 64]);
        assert_eq!(want.nearest("8 8 128").unwrap(), "8 16 128");
        assert_eq!(
            [want.nearest("8 8"), want.nearest("a b c"), want.nearest("")],
            [None, None, None]
        );
        assert_eq!(Want::AtMost(vec![1]).nearest("0").unwrap(), "0");
    }
}
