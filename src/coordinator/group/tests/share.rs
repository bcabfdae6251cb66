//! Share groups: their members, and the state that leaders store.

use super::consumers::{Consumer, PARTITIONS};
use super::*;
use crate::coordinator::share::Window;
use crate::ids::{LeaderEpoch, PartitionId};
use crate::wire::share_state::{State, StateReply, StateRequest};

const TOPIC: TopicId = TopicId(Uuid::from_u128(1));
const ID: PartitionId = PartitionId { topic: TOPIC, index: 0 };

impl World {
    fn share_beat(&mut self, id: &str, epoch: i32) -> Result<i32, ResponseError> {
        let sender = Joiner { version: 1, client_id: "client".into(), client_host: "/host".into() };
        let request = Consumer::new(id)
            .joining
            .with_member_epoch(epoch)
            .with_rebalance_timeout_ms(0)
            .with_topic_partitions(Some(Vec::new()));
        let beat =
            self.with_catalog(|turn, catalog| turn.shares().heartbeat(sender, &request, catalog));
        beat.map(|beat| beat.response.member_epoch).map_err(|refused| refused.0)
    }

    fn call(&mut self, epoch: i32, write: Option<State>) -> StateReply {
        self.serve(
            StateRequest { partition: ID, leader_epoch: LeaderEpoch(epoch), write },
            PARTITIONS,
        )
    }

    /// Loads a partition of a topic that has `size` now. `None` leaves the start to the leader.
    fn load(&mut self, index: i32, size: i32) -> Result<Option<Offset>, ResponseError> {
        let partition = PartitionId { index, ..ID };
        let state = self
            .serve(StateRequest { partition, leader_epoch: LeaderEpoch(1), write: None }, size)?;
        Ok(Window::restore(&state.snapshot).map(|(window, _)| window.start()))
    }

    fn reset_share(&mut self, start: Offset) -> Result<(), ResponseError> {
        self.turn().shares().alter_offsets(&GROUP, &[(ID, start)], &|_| PARTITIONS).map(drop)
    }

    fn serve(&mut self, request: StateRequest, size: i32) -> StateReply {
        let (mut replies, written) =
            self.turn().shares().serve_leader(&GROUP, &[request], &|_| size)?;
        self.replicate();
        answered(written).and(replies.remove(0))
    }

    fn store(&mut self, (token, sequence): (u64, u64), start: Offset) -> Result<(), ResponseError> {
        let snapshot = Window::starting_at(start).snapshot(None);
        self.call(1, Some(State { token, sequence, snapshot })).map(drop)
    }

    fn share_start(&mut self) -> Option<Offset> {
        let (positions, _) = self.turn().shares().positions(&GROUP).unwrap();
        Some((*positions.get(&ID)?)?.start)
    }

    /// A group with one member, which is at offset 5. Gives the leader's token too.
    fn sharing() -> (Self, u64) {
        let mut world = Self::new(&[]);
        world.share_beat("a", 0).unwrap();
        let token = world.call(1, None).unwrap().token;
        world.store((token, 1), 5).unwrap();
        (world, token)
    }
}

#[test]
fn only_the_last_leader_to_load_may_write_and_never_backwards_even_across_a_failover() {
    let (mut world, old) = World::sharing();
    world.store((old, 3), 9).unwrap();
    world.fail_over();
    assert_eq!(world.store((old, 2), 7), Err(FencedStateEpoch));
    let loaded = world.call(2, None).unwrap();
    assert_eq!(Window::restore(&loaded.snapshot).unwrap().0.start(), 9);
    world.fail_over();
    assert_eq!(world.store((old, 4), 20), Err(FencedStateEpoch));
    assert_eq!(world.call(1, None), Err(NotLeaderOrFollower));
    assert_eq!(world.share_start(), Some(9));
}

#[test]
fn a_leader_hears_of_a_write_only_once_it_is_replicated() {
    let (mut world, token) = World::sharing();
    world.stall();
    let write = Some(State { token, sequence: 2, snapshot: Bytes::new() });
    let request = StateRequest { partition: ID, leader_epoch: LeaderEpoch(1), write };
    let (_, mut written) =
        world.turn().shares().serve_leader(&GROUP, &[request], &|_| PARTITIONS).unwrap();
    assert!(is_waiting(&mut written));
    world.replicate();
    assert_eq!(answered(written), Ok(()));
}

#[test]
fn offsets_move_only_in_an_empty_group_and_the_leader_is_fenced() {
    let (mut world, token) = World::sharing();
    assert_eq!(world.reset_share(2), Err(NonEmptyGroup));
    // The member's session ends. What it has finished is kept for good.
    world.pass(30 * 24 * 3_600_000);
    assert_eq!((world.share_start(), world.reset_share(2)), (Some(5), Ok(())));
    assert_eq!(world.store((token, 2), 9), Err(FencedStateEpoch));
    world.fail_over();
    assert_eq!(world.share_start(), Some(2));
    let (found, _) = world.turn().shares().delete_offsets(&GROUP, &[TOPIC].into()).unwrap();
    assert_eq!(found, [TOPIC].into());
    world.fail_over();
    assert_eq!((world.share_start(), world.call(1, None)), (None, Err(UnknownTopicOrPartition)));
}

#[test]
fn a_deleted_topic_takes_its_state_along() {
    let (mut world, _) = World::sharing();
    world.log.topics.remove("t");
    for _ in 0..2 {
        world.fail_over();
        world.pass(1);
    }
    assert_eq!(world.share_start(), None);
}

#[test]
fn full_memory_stops_new_state_and_not_progress() {
    let (mut world, token) = World::sharing();
    world.log.full = Some(Activity::Active);
    assert_eq!(world.store((token, 2), 1 << 40), Ok(()));
    let snapshot = Bytes::from(vec![2; 3000]);
    assert!(world.call(1, Some(State { token, sequence: 3, snapshot: snapshot.clone() })).is_ok());
    assert_eq!(world.call(2, None).unwrap().snapshot, snapshot);
    assert_eq!(world.load(1, PARTITIONS), Err(CoordinatorNotAvailable));
}

#[test]
fn only_partitions_that_were_added_after_the_groups_first_load_or_reset_start_at_0() {
    let mut reset = World::new(&[]);
    reset.reset_share(5).unwrap();
    reset.share_beat("a", 0).unwrap();
    for mut world in [World::sharing().0, reset] {
        world.fail_over();
        let starts = [5, 3, 4, 0].map(|index| world.load(index, PARTITIONS + 2).unwrap());
        assert_eq!(starts, [Some(0), None, Some(0), Some(5)]);
    }
}

#[test]
fn damaged_state_is_withheld_until_the_offsets_are_reset() {
    let (mut world, token) = World::sharing();
    world.load_with_damage(world.log.batches.len() - 1, None);
    assert_eq!(world.load(0, PARTITIONS), Err(CoordinatorLoadInProgress));
    assert_eq!(world.store((token, 2), 9), Err(CoordinatorLoadInProgress));
    world.pass(60_000);
    world.reset_share(2).unwrap();
    assert_eq!(world.load(0, PARTITIONS), Ok(Some(2)));
}

#[test]
fn every_member_and_every_partition_is_assigned_however_many_there_are() {
    let (mut world, mut epochs) = (World::new(&[]), BTreeMap::new());
    for count in 1..10 {
        epochs.insert(format!("m{count}"), 0);
        for _ in 0..2 {
            world.pass(1000);
            epochs
                .iter_mut()
                .for_each(|(id, epoch)| *epoch = world.share_beat(id, *epoch).unwrap());
        }
        world.fail_over();
        let group = world.turn().shares().describe(&GROUP).unwrap();
        let owned = group.members.iter().map(|it| &it.assignment.topic_partitions[0].partitions);
        let all: std::collections::BTreeSet<_> = owned.flatten().copied().collect();
        assert_eq!((group.members.len(), all), (count, (0..PARTITIONS).collect()));
    }
}

#[test]
fn a_name_belongs_to_one_type_of_group() {
    let (mut world, _) = World::sharing();
    assert_eq!(world.try_beat(&mut Consumer::new("b")), Err(GroupIdNotFound));
    let mut world = World::new(&[]);
    world.beat(&mut Consumer::new("b"));
    assert_eq!(
        (world.share_beat("a", 0), world.call(1, None)),
        (Err(GroupIdNotFound), Err(GroupIdNotFound))
    );
}
