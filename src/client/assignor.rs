//! Shares partitions among a group's members, when this client is the one that leads it.

use std::collections::BTreeMap;

use crate::wire::consumer_protocol::Assignment;

/// In order of preference. The last one lets this client join a group that rebalances cooperatively.
pub const PROTOCOLS: [&str; 3] = ["range", ROUND_ROBIN, COOPERATIVE];
const ROUND_ROBIN: &str = "roundrobin";
const COOPERATIVE: &str = "cooperative-sticky";

pub struct Subscriber {
    pub topics: Vec<String>,
    /// What a cooperative member is still reading.
    pub owned: Assignment,
}

/// One assignment for each of `members`, given each topic's number of partitions.
pub fn assign(
    protocol: &str,
    members: &[Subscriber],
    sizes: &BTreeMap<String, usize>,
) -> Vec<Assignment> {
    let (mut shares, mut dealt) = (vec![Assignment::new(); members.len()], 0);
    for (topic, &size) in sizes {
        let readers: Vec<_> =
            (0..members.len()).filter(|&at| members[at].topics.contains(topic)).collect();
        let owns = |at: usize, index| {
            members[at].owned.get(topic).is_some_and(|owned| owned.contains(&index))
        };
        for index in (0..size).take_while(|_| !readers.is_empty()) {
            let turn = if protocol == ROUND_ROBIN {
                dealt % readers.len()
            } else {
                index * readers.len() / size
            };
            let (reader, index) = (readers[turn], index as i32);
            dealt += 1;
            // Its owner gives it up and joins again, and the next round hands it over (KIP-429).
            let is_held = protocol == COOPERATIVE
                && (0..members.len()).any(|at| at != reader && owns(at, index));
            if !is_held {
                shares[reader].entry(topic.clone()).or_default().push(index);
            }
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(protocol: &str, owned_by_first: &[i32]) -> Vec<Vec<i32>> {
        let member = |topic: &str, owned: &[i32]| Subscriber {
            topics: vec![topic.into()],
            owned: [("t".into(), owned.to_vec())].into(),
        };
        let members = [member("t", owned_by_first), member("other", &[]), member("t", &[])];
        let shares = assign(protocol, &members, &[("t".into(), 5)].into());
        shares.into_iter().map(|mut share| share.remove("t").unwrap_or_default()).collect()
    }

    #[test]
    fn each_partition_goes_to_one_subscriber() {
        assert_eq!(shares("range", &[]), [vec![0, 1, 2], vec![], vec![3, 4]]);
        assert_eq!(shares(ROUND_ROBIN, &[]), [vec![0, 2, 4], vec![], vec![1, 3]]);
    }

    #[test]
    fn a_cooperative_member_gives_a_partition_up_before_another_gets_it() {
        assert_eq!(shares(COOPERATIVE, &[0, 1, 2, 3]), [vec![0, 1, 2], vec![], vec![4]]);
        assert_eq!(shares(COOPERATIVE, &[0, 1, 2]), [vec![0, 1, 2], vec![], vec![3, 4]]);
    }
}
