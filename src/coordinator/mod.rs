//! State machines whose state is stored in a partition of an internal topic.

pub mod group;
