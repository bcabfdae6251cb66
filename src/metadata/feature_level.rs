//! The one number that says which stored and peer formats a cluster may use.

use std::fmt;

/// A release reads every level up to its [`Self::LATEST`]. A cluster's level only rises, and only
/// once every node reads the new one. So a format may be written from the level that added it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FeatureLevel(pub u16);

impl FeatureLevel {
    /// The first release's formats. A node or a record that names no level means this one.
    pub const V1: Self = Self(1);
    pub const V2: Self = Self(2);
    /// The highest that this release reads.
    pub const LATEST: Self = Self::V2;
}

impl Default for FeatureLevel {
    fn default() -> Self {
        Self::V1
    }
}

impl fmt::Display for FeatureLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "this release of Corelane is too old for the cluster, which is at feature level {needed}: it \
     reads only up to level {supported}. Upgrade this node"
)]
pub struct TooOld {
    pub needed: FeatureLevel,
    pub supported: FeatureLevel,
}

impl TooOld {
    pub fn check(needed: FeatureLevel, supported: FeatureLevel) -> Result<(), Self> {
        if needed <= supported { Ok(()) } else { Err(Self { needed, supported }) }
    }
}
