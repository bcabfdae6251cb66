use super::offsets::commit_request;
use super::*;

/// The offsets 1 and 2 in topic `t`, 3 in `u`, and 4 in `t` for another group: a batch for each.
fn with_commits() -> World {
    let mut world = World::new(&[("offsets.retention.minutes", "1")]);
    for (group, topic, offset) in [("g", "t", 1), ("g", "t", 2), ("g", "u", 3), ("h", "t", 4)] {
        let request = commit_request(topic, 1, offset).with_group_id(GroupId(group.into()));
        world.turn().commit(9, &request).unwrap();
    }
    world
}

impl World {
    pub(super) fn load_with_damage(&mut self, place: usize, damaged: Option<&[u8]>) {
        let mut loader = Loader::<Coordinator>::default();
        for (at, batch) in self.log.batches.iter().enumerate() {
            if at == place { loader.replay_damaged(damaged) } else { loader.replay(batch).unwrap() }
        }
        self.coordinator =
            loader.finish(self.config.clone(), self.now, self.now_ms(), &mut self.log);
    }

    /// For each of the commits' keys and for a new group. `None` is a refusal.
    fn served(&mut self) -> [Option<i64>; 4] {
        let turn = self.turn();
        [("g", "t"), ("g", "u"), ("h", "t"), ("new", "t")].map(|(group, topic)| {
            let (group, partition) = (group.into(), (topic.into(), 0));
            turn.check_known(&group, Some(&partition)).ok()?;
            Some(turn.offset(&group, &partition).map_or(-1, |committed| committed.offset))
        })
    }
}

#[test]
fn a_changed_byte_withholds_no_more_than_the_offset_that_its_batch_had_the_last_word_on() {
    let (mut world, right) = (with_commits(), [Some(2), Some(3), Some(4), Some(-1)]);
    for (place, lost) in [None, Some(0), Some(1), Some(2)].into_iter().enumerate() {
        let sound = world.log.batches[place].clone();
        for at in 0..sound.len() {
            let mut damaged = sound.to_vec();
            damaged[at] ^= 1;
            world.load_with_damage(place, Some(&damaged));
            let mut expected = right;
            // The bytes before the checksum say nothing about the records.
            if let Some(lost) = lost.filter(|_| at >= 17) {
                expected[lost] = None;
            }
            assert_eq!(world.served(), expected, "byte {at} of batch {place}");
            assert_eq!(world.coordinator.withholds_state(), expected != right);
        }
    }
}

#[test]
fn worse_damage_withholds_every_offset_until_it_is_committed_again_or_given_up() {
    for damaged in [None, Some(&[0; 120][..])] {
        let mut world = with_commits();
        world.load_with_damage(2, damaged);
        assert_eq!(world.served(), [None, None, Some(4), None]);
        assert_eq!(world.turn().check_known(&"h".into(), None), Err(CoordinatorLoadInProgress));
        // Expiry does not turn an offset that is unknown into one that is known to be gone.
        world.pass(3_600_000);
        assert_eq!(world.served(), [None, None, Some(-1), None]);

        world.stall();
        drop(world.commit(None, "u", 5).unwrap());
        assert_eq!(world.served()[1], None);
        world.replicate();
        assert_eq!(world.served()[1], Some(5));

        let end = world.log.batches.len();
        drop(world.turn().write_all_again().unwrap());
        world.log.batches.drain(..end);
        world.fail_over();
        assert_eq!(world.served(), [Some(2), Some(5), Some(-1), Some(-1)]);
    }
}

#[test]
fn members_carry_on_when_the_log_is_written_again_unless_they_were_rebalancing() {
    for (rebalances, state) in [(false, "Stable 1"), (true, "Empty 0")] {
        let mut world = World::new(&[]);
        world.stable::<1>();
        let _newcomer = rebalances.then(|| world.arrive());
        let end = world.log.batches.len();
        drop(world.turn().write_all_again().unwrap());
        world.log.batches.drain(..end);
        world.fail_over();
        assert_eq!(world.state(), state);
    }
}
