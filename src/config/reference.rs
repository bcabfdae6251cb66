//! Generates the tables in `docs/configuration.md`, and keeps them current.

use std::{env, fs};

use super::key::{Key, KeyDefault, Kind};
use super::restricted::{self, Allowed, Restricted};
use super::security::keys::{LISTENER_KEYS, NODE_KEYS};
use super::table::{
    FIXED_TOPIC_KEYS, GROUP_ONLY_KEYS, KEYS, RATE_KEYS, REQUEST_LOG_KEYS, THROTTLE_KEYS,
    TOPIC_ONLY_KEYS,
};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/configuration.md");
const MARKER: &str = "<!-- The rest is generated from src/config/table.rs: \
                      UPDATE_DOCS=1 cargo test --lib config::reference -->\n";

/// The values, default and meaning of `key`, as the last cells of a row.
fn cells(key: &Key) -> String {
    let values = match key.kind {
        Kind::Int(min, i32::MAX) => format!("{min} to 2^31-1"),
        Kind::Int(min, max) => format!("{min} to {max}"),
        Kind::Long(i64::MIN) => "-2^63 to 2^63-1".into(),
        Kind::Long(min) => format!("{min} to 2^63-1"),
        Kind::Text => "text".into(),
        Kind::List => "list".into(),
        Kind::Replicas => "`*`, or a list of `partition:broker`".into(),
        Kind::Boolean | Kind::Ratio | Kind::OneOf(_) | Kind::ListOf(_) => key.kind.expectation(),
    };
    let default = match key.default {
        KeyDefault::Value(value) if value.parse() == Ok(i64::MAX) => "2^63-1".into(),
        KeyDefault::Value("") => "none".into(),
        KeyDefault::Value(value) => format!("`{value}`"),
        KeyDefault::Derived(rule) => rule.into(),
    };
    format!("{values} | {default} | {} |\n", key.doc)
}

fn rows<'a>(keys: impl IntoIterator<Item = &'a Key>) -> String {
    keys.into_iter().map(|key| format!("| `{}` | {}", key.name, cells(key))).collect()
}

fn restricted_row(key: &Restricted) -> String {
    let any = |words: &[&str]| format!("`{}`", words.join("` or `"));
    let allowed = match key.allowed {
        Allowed::Values([]) => "Never".into(),
        Allowed::Values(values) => format!("With the value {}", any(values)),
        Allowed::AtLeast(i64::MAX) => "With the value 2^63-1".into(),
        Allowed::AtLeast(least) => format!("With {least} or more"),
        Allowed::IgnoredWith(keys) => format!("If {} is set too", any(keys)),
        Allowed::DefaultPortOrIgnoredWith(key) => format!("With `9092`, or if `{key}` is set too"),
        Allowed::FirstLogDir => "If it is the first of `log.dirs`".into(),
    };
    let (first, rest) = key.advice.split_at(1);
    format!("| `{}` | {allowed} | {}{rest}. |\n", key.name, first.to_uppercase())
}

fn tables() -> String {
    let node = rows(KEYS.iter().filter(|key| key.topic_name.is_none()));
    let topic: String = KEYS
        .iter()
        .filter_map(|key| Some((key.topic_name?, key)))
        .map(|(name, key)| format!("| `{name}` | `{}` | {}", key.name, cells(key)))
        .chain(TOPIC_ONLY_KEYS.iter().map(|key| format!("| `{}` | | {}", key.name, cells(key))))
        .collect();
    let group = rows(GROUP_ONLY_KEYS);
    let throttles = rows(THROTTLE_KEYS.iter().chain(RATE_KEYS));
    let request_log = rows(REQUEST_LOG_KEYS);
    let (security, listener) = (rows(NODE_KEYS), rows(LISTENER_KEYS));
    let fixed: String = FIXED_TOPIC_KEYS
        .iter()
        .map(|key| {
            format!("| `{}` | `{}` | {} |\n", key.name, key.default_value().unwrap(), key.doc)
        })
        .collect();
    let refused: String =
        restricted::NODE_KEYS.iter().chain(restricted::TLS_KEYS).map(restricted_row).collect();
    format!(
        "\n## Node settings\n\n\
         | Key | Values | Default | Meaning |\n|---|---|---|---|\n{node}\n\
         ## Security\n\n\
         [Security](security.md) explains how to use these. DescribeConfigs does not list \
         them.\n\n\
         | Key | Values | Default | Meaning |\n|---|---|---|---|\n{security}\n\
         Each of the following applies to a single listener if you prefix it with \
         `listener.name.<name>.`.\n\n\
         | Key | Values | Default | Meaning |\n|---|---|---|---|\n{listener}\n\
         ## Topic settings\n\n\
         Set one with `corelane topics --create --config key=value`. The broker's key gives the \
         default\nfor topics that do not set their own.\n\n\
         | Topic's key | Broker's key | Values | Default | Meaning |\n|---|---|---|---|---|\n{topic}\n\
         ## Group settings\n\n\
         Set one with `corelane configs --alter --group`. A group can also override each \
         `group.consumer.*` and\n`group.share.*` key above that has a `min` and a `max`, by its \
         name without `group.`.\n\n\
         | Key | Values | Default | Meaning |\n|---|---|---|---|\n{group}\n\
         ## Replication throttles\n\n\
         The lists are set on topics. The rates are set with `corelane configs` on one broker or on \
         all, and have no\neffect in a file. [Operations](operations.md#throttles) has the rules.\n\n\
         | Key | Values | Default | Meaning |\n|---|---|---|---|\n{throttles}\n\
         ## The request log\n\n\
         This too is set with `corelane configs`, on one broker or on all, and not in a file.\n\n\
         | Key | Values | Default | Meaning |\n|---|---|---|---|\n{request_log}\n\
         ## Node settings that are refused\n\n\
         Corelane cannot obey these keys, and ignoring them would change access, a limit or what \
         is stored.\nSo a node refuses to start with one, unless it is harmless. The last five \
         matter only on a listener with TLS.\n\n\
         | Key | Accepted | What to do otherwise |\n|---|---|---|\n{refused}\n\
         ## Topic settings that are refused\n\n\
         These keys accept only their default value.\n\n\
         | Key | Default | Reason |\n|---|---|---|\n{fixed}"
    )
}

#[test]
fn the_reference_page_is_current() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (prose, _) = page.split_once(MARKER).expect("the page has the marker");
    let current = format!("{prose}{MARKER}{}", tables());
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, &current).unwrap();
    }
    assert!(
        fs::read_to_string(PAGE).unwrap() == current,
        "docs/configuration.md is stale: run UPDATE_DOCS=1 cargo test --lib config::reference"
    );
}
