//! Settings from `CORELANE_*` variables, named as Kafka's Docker image names its `KAFKA_*` ones.

use super::kafka_image::ROOT_VARIABLE;

pub const VARIABLE_PREFIX: &str = "CORELANE_";
/// These variables are not settings.
const FLAG_VARIABLES: &[&str] = &["CORELANE_LOG_LEVEL", "CORELANE_LOG_FORMAT", ROOT_VARIABLE];

/// The variable that sets `key`.
pub(super) fn variable_for(key: &str) -> String {
    let name = key.replace('_', "__").replace('-', "___").replace('.', "_");
    format!("{VARIABLE_PREFIX}{}", name.to_ascii_uppercase())
}

/// The key that `variable` sets, or `None` if the variable is not a setting.
pub(super) fn key_of(variable: &str) -> Option<String> {
    key_after(VARIABLE_PREFIX, variable).filter(|_| !FLAG_VARIABLES.contains(&variable))
}

pub(super) fn key_after(prefix: &str, variable: &str) -> Option<String> {
    let name = variable.strip_prefix(prefix)?.to_ascii_lowercase();
    Some(name.replace('_', ".").replace("...", "-").replace("..", "_"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use std::ffi::OsString;

    use super::*;
    use crate::config::NodeConfig;
    use crate::config::{Properties, Result, table};
    use crate::ids::NodeId;

    fn load(file: &str, variables: &[(&str, &str)]) -> Result<NodeConfig> {
        let mut properties = Properties::parse(file.as_bytes(), "file")?;
        properties.apply_environment(variables.iter().map(|&(k, v)| (k.into(), v.into())))?;
        NodeConfig::from_properties(&properties)
    }

    #[test]
    fn every_key_has_a_variable_of_its_own() {
        for key in table::KEYS.iter().map(|key| key.name).chain(["a.b_c-d"]) {
            let variable = variable_for(key);
            assert!(!FLAG_VARIABLES.contains(&&*variable));
            assert_eq!(key_of(&variable).unwrap(), key);
        }
        assert_eq!(variable_for("a.b_c-d"), "CORELANE_A_B__C___D");
    }

    #[test]
    fn variables_of_other_programs_are_named_without_their_values() {
        let variables =
            [("CORELANE_BINARY", "secret"), ("CORELANE_PORT", "tcp://a:1"), ("KAFKA_NODE_ID", "5")];
        let config = load("node.id=2", &variables).unwrap();
        assert_eq!(config.node_id, NodeId(2));
        assert_eq!(
            config.warnings,
            ["these settings have no effect here: CORELANE_BINARY, CORELANE_PORT"]
        );
    }

    #[test]
    fn a_refusal_names_the_variable() {
        for (variable, value, cause) in [
            ("CORELANE_LOG_DRIS", "x", "did you mean CORELANE_LOG_DIRS?"),
            ("CORELANE_NODEID", "1", "did you mean CORELANE_NODE_ID?"),
            ("CORELANE_NODE_ID", "one", "node.id is \"one\", expected a whole number"),
            ("CORELANE_AUTHORIZER_CLASS_NAME", "Acl", "the only one here"),
        ] {
            let error = load("node.id=2", &[(variable, value)]).unwrap_err().to_string();
            assert!(error.starts_with(variable) && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_variable_that_the_file_outranks_is_reported() {
        let config = load("node.id=2", &[("CORELANE_BROKER_ID", "3")]).unwrap();
        assert_eq!(config.node_id, NodeId(2));
        assert!(config.warnings[0].ends_with("file, line 1; use CORELANE_NODE_ID"));
    }

    #[test]
    fn only_a_value_that_is_read_must_be_text() {
        let apply = |name: &str| {
            Properties::default().apply_environment([(name.into(), OsString::from_vec(vec![255]))])
        };
        assert!(apply("CORELANE_BINARY").is_ok());
        assert!(apply("CORELANE_LOG_DIRS").unwrap_err().to_string().contains("not UTF-8"));
    }
}
