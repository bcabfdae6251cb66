//! A shard's slowest requests of the last minute.

use std::time::{Duration, Instant};

use super::connection_meter::Slow;
use crate::wire::traffic::{Origin, SlowRequest};

const KEPT_FOR: Duration = Duration::from_secs(60);
const KEPT_MAX: usize = 32;

/// It has one entry for each connection at most, or one stall would fill it.
#[derive(Default)]
pub(super) struct SlowRequests(Vec<(Origin, Slow)>);

impl SlowRequests {
    pub fn add(&mut self, origin: Origin, slow: Slow) {
        self.0.retain(|(_, kept)| slow.answered_at < kept.answered_at + KEPT_FOR);
        let is_full = self.0.len() == KEPT_MAX;
        let rivals = self.0.iter_mut().filter(|kept| is_full || kept.0.address == origin.address);
        match rivals.min_by_key(|kept| (kept.0.address != origin.address, kept.1.time.total)) {
            Some(rival) if rival.1.time.total < slow.time.total => *rival = (origin, slow),
            Some(_) => {}
            None => self.0.push((origin, slow)),
        }
    }

    pub fn list(&self, now: Instant) -> Vec<SlowRequest> {
        let micros = |time: Duration| time.as_micros() as u64;
        let describe = |(origin, slow): &(Origin, Slow)| SlowRequest {
            origin: origin.clone(),
            request: format!("{:?}", slow.key),
            topic: slow.partition.as_ref().map(|(topic, _)| topic.to_string()),
            partition: slow.partition.as_ref().map(|(_, index)| *index),
            age_ms: (now - slow.answered_at).as_millis() as u64,
            total_us: micros(slow.time.total),
            queue_us: micros(slow.time.queue()),
            disk_us: micros(slow.time.disk),
            replication_us: micros(slow.time.replication),
            follower: slow.time.follower.map(|node| node.0),
            other_us: micros(slow.time.other),
        };
        self.0.iter().filter(|(_, slow)| now < slow.answered_at + KEPT_FOR).map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiKey;

    use super::*;
    use crate::shard::stats::request_notes::Breakdown;

    #[test]
    fn it_keeps_each_connections_slowest_within_its_bound_and_for_a_minute() {
        let (start, mut kept) = (Instant::now(), SlowRequests::default());
        let mut add = |port: u64, micros, answered_at| {
            let time = Breakdown { total: Duration::from_micros(micros), ..Breakdown::default() };
            let slow = Slow { key: ApiKey::Produce, partition: None, answered_at, time };
            kept.add(Origin { address: port.to_string(), ..Origin::default() }, slow);
            let mut times: Vec<_> = kept.list(answered_at).iter().map(|it| it.total_us).collect();
            times.sort();
            times
        };
        (1..=100).for_each(|port| drop(add(port, port, start)));
        assert_eq!(add(100, 99, start), Vec::from_iter(69..=100));
        assert_eq!(add(100, 500, start), Vec::from_iter((69..100).chain([500])));
        assert_eq!(add(1, 1, start + KEPT_FOR), [1]);
    }
}
