//! The state machine of one partition of `__consumer_offsets`.

use std::time::Instant;

use super::OFFSETS_TOPIC;
use super::classic::{refused_join, refused_sync};
use super::consumer::records::delete_members;
use super::env::{Env, OnCommit};
use super::expiry::Sweeper;
use super::store::GroupStore;
use super::turn::Turn;
use crate::config::GroupConfig;
use crate::coordinator::writes::CommitQueue;
use crate::coordinator::{Activity, StateMachine, TurnContext};

pub struct Coordinator {
    config: GroupConfig,
    store: GroupStore,
    commits: CommitQueue<OnCommit>,
    sweeper: Sweeper,
}

impl Coordinator {
    /// Acts on what has been replicated, and on what is due.
    fn catch_up<'a>(
        &'a mut self,
        now: Instant,
        now_ms: i64,
        context: &'a mut dyn TurnContext,
    ) -> (&'a mut GroupStore, Env<'a>) {
        let (Self { config, store, commits, sweeper }, replicated) = (self, context.replicated());
        let mut env = Env { now, now_ms, config, context, commits };
        store.on_replicated(replicated);
        while let Some((action, saved)) = env.commits.pop(replicated, now) {
            match action {
                OnCommit::Reply(sender) => drop(sender.send(saved)),
                OnCommit::Assignment(id, end) => {
                    store
                        .update_classic(&id, |group| group.finish_assignment(&mut env, end, saved));
                }
                OnCommit::StaticRejoin(id, rejoin) => {
                    store.update_classic(&id, |it| it.finish_static_rejoin(&env, rejoin, saved));
                }
                OnCommit::Joined(sender, response) => drop(sender.send(match saved {
                    Ok(()) => *response,
                    Err(error) => refused_join(error, response.member_id),
                })),
                OnCommit::Synced(sender, response) => {
                    drop(sender.send(saved.map_or_else(refused_sync, |()| *response)));
                }
            }
        }
        store.act_on_deadlines(&mut env);
        sweeper.step(store, &mut env);
        (store, env)
    }
}

impl StateMachine for Coordinator {
    const TOPIC: &'static str = OFFSETS_TOPIC;
    const DAMAGE_ADVICE: &'static str = "Groups go on, but a committed offset that may have been \
        among them is not served. If no other replica repairs them, stop the node and restore the \
        file. Or go back to the last commits that can be read, with kafka-delete-records on this \
        partition at offset -1";

    type Config = GroupConfig;
    type Replayed = GroupStore;
    type Turn<'a> = Turn<'a>;

    /// Every member gets a fresh session.
    fn start(
        mut store: GroupStore,
        config: GroupConfig,
        now: Instant,
        now_ms: i64,
        context: &mut dyn TurnContext,
    ) -> Self {
        let (strays, stray_shares) = store.finish_replay();
        let active = store.groups().iter().filter(|group| group.activity() == Activity::Active);
        let ids: Vec<_> = active.map(|group| group.id().clone()).collect();
        let commits = CommitQueue::new(config.commit_timeout);
        let sweeper = Sweeper::new(config.offsets_retention_check_interval, now);
        let mut coordinator = Self { config, store, commits, sweeper };
        let (store, mut env) = coordinator.catch_up(now, now_ms, context);
        for (group, member) in strays {
            // If this is refused, the next coordinator tries again.
            let _ = delete_members(&mut env, &group, [&member]);
        }
        for mut group in stray_shares {
            let _ = group.delete_where(&mut env, |_, _| true);
        }
        for id in &ids {
            store.update(id, |group| group.resume(&mut env));
        }
        coordinator
    }

    fn turn<'a>(
        &'a mut self,
        now: Instant,
        now_ms: i64,
        context: &'a mut dyn TurnContext,
    ) -> Turn<'a> {
        let (store, env) = self.catch_up(now, now_ms, context);
        Turn::new(store, env)
    }

    fn next_deadline(&self) -> Option<Instant> {
        let groups = self.store.groups();
        let sweep = (!groups.is_empty()).then(|| self.sweeper.next_deadline());
        [groups.next_alarm(), self.commits.next_deadline(), sweep].into_iter().flatten().min()
    }

    fn memory_bytes(&self, kind: Activity) -> usize {
        self.store.memory_bytes(kind)
    }

    fn withholds_state(&self) -> bool {
        !self.store.offsets().unknown.is_empty()
    }

    fn on_topics_deleted(&mut self, now: Instant) {
        self.sweeper.on_topics_deleted(now);
    }
}
