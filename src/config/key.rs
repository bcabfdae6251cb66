//! What the table says about one key, and how a value is checked against it.

use super::BalancerConfig;
use super::throttle::ThrottledReplicas;

/// The longest string that every version of DescribeConfigs can carry.
const VALUE_BYTES_MAX: usize = i16::MAX as usize;

/// One setting.
#[derive(Debug)]
pub struct Key {
    /// Its name in `server.properties`.
    pub name: &'static str,
    /// Its name on a topic, if a topic may override it.
    pub topic_name: Option<&'static str>,
    pub kind: Kind,
    pub default: KeyDefault,
    pub doc: &'static str,
}

/// A value's type and bounds.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Boolean,
    /// Least and greatest value.
    Int(i32, i32),
    /// Least value.
    Long(i64),
    /// From 0 to 1.
    Ratio,
    OneOf(&'static [&'static str]),
    Text,
    /// Comma-separated.
    List,
    /// Any of these words, or none.
    ListOf(&'static [&'static str]),
    /// `*`, or any number of `partition:broker`.
    Replicas,
}

/// The value of a key that is not set.
#[derive(Clone, Copy, Debug)]
pub enum KeyDefault {
    Value(&'static str),
    /// The default depends on other settings. The text explains how, for the docs.
    Derived(&'static str),
}

impl Key {
    /// Whether it can be set for brokers while they run.
    pub fn is_dynamic(&self) -> bool {
        self.topic_name.is_some() || BalancerConfig::has_key(self.name)
    }

    pub fn default_value(&self) -> Option<&'static str> {
        match self.default {
            KeyDefault::Value(value) => Some(value),
            KeyDefault::Derived(_) => None,
        }
    }
}

impl Kind {
    /// `value` in its canonical form, or `None` if it is of another type or out of bounds.
    pub fn canonical(self, value: &str) -> Option<String> {
        let value = value.trim();
        let number = |min: i64, max: i64| {
            value.parse().ok().filter(|n: &i64| (min..=max).contains(n)).map(|n| n.to_string())
        };
        match self {
            Kind::Boolean => Kind::OneOf(&["true", "false"]).canonical(&value.to_ascii_lowercase()),
            Kind::Int(min, max) => number(min.into(), max.into()),
            Kind::Long(min) => number(min, i64::MAX),
            Kind::OneOf(words) => words.contains(&value).then(|| value.into()),
            Kind::Ratio => value
                .parse()
                .ok()
                .filter(|n: &f64| (0.0..=1.0).contains(n))
                .map(|n| format!("{n:?}")),
            Kind::ListOf(words) => {
                let mut list = Vec::new();
                for item in items(value) {
                    let word = Kind::OneOf(words).canonical(item)?;
                    list.extend((!list.contains(&word)).then_some(word));
                }
                Some(list.join(","))
            }
            Kind::Replicas => {
                let list = items(value).collect::<Vec<_>>().join(",");
                (list.len() <= VALUE_BYTES_MAX && ThrottledReplicas::parse(&list).is_some())
                    .then_some(list)
            }
            Kind::Text | Kind::List => (!value.contains(char::is_control)).then(|| value.into()),
        }
    }

    /// Completes "expected ...".
    pub fn expectation(self) -> String {
        match self {
            Kind::Boolean => "true or false".into(),
            Kind::Int(min, max) => format!("a whole number from {min} to {max}"),
            Kind::Long(min) => format!("a whole number from {min} to 2^63-1"),
            Kind::OneOf(words) => words.join(" or "),
            Kind::Ratio => "a number from 0 to 1".into(),
            Kind::ListOf(words) => format!("a list of {}", words.join(" and/or ")),
            Kind::Replicas => "* or a list of partition:broker, below 32 KiB".into(),
            Kind::Text => "one line of text".into(),
            Kind::List => "a comma-separated list".into(),
        }
    }
}

/// The items of a comma-separated list, without the spaces around them.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
