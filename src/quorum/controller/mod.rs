//! The controller role: a voter of the metadata quorum, and at times the active controller.

mod active_controller;
pub mod bootstrap;
pub mod disk_failure;
pub mod fast_failover;
mod feature_levels;
mod listener;
mod membership;
mod status;
pub mod vote_guard;
pub mod voter;
