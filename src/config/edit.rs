//! Changes to settings while the cluster runs.

use std::collections::BTreeMap;

use super::describe::{ValueType, value_type};
use super::key::{Key, items};
use super::security::keys;
use super::{Result, names, quoted, refuse, restricted, table, validate_topic_configs};

/// The settings that were given to one topic, broker or group, under the names that they have there.
pub type Overrides = BTreeMap<String, String>;

/// One step of IncrementalAlterConfigs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    pub key: String,
    pub operation: Operation,
    /// Empty for a deletion.
    pub value: String,
}

/// `as i8` gives the protocol's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Operation {
    Set = 0,
    Delete = 1,
    Append = 2,
    Subtract = 3,
}

impl Operation {
    pub fn from_wire(number: i8) -> Option<Self> {
        [Self::Set, Self::Delete, Self::Append, Self::Subtract]
            .into_iter()
            .find(|&operation| operation as i8 == number)
    }
}

/// Whether a key is a topic's, a broker's or a group's name for a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Topic,
    Broker,
    Group,
}

impl Scope {
    fn key(self, name: &str) -> Option<&'static Key> {
        match self {
            Self::Topic => table::topic_key(name),
            Self::Broker => table::broker_key(name).or_else(|| table::running_key(name)),
            Self::Group => table::group_key(name),
        }
    }

    /// Applies `edits` in order. The result has yet to pass [`Self::validate`].
    pub fn edit(self, mut overrides: Overrides, edits: &[Edit]) -> Result<Overrides> {
        for edit in edits {
            let key = self.key(&edit.key);
            let value = match edit.operation {
                Operation::Delete => {
                    overrides.remove(&edit.key);
                    continue;
                }
                Operation::Set => edit.value.clone(),
                Operation::Append | Operation::Subtract => {
                    let Some(key) = key.filter(|key| value_type(key) == ValueType::List) else {
                        refuse!("{} is not a list; set it instead", quoted(&edit.key));
                    };
                    let list = overrides.get(&edit.key).map(String::as_str);
                    edit_list(list.or(key.default_value()).unwrap_or_default(), edit)
                }
            };
            let canonical = key.and_then(|key| key.kind.canonical(&value));
            overrides.insert(edit.key.clone(), canonical.unwrap_or(value));
        }
        Ok(overrides)
    }

    pub fn validate(self, overrides: &Overrides) -> Result<()> {
        match self {
            Self::Topic => validate_topic_configs(overrides),
            Self::Broker => validate_topic_configs(&as_topic_settings(overrides)?),
            // Its bounds are settings too, so `GroupConfig` checks it.
            Self::Group => Ok(()),
        }
    }
}

fn edit_list(list: &str, edit: &Edit) -> String {
    let mut list: Vec<_> = items(list).collect();
    let named = items(&edit.value);
    let mut seen = std::collections::BTreeSet::new();
    if edit.operation == Operation::Append {
        list.extend(named);
    } else {
        seen.extend(named);
    }
    list.retain(|&item| seen.insert(item));
    list.join(",")
}

/// Of a broker's settings, only the throttles, the request log, the balancer's and the defaults of
/// topic settings can change while it runs.
fn as_topic_settings(overrides: &Overrides) -> Result<Overrides> {
    let rename = |(name, value): (&String, &String)| {
        let default = table::broker_key(name).filter(|key| key.is_dynamic());
        let Some(key) = default.or_else(|| table::running_key(name)) else {
            refuse!("{} {}", quoted(name), why_not_while_running(name));
        };
        if key.kind.canonical(value).is_none() {
            refuse!("{name} is {}, expected {}", quoted(value), key.kind.expectation());
        }
        Ok(key.topic_name.map(|name| (name.to_owned(), value.clone())))
    };
    overrides.iter().map(rename).filter_map(Result::transpose).collect()
}

/// Why the broker key `name` cannot change while running, and what to do. The text follows the
/// key's name in a message.
fn why_not_while_running(name: &str) -> String {
    const FIXED: &str = "cannot be changed while the broker runs";
    let is_store = name.ends_with("store.location") || name.ends_with("store.type");
    let is_in_file = names::is_read_from_file(name);
    if keys::PLUG_IN_KEYS.iter().any(|key| name.ends_with(key)) {
        "names a Java class, which cannot run here; leave it out".into()
    } else if let Some((_, finer, _)) = table::FALLBACKS.iter().find(|it| it.0 == name) {
        format!("{FIXED}; set {finer} instead")
    } else if is_in_file && is_store {
        format!("{FIXED}; replace the contents of the store's file, which it reads by itself")
    } else if is_in_file {
        format!(
            "{FIXED}, as only the throttles, the request log, the balancer's settings and the \
             defaults of topic settings can; set it in the broker's file and restart the broker"
        )
    } else if let Some(key) = table::topic_key(name).filter(|key| key.name != name) {
        format!("is a topic's key; a broker's is {}", key.name)
    } else if let Some(advice) = names::where_to_set(name) {
        format!("is no setting of a broker; {advice}")
    } else if let Some(key) = restricted::find(name) {
        format!("cannot be obeyed: {}", key.advice)
    } else if let Some(meant) = names::intended_broker_key(name) {
        format!("is unknown; did you mean {meant}?")
    } else {
        "has no effect in Corelane, neither here nor in the broker's file; leave it out".into()
    }
}

#[cfg(test)]
mod tests {
    use super::Operation::{Append, Delete, Set, Subtract};
    use super::*;

    fn edit(key: &str, operation: Operation, value: &str) -> Edit {
        Edit { key: key.into(), operation, value: value.into() }
    }

    #[test]
    fn edits_leave_other_keys_alone_and_store_the_usual_spelling() {
        let before = [("flush.ms", "1"), ("flush.messages", "2")];
        let before = before.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        let edits = [
            edit("flush.ms", Delete, ""),
            edit("never.set", Delete, ""),
            edit("max.message.bytes", Set, " 0300"),
        ];
        let after = Scope::Topic.edit(before, &edits).unwrap();
        let after: Vec<_> = after.iter().map(|(key, value)| format!("{key}={value}")).collect();
        assert_eq!(after, ["flush.messages=2", "max.message.bytes=300"]);
    }

    #[test]
    fn a_list_starts_from_its_default_and_holds_each_item_once() {
        let after = |operation, value| {
            let edits = [edit("process.roles", operation, value)];
            Scope::Broker.edit(Overrides::new(), &edits).unwrap()["process.roles"].clone()
        };
        assert_eq!(after(Append, "x, broker,x"), "broker,controller,x");
        assert_eq!(after(Subtract, "broker,absent"), "controller");
        assert_eq!(after(Subtract, "controller,broker"), "");
        assert!(Scope::Topic.edit(Overrides::new(), &[edit("flush.ms", Append, "1")]).is_err());
    }

    #[test]
    fn a_running_broker_takes_only_the_defaults_of_topic_settings() {
        let check = |key: &str, value: &str| {
            let outcome = Scope::Broker.validate(&[(key.into(), value.into())].into());
            outcome.map_err(|error| error.to_string())
        };
        assert_eq!(check("message.max.bytes", "1"), Ok(()));
        assert!(check("message.max.bytes", "x").unwrap_err().starts_with("message.max.bytes is"));
        assert!(check("max.message.bytes", "1").unwrap_err().ends_with("is message.max.bytes"));
        for (key, advice) in [
            ("node.id", "set it in the broker's file"),
            ("listener.name.a.max.connections", "set it in the broker's file"),
            ("listener.name.a.ssl.keystore.key", "set it in the broker's file"),
            ("listener.name.a.ssl.keystore.location", "replace the contents"),
            ("log.level", "--log-level"),
            ("log.retention.hours", "set log.retention.ms instead"),
            ("leader.replication.throttled.replicas", "only a topic takes it"),
            ("log.cleaner.enable", "cleanup.policy"),
            ("principal.builder.class", "leave it out"),
            ("num.io.threads", "leave it out"),
            ("ssl.keystore.password", "set it in the broker's file"),
            ("message.max.byte", "did you mean message.max.bytes?"),
        ] {
            let error = check(key, "1").unwrap_err();
            assert!(error.contains(advice), "{error}");
        }
    }
}
