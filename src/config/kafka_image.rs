//! What Kafka's Docker image reads, so that a Compose file need change only its image.
//!
//! Only our image does this. Elsewhere a leftover `KAFKA_LOG_DIRS` could redirect a node.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use super::environment::{key_after, variable_for};
use super::key::items;
use super::properties::read_text;
use super::security::keys::JAAS_FILE;
use super::{Properties, Result, table};

/// Our image sets this to `/`. The paths below are relative to it.
pub(super) const ROOT_VARIABLE: &str = "CORELANE_IMAGE_ROOT";
pub(super) const PREFIX: &str = "KAFKA_";
const MOUNTED_FILE: &str = "mnt/shared/config/server.properties";
const SECRETS: &str = "etc/kafka/secrets";
const OUR_DEFAULTS: &[u8] = include_bytes!("../../packaging/docker/server.properties");

/// Each names a file among the secrets, whose path or contents are the value of the key.
const SECRET_FILES: [(&str, &str); 5] = [
    ("KAFKA_SSL_KEYSTORE_FILENAME", "ssl.keystore.location"),
    ("KAFKA_SSL_TRUSTSTORE_FILENAME", "ssl.truststore.location"),
    ("KAFKA_SSL_KEY_CREDENTIALS", "ssl.key.password"),
    ("KAFKA_SSL_KEYSTORE_CREDENTIALS", "ssl.keystore.password"),
    ("KAFKA_SSL_TRUSTSTORE_CREDENTIALS", "ssl.truststore.password"),
];

/// It is for Java, for Kafka's scripts, or from Kubernetes for a service named `kafka`.
fn is_no_setting(name: &str) -> bool {
    ["VERSION", "HOME", "DEBUG", "CLUSTER_ID", "OPTS", "PORT"].contains(&name)
        || name.ends_with("_OPTS")
        || ["JMX_", "LOG4J_", "TOOLS_LOG4J_", "PORT_", "SERVICE_"]
            .iter()
            .any(|it| name.starts_with(it))
}

/// Applies Kafka's mounted file, and then its variables.
pub(super) fn apply(
    properties: &mut Properties,
    root: &Path,
    variables: &BTreeMap<String, OsString>,
) -> Result<()> {
    let mounted = root.join(MOUNTED_FILE);
    let mut given =
        if mounted.exists() { Properties::read(&mounted)? } else { Properties::default() };
    for (name, value) in variables {
        let is_setting = name.strip_prefix(PREFIX).is_some_and(|rest| !is_no_setting(rest))
            && !SECRET_FILES.iter().any(|(variable, _)| variable == name);
        if let Some(key) = key_after(PREFIX, name).filter(|_| is_setting) {
            given.set_from_variable(key, name, value)?;
        }
    }
    for (name, key) in SECRET_FILES {
        let Some(file) = variables.get(name).filter(|file| !file.is_empty()) else { continue };
        let path = root.join(SECRETS).join(file);
        let value =
            if key.ends_with("location") { path.into() } else { OsString::from(read_text(&path)?) };
        given.set_from_variable(key.into(), name, &value)?;
    }
    let options = variables.get("KAFKA_OPTS").map(|it| it.to_string_lossy()).unwrap_or_default();
    let flag = format!("-D{JAAS_FILE}=");
    if let Some(path) =
        options.split_whitespace().filter_map(|it| it.strip_prefix(&flag)).next_back()
    {
        given.set_from_variable(
            JAAS_FILE.into(),
            "KAFKA_OPTS",
            path.trim_matches(['"', '\'']).as_ref(),
        )?;
    }
    if let (None, Some(advertised)) =
        (given.value("listeners"), given.value("advertised.listeners"))
    {
        let listeners = on_every_interface(advertised);
        given.set_from_variable(
            "listeners".into(),
            "KAFKA_ADVERTISED_LISTENERS",
            listeners.as_ref(),
        )?;
    }

    // These defaults of ours would contradict what was given, or outrank it.
    let defaults = Properties::parse(OUR_DEFAULTS, "the image's defaults")?;
    for (key, rival) in [("advertised.listeners", "listeners"), ("log.dirs", "log.dir")] {
        if given.value(rival).is_some() && properties.value(key) == defaults.value(key) {
            properties.entries.remove(key);
        }
    }
    // Our variable wins even under a key's older name.
    for (lesser, key) in table::with_preferred_keys() {
        if variables.contains_key(&variable_for(lesser))
            && given.entries.get(key).is_some_and(|it| it.is_variable)
        {
            given.entries.remove(key);
            properties.entries.remove(key);
        }
    }
    properties.entries.append(&mut given.entries);
    properties.warnings.append(&mut given.warnings);
    Ok(())
}

fn on_every_interface(advertised: &str) -> String {
    let without_host = |item: &str| match item.split_once("://").zip(item.rsplit_once(':')) {
        Some(((name, _), (_, port))) => format!("{name}://:{port}"),
        None => item.into(),
    };
    items(advertised).map(without_host).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::NodeConfig;

    /// The image's own file under `variables`, one on each line.
    fn read(variables: &str) -> Properties {
        let pairs = variables.lines().filter_map(|line| line.trim().split_once('='));
        let mut properties = Properties::parse(OUR_DEFAULTS, "file").unwrap();
        properties
            .apply_environment(pairs.map(|(name, value)| (name.into(), value.into())))
            .unwrap();
        properties
    }

    #[test]
    fn a_compose_file_works_in_the_image_and_has_no_effect_elsewhere() {
        let compose = "
            CORELANE_NUM_PARTITIONS=7
            CLUSTER_ID=4L6g3nShT-eMCtK--X86sw
            KAFKA_NODE_ID=3
            KAFKA_PROCESS_ROLES=controller
            KAFKA_LISTENERS=CONTROLLER://:9093
            KAFKA_CONTROLLER_LISTENER_NAMES=CONTROLLER
            KAFKA_CONTROLLER_QUORUM_VOTERS=3@controller:9093
            KAFKA_LOG_DIR=/tmp/kraft-logs
            KAFKA_NUM_PARTITIONS=5
            KAFKA_OPTS=-Xss1m
            KAFKA_HEAP_OPTS=-Xmx1G
            KAFKA_JMX_PORT=9101
            KAFKA_PORT=tcp://10.0.0.1:9092";
        let load = |variables: &str| NodeConfig::from_properties(&read(variables)).unwrap();
        let config = load(&format!("{ROOT_VARIABLE}=/nonexistent{compose}"));
        assert_eq!((config.node_id.0, config.is_broker, config.num_partitions), (3, false, 7));
        assert_eq!((config.log_dir, config.warnings), ("/tmp/kraft-logs".into(), vec![]));
        let config = load(compose);
        assert_eq!((config.node_id.0, config.log_dir), (1, "/var/lib/corelane".into()));
    }

    #[test]
    fn the_mounted_file_and_secrets_are_where_kafkas_image_has_them() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [(MOUNTED_FILE, "node.id=4\nbroker.rack=a"), ("etc/kafka/secrets/creds", "word\n")]
        {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, text))
                .unwrap();
        }
        let root = root.path().display();
        let properties = read(&format!(
            "{ROOT_VARIABLE}={root}
            KAFKA_BROKER_RACK=b
            KAFKA_ADVERTISED_LISTENERS=SSL://broker:9092,OUTER://[::1]:19092
            KAFKA_SSL_KEYSTORE_FILENAME=node.jks
            KAFKA_SSL_KEYSTORE_CREDENTIALS=creds
            KAFKA_OPTS=-Xss1m -D{JAAS_FILE}=/etc/jaas.conf"
        ));
        let keys = ["node.id", "broker.rack", "listeners", "ssl.keystore.password", JAAS_FILE];
        let values = keys.map(|key| properties.value(key).unwrap());
        assert_eq!(values, ["4", "b", "SSL://:9092,OUTER://:19092", "word", "/etc/jaas.conf"]);
        let location = format!("{root}/{SECRETS}/node.jks");
        assert_eq!(properties.value("ssl.keystore.location"), Some(&*location));
    }
}
