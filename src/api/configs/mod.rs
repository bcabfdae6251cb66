//! Requests that read and change the settings of topics and brokers.

pub mod alter_configs;
pub mod describe_configs;
