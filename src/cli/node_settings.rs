//! Where `serve`, `recover` and `tune` get a node's settings from.

use std::path::PathBuf;

use anyhow::Result;

use crate::config::Properties;

#[derive(clap::Args)]
pub struct NodeSettings {
    /// Settings in Kafka's format. A variable such as CORELANE_LOG_DIRS wins over the file
    /// [default: one node on 127.0.0.1:9092, data in ./corelane-data]
    #[arg(value_name = "server.properties")]
    file: Option<PathBuf>,
    /// Set one key, over the file and the environment; may be repeated
    #[arg(long = "override", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

impl NodeSettings {
    pub fn read(&self) -> Result<Properties> {
        let mut properties =
            self.file.as_deref().map(Properties::read).transpose()?.unwrap_or_default();
        properties.apply_environment(std::env::vars_os())?;
        for assignment in &self.overrides {
            properties.apply_override(assignment)?;
        }
        properties.expand_variables()?;
        Ok(properties)
    }
}
