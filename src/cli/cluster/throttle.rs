//! Sets and lifts the replication throttles around a plan's moves.

use std::collections::BTreeMap;

use anyhow::Result;

use super::plan::Move;
use crate::client::Client;
use crate::client::configs::Entity;
use crate::config::{DIRECTORY_MOVE_RATE_KEY, Side};

/// A setting's value may be 32 KiB long. Past this, the whole topic is throttled.
const LIST_BYTES_MAX: usize = 32_000;

/// Bytes a second, with or without a binary suffix.
pub fn parse_rate(text: &str) -> Result<u64, String> {
    let upper = text.to_ascii_uppercase();
    let units = [('K', 1 << 10), ('M', 1 << 20), ('G', 1 << 30)];
    let suffixed = units.iter().find_map(|&(name, unit)| Some((upper.strip_suffix(name)?, unit)));
    let (digits, unit) = suffixed.unwrap_or((&upper, 1));
    let rate = digits.parse::<i64>().ok().and_then(|count| count.checked_mul(unit));
    let rate = rate.filter(|&rate| rate > 0).map(i64::unsigned_abs);
    rate.ok_or_else(|| "write the bytes a second, above 0, such as 500000 or 50M".to_owned())
}

/// Throttles the moves. The rates are set as the default of all brokers, so that they also reach a
/// broker that is down.
pub fn set(client: &mut Client, moves: &[Move], rate: u64) -> Result<()> {
    let mut topics = BTreeMap::<&str, [Vec<String>; 2]>::new();
    for it in moves.iter().filter(|it| it.new_replicas().next().is_some()) {
        let (topic, index) = &it.name;
        let [leaders, followers] = topics.entry(topic).or_default();
        leaders.extend(
            it.from.iter().copied().chain(it.new_replicas()).map(|id| format!("{index}:{id}")),
        );
        followers.extend(it.new_replicas().map(|id| format!("{index}:{id}")));
    }
    for (topic, lists) in topics {
        let edits = Side::BOTH.into_iter().zip(lists).map(|(side, list)| {
            let list = Some(list.join(",")).filter(|list| list.len() <= LIST_BYTES_MAX);
            (side.replicas_key().to_owned(), Some(list.unwrap_or("*".to_owned())))
        });
        client
            .config_admin()
            .alter_configs(&Entity::Topic(topic.to_owned()), &edits.collect::<Vec<_>>())?;
    }
    let rates = Side::BOTH.map(|side| (side.rate_key().to_owned(), Some(rate.to_string())));
    Ok(client.config_admin().alter_configs(&Entity::BrokerDefaults, &rates)?)
}

/// Sets or removes the rate at which each broker copies between its own disks.
pub fn set_between_disks(client: &mut Client, rate: Option<u64>) -> Result<()> {
    let edit = (DIRECTORY_MOVE_RATE_KEY.to_owned(), rate.map(|rate| rate.to_string()));
    Ok(client.config_admin().alter_configs(&Entity::BrokerDefaults, &[edit])?)
}

/// Removes the rates, and the replica lists of every topic, since an interrupted run may have
/// throttled other topics than this one did.
pub fn lift(client: &mut Client, topics: &[&str]) -> Result<()> {
    let rates = Side::BOTH.map(|side| (side.rate_key().to_owned(), None));
    client.config_admin().alter_configs(&Entity::BrokerDefaults, &rates)?;
    let lists = Side::BOTH.map(|side| (side.replicas_key().to_owned(), None));
    for (topic, settings) in client.topic_admin().topic_settings(topics)? {
        if lists.iter().any(|(key, _)| settings.get(key).is_some_and(|it| !it.is_default)) {
            client.config_admin().alter_configs(&Entity::Topic(topic), &lists)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_a_positive_number_of_bytes() {
        assert_eq!(["7", "2k", "50M"].map(parse_rate), [Ok(7), Ok(2048), Ok(50 << 20)]);
        for bad in ["", "0", "-1", "M", "1.5M", "9999999999999G"] {
            assert!(parse_rate(bad).is_err(), "{bad}");
        }
    }
}
