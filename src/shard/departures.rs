//! Remembers which brokers were fenced a moment ago.

use std::time::{Duration, Instant};

use crate::ids::NodeId;
use crate::metadata::{BrokerStatus, Image};

/// Long enough for the clients that lost their leader to have asked for the next.
const REMEMBERED: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Departures(Vec<(NodeId, Instant)>);

impl Departures {
    pub fn note(&mut self, old: &Image, new: &Image, now: Instant) {
        self.0.retain(|&(_, until)| until > now);
        let is_fenced = |image: &Image, node| image.status(node) == Some(BrokerStatus::Fenced);
        let left = old.brokers.keys().filter(|&&it| !is_fenced(old, it) && is_fenced(new, it));
        self.0.extend(left.map(|&node| (node, now + REMEMBERED)));
    }

    pub fn contains(&self, node: NodeId, now: Instant) -> bool {
        self.0.iter().any(|&(left, until)| left == node && until > now)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::metadata::Broker;
    use crate::metadata::BrokerStatus::{Active, Fenced, ShuttingDown};

    fn image(statuses: &[BrokerStatus]) -> Image {
        let broker = |(id, &status)| {
            (NodeId(id), Arc::new(Broker { id: NodeId(id), status, ..Broker::default() }))
        };
        Image { brokers: (0..).zip(statuses).map(broker).collect(), ..Image::default() }
    }

    #[test]
    fn only_a_broker_that_was_up_is_remembered_and_only_for_a_moment() {
        let (start, mut departures) = (Instant::now(), Departures::default());
        let after = image(&[Active, Fenced, Fenced, Fenced, Fenced]);
        departures.note(&image(&[Active, Active, ShuttingDown, Fenced]), &after, start);
        departures.note(&after, &after, start + REMEMBERED / 2);
        let at = |now| [0, 1, 2, 3, 4].map(|id| departures.contains(NodeId(id), now));
        assert_eq!(at(start + REMEMBERED / 2), [false, true, true, false, false]);
        assert_eq!(at(start + REMEMBERED), [false; 5]);
    }
}
