//! Values that have passed the table's checks, and typed access to them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::str::FromStr;
use std::time::Duration;

use super::environment::{VARIABLE_PREFIX, variable_for};
use super::key::{Key, Kind, items};
use super::properties::{Entry, Properties};
use super::restricted::Allowed;
use super::security::keys;
use super::{Result, kafka_image, names, quoted, refuse, restricted, table};

/// The keys that were set, under their broker names, with their values in canonical form.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings(BTreeMap<&'static str, String>);

impl Settings {
    /// Checks each key by itself. Keys that have no meaning here share one warning.
    pub fn check(properties: &Properties, warnings: &mut Vec<String>) -> Result<Self> {
        restricted::check(restricted::NODE_KEYS, properties)?;
        let mut settings = Self::default();
        let mut ignored = Vec::new();
        for (name, entry) in &properties.entries {
            let is_met = restricted::find(name).is_some_and(|key| {
                !matches!(
                    key.allowed,
                    Allowed::IgnoredWith(_) | Allowed::DefaultPortOrIgnoredWith(_)
                )
            });
            if is_met || keys::is_read(name) {
                continue;
            }
            let written = match entry.is_variable || !names::looks_like_a_key(name) {
                true => entry.place.clone(),
                false => quoted(name),
            };
            let spelt = |key: &str| match entry.is_variable {
                true if entry.place.starts_with(kafka_image::PREFIX) => {
                    variable_for(key).replacen(VARIABLE_PREFIX, kafka_image::PREFIX, 1)
                }
                true => variable_for(key),
                false => key.into(),
            };
            let aliases = table::ALIASES.iter().filter(|(alias, _)| alias == name);
            if let Some(key) = table::broker_key(name) {
                settings.add(key, name, entry, warnings)?;
            } else if aliases.clone().next().is_some() {
                for (_, newer) in aliases.filter(|(_, it)| !properties.entries.contains_key(*it)) {
                    let key = table::broker_key(newer).expect("it is in the table");
                    settings.add(key, name, entry, warnings)?;
                }
            } else if let Some(key) = keys::without_prefix(name).and_then(table::broker_key) {
                refuse!(
                    "{}: {} holds for the whole node; write it without the listener's prefix",
                    entry.place,
                    key.name
                );
            } else if let Some(meant) = names::intended_broker_key(name) {
                let meant = spelt(&meant);
                refuse!("{}: unknown setting {}; did you mean {meant}?", entry.place, quoted(name));
            } else if let Some(key) = table::topic_key(name).filter(|key| key.name != name) {
                ignored
                    .push(format!("{written} (a topic's key; a broker's is {})", spelt(key.name)));
            } else if let Some(advice) = names::where_to_set(name) {
                ignored.push(format!("{written} ({advice})"));
            } else {
                ignored.push(written);
            }
        }
        if !ignored.is_empty() {
            warnings.push(format!("these settings have no effect here: {}", ignored.join(", ")));
        }
        settings.apply_fallbacks();
        Ok(settings)
    }

    fn apply_fallbacks(&mut self) {
        for &(fallback, name, factor) in table::FALLBACKS {
            if self.explicit(fallback).is_some() {
                // -1 means "never" in any unit.
                let value = (self.get::<i64>(fallback) * factor).max(-1);
                self.0.entry(name).or_insert(value.to_string());
            }
        }
    }

    fn add(
        &mut self,
        key: &'static Key,
        name: &str,
        Entry { value, place, .. }: &Entry,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let free_form = matches!(key.kind, Kind::Text | Kind::List);
        if value.is_empty() && free_form && key.default_value().is_none_or(str::is_empty) {
            return Ok(());
        }
        let shown = quoted(value);
        if value.contains("${") {
            refuse!(
                "{place}: {name} is {shown}, but variables are not expanded unless \
                 config.providers lists their provider; add it, or write the value"
            );
        }
        let is_usable = |value: &String| !value.is_empty() || matches!(key.kind, Kind::ListOf(_));
        let Some(canonical) = key.kind.canonical(value).filter(is_usable) else {
            refuse!("{place}: {name} is {shown}, expected {}", key.kind.expectation());
        };
        if free_form && (value.starts_with(['"', '\'']) || value.contains(" #")) {
            warnings.push(format!("{place}: {name} is {shown}: quotes and # are part of a value"));
        }
        self.set(key, canonical);
        Ok(())
    }

    pub fn set(&mut self, key: &'static Key, canonical: String) {
        self.0.insert(key.name, canonical);
    }

    pub fn overlay(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// The value, only if it was set.
    pub fn explicit(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The value, or else the table's default if that is a constant.
    pub fn text(&self, name: &str) -> Option<&str> {
        let key = table::broker_key(name).expect("the key is in the table");
        self.explicit(name).or(key.default_value())
    }

    pub fn optional<T: FromStr<Err: Debug>>(&self, name: &str) -> Option<T> {
        self.text(name).map(|value| value.parse().expect("the table's bounds fit the type"))
    }

    pub fn get<T: FromStr<Err: Debug>>(&self, name: &str) -> T {
        self.optional(name).expect("the key has a constant default")
    }

    pub fn list(&self, name: &str) -> Vec<&str> {
        self.text(name).map(items).into_iter().flatten().collect()
    }

    pub fn millis(&self, name: &str) -> Duration {
        bounded_millis(self.get(name))
    }
}

/// Stands for "never" while staying safe to add to an `Instant`.
pub const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub fn bounded_millis(millis: u64) -> Duration {
    Duration::from_millis(millis).min(FOREVER)
}
