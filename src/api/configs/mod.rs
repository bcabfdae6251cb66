//! Requests that read and change the settings of topics, groups and brokers.

pub mod alter_configs;
pub mod describe_configs;
pub mod list_config_resources;
mod loggers;
