//! Keeps a metadata log that has gone back in time from electing a leader that lacks entries.
//!
//! Raft relies on each voter remembering what it has stored. So a starting voter neither votes nor
//! campaigns until another has answered, and nothing shows that its data directory was further on.
//! If it was, or the directory is a copy, it waits for every voter, and then votes only for a log
//! as long as the longest. Either wait ends once an active controller has brought it up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::bootstrap::JOIN_INTERVAL;
use super::voter::Voter;
use crate::ids::NodeId;
use crate::peer::control::{LastEntry, LogSummary};
use crate::quorum::data_directory::DirectoryRecord;
use crate::quorum::discovery::RETRY_PAUSE;

/// How long a request for a vote waits for the survey, which is about to reach that candidate.
const SURVEY_WAIT: Duration = RETRY_PAUSE.saturating_mul(4);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Permit {
    Nobody,
    /// The survey never hears a candidate that became a voter while this one was down.
    NewVoters,
    From(LastEntry),
    Anybody,
}

pub struct VoteGuard {
    permit: watch::Sender<Permit>,
    is_copy: AtomicBool,
    /// The active controller's version when it last answered this voter.
    leaders_version: watch::Sender<Option<u64>>,
}

impl VoteGuard {
    pub fn new(is_copy: bool) -> Self {
        let permit = watch::Sender::new(if is_copy { Permit::Nobody } else { Permit::NewVoters });
        let leaders_version = watch::Sender::new(None);
        Self { permit, is_copy: is_copy.into(), leaders_version }
    }

    /// The addresses in a copy's metadata may be its original's, which it must never call.
    pub fn is_copy(&self) -> bool {
        self.is_copy.load(Ordering::Relaxed)
    }

    pub fn is_open(&self) -> bool {
        *self.permit.borrow() == Permit::Anybody
    }

    pub async fn until_open(&self) {
        let _ = self.permit.subscribe().wait_for(|permit| *permit == Permit::Anybody).await;
    }

    pub fn note_leader(&self, version: u64) {
        self.leaders_version.send_replace(Some(version));
    }

    pub async fn check_candidate(&self, last: LastEntry, is_new_voter: bool) -> Result<()> {
        let mut permits = self.permit.subscribe();
        let allows = |permit: &Permit| match *permit {
            Permit::Nobody => false,
            Permit::NewVoters => is_new_voter,
            Permit::From(longest) => last >= longest,
            Permit::Anybody => true,
        };
        let is_allowed = timeout(SURVEY_WAIT, permits.wait_for(allows)).await.is_ok();
        ensure!(
            is_allowed,
            "it asks for a vote before this controller has compared every voter's log"
        );
        Ok(())
    }
}

pub async fn run(voter: &Voter, record: Arc<dyn DirectoryRecord>) -> Result<Infallible> {
    let is_confirmed = AtomicBool::new(false);
    let confirm = async {
        if voter.raft.is_initialized().await? {
            until_up_to_date(voter).await?;
        }
        voter.guard.is_copy.store(false, Ordering::Relaxed);
        is_confirmed.store(true, Ordering::Relaxed);
        permit(voter, Permit::Anybody);
        if voter.directory.has_copied_quorum
            && let Err(error) = spawn_blocking(move || record.confirm_quorum()).await?
        {
            tracing::warn!("{error:#}");
        }
        Ok(())
    };
    tokio::try_join!(confirm, survey(voter, &is_confirmed))?;
    std::future::pending().await
}

async fn until_up_to_date(voter: &Voter) -> Result<()> {
    let wanted = *voter.guard.leaders_version.subscribe().wait_for(Option::is_some).await?;
    voter.image.clone().wait_for(|image| Some(image.version) >= wanted).await?;
    Ok(())
}

fn permit(voter: &Voter, permit: Permit) {
    let may_campaign = match permit {
        Permit::Nobody | Permit::NewVoters => false,
        Permit::From(longest) => voter.log.last() >= longest,
        Permit::Anybody => true,
    };
    voter.raft.runtime_config().elect(may_campaign);
    voter.guard.permit.send_replace(permit);
}

/// What the voters have said of their logs so far.
struct Answers {
    me: NodeId,
    /// The version of the metadata that this node's data directory last applied.
    applied: u64,
    /// This voter's own log is among them.
    heard: BTreeMap<NodeId, LogSummary>,
    /// The other voters that have yet to answer.
    awaited: BTreeSet<NodeId>,
}

impl Answers {
    fn new(me: NodeId, own: LogSummary, applied: u64, mut voters: BTreeSet<NodeId>) -> Self {
        voters.remove(&me);
        Self { me, applied, heard: BTreeMap::from([(me, own)]), awaited: voters }
    }

    fn add(&mut self, node: NodeId, log: LogSummary) {
        self.awaited.remove(&node);
        self.heard.insert(node, log);
    }

    /// Whether the data directory, or only its metadata log, has been further on than it is now.
    fn show_rollback(&self) -> bool {
        let Self { me, applied, heard, .. } = self;
        heard.values().any(|log| log.stored_versions.get(me) > Some(applied))
            || (heard.len() > 1 && heard.values().all(|log| log.version < *applied))
    }

    /// `None` while it is too early to say. `is_confirmed` once an active controller has brought
    /// this voter up to date.
    fn permit(&self, is_copy: bool, is_confirmed: bool) -> Option<Permit> {
        let is_doubtful = !is_confirmed && (is_copy || self.show_rollback());
        match (is_doubtful, self.awaited.is_empty()) {
            (true, true) => {
                Some(Permit::From(self.heard.values().filter_map(|log| log.last).max()))
            }
            (true, false) => Some(Permit::Nobody),
            (false, true) => Some(Permit::Anybody),
            // Not a majority, since the voters that this log names may have been replaced since.
            (false, false) => (self.heard.len() > 1).then_some(Permit::Anybody),
        }
    }
}

/// Asks each other voter once, however long that takes. A late answer may still show that this one
/// has gone back in time, until an active controller has brought it up to date.
async fn survey(voter: &Voter, is_confirmed: &AtomicBool) -> Result<()> {
    let (me, own) = (voter.member.node(), voter.summary());
    let members = voter.raft.with_raft_state(|it| it.membership_state.effective().clone()).await?;
    let voters = members.voter_ids().map(|member| member.node()).collect();
    let applied = voter.directory.applied.map_or(0, |position| position.version);
    let mut answers = Answers::new(me, own.clone(), applied, voters);
    let mut calls: FuturesUnordered<_> = answers.awaited.iter().map(|&it| ask(voter, it)).collect();
    let mut has_explained = false;
    loop {
        let decided = answers.permit(voter.guard.is_copy(), is_confirmed.load(Ordering::Relaxed));
        decided.into_iter().for_each(|decided| permit(voter, decided));
        if decided == Some(Permit::Nobody) && !std::mem::replace(&mut has_explained, true) {
            tracing::warn!(
                "this node's data directory is a copy, and may lack changes to the metadata. It \
                 votes once every controller is up, or the others have elected a leader without \
                 it. It calls only the controllers that its settings name, so name every one in \
                 controller.quorum.voters"
            );
        }
        let Some((node, log)) = calls.next().await else { return Ok(()) };
        ensure!(
            log.recovered_version <= own.recovered_version,
            "the quorum was restarted from controller {node} by `corelane recover`, and this node \
             has the metadata from before; move {:?} aside, and start it again",
            voter.config.log_dir.join("quorum")
        );
        answers.add(node, log);
    }
}

async fn ask(voter: &Voter, node: NodeId) -> (NodeId, LogSummary) {
    loop {
        if let Ok((_, identity)) = voter.discovery.find(node).await {
            let is_ours = identity.cluster == voter.cluster.id().await;
            return (node, if is_ours { identity.log } else { LogSummary::default() });
        }
        sleep(if voter.guard.is_open() { JOIN_INTERVAL } else { RETRY_PAUSE }).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn before_the_survey_only_a_new_voter_gets_a_vote_and_not_from_a_copy() {
        let votes = async |is_copy, is_new_voter| {
            VoteGuard::new(is_copy).check_candidate(None, is_new_voter).await.is_ok()
        };
        let votes = tokio::join!(votes(false, true), votes(false, false), votes(true, true));
        assert_eq!(votes, (true, false, false));
    }

    /// A log of this length, which says that node 1 had stored the version `stored`.
    fn log(version: u64, stored: u64) -> LogSummary {
        let stored_versions = [(NodeId(1), stored)].into_iter().collect();
        LogSummary { last: Some((1, 0, version)), version, stored_versions, recovered_version: 0 }
    }

    /// Node 1 of five has applied version 10. Returns its permit before and after each answer.
    fn permits(logs: [LogSummary; 4], is_copy: bool, is_confirmed: bool) -> Vec<Option<Permit>> {
        let mut answers = Answers::new(NodeId(1), log(10, 9), 10, (1..=5).map(NodeId).collect());
        let mut permits = vec![answers.permit(is_copy, is_confirmed)];
        for (node, log) in (2..).zip(logs) {
            answers.add(NodeId(node), log);
            permits.push(answers.permit(is_copy, is_confirmed));
        }
        permits
    }

    #[test]
    fn a_late_answer_that_shows_a_rollback_takes_the_vote_back() {
        let logs = [log(10, 9), log(14, 12), log(15, 12), log(10, 9)];
        let [open, closed, longest] =
            [Permit::Anybody, Permit::Nobody, Permit::From(log(15, 12).last)].map(Some);
        assert_eq!(permits(logs, false, false), [None, open, closed, closed, longest]);
    }

    #[test]
    fn a_late_answer_changes_nothing_if_it_is_only_longer_or_the_voter_is_up_to_date() {
        let open = [Some(Permit::Anybody); 4];
        let longer = [log(10, 9), log(14, 10), log(15, 10), log(10, 9)];
        assert_eq!(permits(longer, false, false)[1..], open);
        let later = [log(10, 9), log(14, 12), log(15, 12), log(10, 9)];
        assert_eq!(permits(later, false, true)[1..], open);
    }

    #[test]
    fn a_copy_waits_for_every_voter() {
        let permits = permits([(); 4].map(|()| log(10, 9)), true, false);
        assert_eq!(permits[..4], [Some(Permit::Nobody); 4]);
        assert_eq!(permits[4], Some(Permit::From(log(10, 9).last)));
    }
}
