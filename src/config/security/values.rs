//! Finds a security key's value: with a listener's prefix first, and then without.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Mechanism;
use super::keys::{self, PREFIX};
use crate::config::connections::LISTENER_LIMITS;
use crate::config::key::{Kind, items};
use crate::config::properties::Entry;
use crate::config::settings::bounded_millis;
use crate::config::{Properties, Result, quoted, refuse, restricted};

pub(in crate::config) struct SecurityValues {
    entries: BTreeMap<String, Entry>,
}

/// The values as one listener sees them, or those without a prefix.
#[derive(Clone, Copy)]
pub(in crate::config) struct ListenerScope<'a> {
    values: &'a SecurityValues,
    pub(super) listener: Option<&'a str>,
    /// Its name may follow the listener's in a prefix.
    mechanism: Option<Mechanism>,
}

impl SecurityValues {
    pub fn of(properties: &Properties) -> Self {
        let entries = properties.entries.iter();
        Self { entries: entries.map(|(key, entry)| (key.to_lowercase(), entry.clone())).collect() }
    }

    pub fn all(&self) -> ListenerScope<'_> {
        ListenerScope { values: self, listener: None, mechanism: None }
    }

    pub fn listener<'a>(&'a self, name: &'a str) -> ListenerScope<'a> {
        ListenerScope { values: self, listener: Some(name), mechanism: None }
    }

    /// A warning, if some keys' prefixes name none of `listeners`.
    pub(super) fn unknown_listeners<T>(&self, listeners: &BTreeMap<String, T>) -> Option<String> {
        let prefixes: Vec<_> = listeners.keys().map(|name| prefix(name)).collect();
        let is_known = |rest: &str| {
            keys::is_read(keys::without_mechanism(rest)) || LISTENER_LIMITS.contains(&rest)
        };
        let is_stray = |key: &&String| {
            let mut rests = prefixes.iter().filter_map(|prefix| key.strip_prefix(prefix));
            key.starts_with(PREFIX) && keys::is_read(key) && !rests.any(is_known)
        };
        let strays: BTreeSet<_> = self.entries.keys().filter(is_stray).map(|k| quoted(k)).collect();
        let strays = Vec::from_iter(strays).join(", ");
        (!strays.is_empty())
            .then(|| format!("these name no listener of this node, or no mechanism: {strays}"))
    }
}

fn prefix(listener: &str) -> String {
    format!("{PREFIX}{}.", listener.to_lowercase())
}

impl<'a> ListenerScope<'a> {
    pub(super) fn of_mechanism(self, mechanism: Mechanism) -> Self {
        Self { mechanism: Some(mechanism), ..self }
    }

    pub fn own(&self, key: &str) -> Option<&'a Entry> {
        let get = |key: &str| self.values.entries.get(&(prefix(self.listener?) + key));
        self.mechanism.and_then(|mechanism| get(&mechanism.key(key))).or_else(|| get(key))
    }

    pub(super) fn is_own(&self, key: &str) -> bool {
        self.own(key).is_some()
    }

    /// The entry for `key`, even if its value is empty.
    pub(super) fn written(&self, key: &str) -> Option<&'a Entry> {
        self.own(key).or(self.values.entries.get(key))
    }

    pub(super) fn entry(&self, key: &str) -> Option<&'a Entry> {
        self.written(key).filter(|entry| !entry.value.is_empty())
    }

    pub(super) fn text(&self, key: &str) -> &'a str {
        let default = keys::find(key).and_then(|key| key.default_value()).unwrap_or_default();
        self.entry(key).map_or(default, |entry| &entry.value)
    }

    pub(super) fn list(&self, key: &str) -> Vec<String> {
        items(self.text(key)).map(String::from).collect()
    }

    /// Which of the key's allowed words was written, ignoring case.
    pub fn word(&self, key: &str) -> Result<Option<&'static str>> {
        let kind = keys::find(key).expect("the key is in a table").kind;
        let words = if let Kind::OneOf(words) = kind { words } else { &["true", "false"] };
        let Some(Entry { value, place, .. }) = self.entry(key) else { return Ok(None) };
        match words.iter().find(|word| word.eq_ignore_ascii_case(value)) {
            Some(word) => Ok(Some(word)),
            None => refuse!("{place}: {key} is {}, expected {}", quoted(value), kind.expectation()),
        }
    }

    pub(super) fn number(&self, key: &str) -> Result<u64> {
        let (kind, text) = (keys::find(key).expect("the key is in a table").kind, self.text(key));
        match kind.canonical(text).and_then(|number| number.parse().ok()) {
            Some(number) => Ok(number),
            None => refuse!("{key} is {}, expected {}", quoted(text), kind.expectation()),
        }
    }

    pub(super) fn millis(&self, key: &str) -> Result<Duration> {
        self.number(key).map(bounded_millis)
    }

    pub(super) fn jaas_key(&self, mechanism: Mechanism) -> String {
        match self.listener {
            Some(name) => prefix(name) + &mechanism.key("sasl.jaas.config"),
            None => "sasl.jaas.config".into(),
        }
    }

    pub(super) fn check_tls_keys(&self) -> Result<()> {
        restricted::TLS_KEYS.iter().try_for_each(|key| {
            self.written(key.name).map_or(Ok(()), |entry| key.check(entry, &Properties::default()))
        })
    }

    /// Refuses the Java classes that would supply or check a password.
    pub(super) fn refuse_sasl_plug_ins(&self, mechanism: Mechanism) -> Result<()> {
        for key in keys::PLUG_IN_KEYS.iter().filter(|key| key.starts_with("sasl.")) {
            self.refuse_plug_in(key)?;
            self.refuse_plug_in(&mechanism.key(key))?;
        }
        Ok(())
    }

    pub(super) fn refuse_plug_in(&self, key: &str) -> Result<()> {
        match self.entry(key) {
            Some(Entry { value, place, .. }) if !value.starts_with("org.apache.kafka.common.") => {
                refuse!("{place}: {key} names a Java class, which cannot run here; remove the key")
            }
            _ => Ok(()),
        }
    }
}
