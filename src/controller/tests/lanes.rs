//! Changes of lanes.

use super::*;
use crate::ids::Lane;
use crate::metadata::FeatureLevel;

const ALL: &[i32] = &[1, 2, 3];

impl Cluster {
    fn at_level_2() -> Cluster {
        let mut cluster = Cluster::with_partition(&[]);
        cluster.step(|_, draft, _| draft.edit().feature_level = FeatureLevel::V2);
        cluster
    }

    fn change_lane(&mut self, lane: u32) -> Response {
        self.ask(Request::ChangeLanes(vec![(self.id(), Lane(lane))]))
    }

    /// The lane, the next lane and the leader epoch.
    fn lanes(&self) -> (u32, Option<u32>, i32) {
        let partition = self.partition();
        (partition.lane.0, partition.next_lane.map(|it| it.0), partition.leader_epoch.0)
    }

    fn report_drained(&mut self) {
        self.propose(1, IsrProposal { hands_over: true, ..self.proposal(ALL) }).unwrap();
    }
}

#[test]
fn a_lane_changes_with_the_epoch_once_the_leader_has_drained() {
    let mut cluster = Cluster::at_level_2();
    cluster.change_lane(7);
    assert_eq!(cluster.lanes(), (0, Some(7), 0));
    cluster.report_drained();
    cluster.change_lane(7);
    assert_eq!(cluster.lanes(), (7, None, 1));
    cluster.expect(Some(1), ALL, &[]);
}

#[test]
fn a_lane_changes_without_a_drain_that_is_overdue_or_has_lost_its_leader() {
    let mut cluster = Cluster::at_level_2();
    cluster.change_lane(7);
    cluster.fail_over();
    cluster.tick();
    cluster.pass(DRAIN_TIME_MAX, ALL);
    assert_eq!(cluster.lanes(), (7, None, 1));
    cluster.expect(Some(1), ALL, &[]);

    cluster.change_lane(8);
    cluster.kill(1);
    assert_eq!(cluster.lanes(), (8, None, 2));
    [3, 2].into_iter().for_each(|node| cluster.kill(node));
    cluster.change_lane(9);
    assert_eq!(cluster.lanes(), (9, None, 4));
}

#[test]
fn a_leader_ends_its_epoch_once_however_often_it_asks() {
    let mut cluster = Cluster::at_level_2();
    let request = Request::EndLeaderEpochs(vec![(cluster.id(), cluster.partition().leader_epoch)]);
    cluster.ask(request.clone());
    assert_eq!(cluster.lanes(), (0, Some(0), 0));
    cluster.report_drained();
    cluster.ask(request);
    assert_eq!(cluster.lanes(), (0, None, 1));
}

#[test]
fn no_lane_changes_at_feature_level_1() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.step(|_, draft, _| draft.edit().feature_level = FeatureLevel::V1);
    let Response::Outcomes(outcomes) = cluster.change_lane(7) else { panic!() };
    assert_eq!(outcomes[0].as_ref().unwrap_err().error, ResponseError::UnsupportedVersion);
    assert_eq!(cluster.lanes(), (0, None, 0));
}
