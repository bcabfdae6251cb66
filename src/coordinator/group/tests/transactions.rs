use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};

use super::*;
use crate::wire::marker::Marker;

fn request(producer: i64, offset: i64) -> TxnOffsetCommitRequest {
    let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
    let topic = TxnOffsetCommitRequestTopic::default()
        .with_name(TopicName("t".into()))
        .with_partitions(vec![partition]);
    TxnOffsetCommitRequest::default()
        .with_group_id(GroupId(GROUP))
        .with_producer_id(ProducerId(producer))
        .with_topics(vec![topic])
}

impl World {
    fn stage(&mut self, producer: i64, offset: i64) {
        self.turn().commit_in_transaction(&request(producer, offset)).unwrap();
    }

    fn end(&mut self, producer_id: i64, commits: bool) {
        let marker = Marker { producer_id, producer_epoch: 0, coordinator_epoch: 0, commits };
        drop(self.turn().end_transaction(marker).unwrap());
    }

    /// The offset, and whether it is unstable.
    fn shown(&mut self) -> (Option<i64>, bool) {
        let (turn, partition) = (self.turn(), ("t".into(), 0));
        (turn.offset(&GROUP, &partition).map(|it| it.offset), turn.is_unstable(&GROUP, &partition))
    }

    /// Checks the coordinator, and then its successor.
    #[track_caller]
    fn assert_shown(&mut self, offset: Option<i64>, is_unstable: bool) {
        assert_eq!(self.shown(), (offset, is_unstable));
        self.fail_over();
        assert_eq!(self.shown(), (offset, is_unstable), "after a failover");
    }
}

#[test]
fn an_offset_is_unstable_until_its_commit_marker_is_replicated() {
    let mut world = World::new(&[]);
    world.stage(7, 1);
    world.stage(7, 2);
    world.assert_shown(None, true);
    world.stall();
    world.end(7, true);
    assert_eq!(world.shown(), (None, true));
    world.replicate();
    world.assert_shown(Some(2), false);
    world.stage(7, 3);
    world.end(7, false);
    world.end(7, true);
    world.assert_shown(Some(2), false);
    assert_eq!(world.coordinator.memory_bytes(Activity::Active), 0);
}

#[test]
fn the_later_record_wins_and_not_the_later_marker() {
    for later_commits in [true, false] {
        let mut world = World::new(&[]);
        world.stage(7, 1);
        world.stage(8, 2);
        world.end(8, later_commits);
        world.end(7, true);
        world.assert_shown(Some(if later_commits { 2 } else { 1 }), false);
        world.stage(7, 3);
        drop(world.commit(None, "t", 4).unwrap());
        world.end(7, true);
        world.assert_shown(Some(4), false);
    }
}

#[test]
fn a_pending_offset_does_not_expire_but_goes_with_its_group() {
    let mut world = World::new(&[("offsets.retention.minutes", "1")]);
    drop(world.commit(None, "t", 1).unwrap());
    world.stage(7, 2);
    world.pass(3_600_000);
    world.assert_shown(Some(1), true);
    drop(world.turn().delete(&GROUP).unwrap());
    world.end(7, true);
    world.assert_shown(None, false);
    assert_eq!(world.state(), "Dead");
}

#[test]
fn a_producer_that_names_a_member_must_name_a_current_one() {
    let mut world = World::new(&[]);
    let by = |id: &StrBytes, generation| {
        request(7, 1).with_member_id(id.clone()).with_generation_id_or_member_epoch(generation)
    };
    assert_eq!(world.turn().commit_in_transaction(&by(&GROUP, 1)).err(), Some(GroupIdNotFound));
    let [member] = world.stable();
    let (id, generation) = (&member.member_id, member.generation_id);
    let requests = [
        request(7, 1),
        by(id, generation),
        by(id, generation - 1),
        by(&GROUP, generation),
        by(id, generation).with_group_instance_id(Some(GROUP)),
    ];
    assert_eq!(
        requests.map(|request| world.turn().commit_in_transaction(&request).err()),
        [None, None, Some(IllegalGeneration), Some(UnknownMemberId), Some(UnknownMemberId)]
    );
    world.log.full = Some(Activity::Active);
    assert_eq!(
        world.turn().commit_in_transaction(&request(8, 1)).err(),
        Some(CoordinatorNotAvailable)
    );
}

#[test]
fn a_pending_offset_outlasts_the_deletion_of_the_log_before_a_rewrite() {
    let mut world = World::new(&[]);
    drop(world.commit(None, "t", 1).unwrap());
    world.stage(7, 2);
    let deleted = world.log.batches.len();
    drop(world.turn().write_all_again().unwrap());
    world.log.batches.drain(..deleted);
    world.fail_over();
    world.end(7, true);
    world.assert_shown(Some(2), false);
}

#[test]
fn an_offset_whose_marker_is_lost_does_not_take_the_next_outcome() {
    let mut world = World::new(&[]);
    world.stage(7, 1);
    world.end(7, false);
    world.end(7, true);
    world.load_with_damage(1, None);
    assert_eq!(world.shown(), (None, false));
    assert!(world.turn().check_known(&GROUP, None).is_err());
}
