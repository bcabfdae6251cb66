//! Which feature levels the controllers read, and how a node that is too old is turned away.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::bootstrap::JOIN_INTERVAL;
use super::voter::Voter;
use crate::ids::{BrokerEpoch, ClusterId, NodeId};
use crate::metadata::{Admission, Broker, Delta, Endpoint, FeatureLevel, TooOld};
use crate::peer::control::Message;
use crate::quorum::connection::Connection;
use crate::quorum::raft::MemberId;

/// How long a controller's reported level is valid. One that is down may come back with any release.
const VALIDITY: Duration = JOIN_INTERVAL.saturating_mul(4);

/// The highest level that each controller has lately said it reads.
#[derive(Default)]
pub struct ControllerLevels(Mutex<BTreeMap<MemberId, (FeatureLevel, Instant)>>);

impl ControllerLevels {
    pub fn note(&self, member: MemberId, level: FeatureLevel) {
        let mut all = self.0.lock().expect("its holders do not panic");
        all.retain(|_, (_, heard_at)| heard_at.elapsed() < VALIDITY);
        all.insert(member, (level, Instant::now()));
    }

    fn of(&self, member: MemberId) -> FeatureLevel {
        let all = self.0.lock().expect("its holders do not panic");
        let said = all.get(&member).filter(|(_, heard_at)| heard_at.elapsed() < VALIDITY);
        said.map_or(FeatureLevel::V1, |(level, _)| *level)
    }
}

/// Of the other voters, the learners, and the controllers that wait to be added.
pub(super) fn of_controllers(voter: &Voter) -> impl Iterator<Item = (NodeId, FeatureLevel)> {
    // Gathered only when it is read, which a cluster at the latest level never does.
    std::iter::once(voter).flat_map(|voter| {
        let candidates = voter.candidates.present().into_iter().map(|it| it.member);
        let members = other_members(voter).into_iter().chain(candidates);
        members.map(|member| (member.node(), voter.levels.of(member)))
    })
}

fn other_members(voter: &Voter) -> Vec<MemberId> {
    voter.membership().nodes().map(|(id, _)| *id).filter(|id| *id != voter.member).collect()
}

pub(super) async fn ask_members(voter: &Voter) {
    let ask = async |member: MemberId| {
        if let Ok((_, identity)) = voter.discovery.find(member.node()).await {
            voter.levels.note(identity.member, identity.feature_level);
        }
    };
    join_all(other_members(voter).into_iter().map(ask)).await;
}

pub(super) async fn ask_members_until_latest(voter: &Voter) -> Infallible {
    while voter.image.borrow().feature_level < FeatureLevel::LATEST {
        ask_members(voter).await;
        sleep(JOIN_INTERVAL).await;
    }
    std::future::pending().await
}

/// Answers the `Follow` of a broker that is too old, so that it stops.
pub(super) async fn refuse_broker(
    mut connection: Connection,
    cluster: ClusterId,
    cause: TooOld,
) -> Result<()> {
    if cause.supported > FeatureLevel::V1 {
        let reason = cause.to_string();
        return connection.writer.send(&Message::Refused { cluster, reason }).await;
    }
    // If the node is a controller too, its `Join` gets a proper refusal during this pause.
    sleep(JOIN_INTERVAL).await;
    // The first release knows no refusal. It stops, before its shards see any metadata, when its
    // node id has another epoch than it was granted, and then prints that broker's host. A process
    // that has metadata already rejects version 0 as older than its own.
    let snapshot = Delta { cluster_id: cluster, ..Delta::default() };
    let welcome = Message::Welcome { session_timeout: VALIDITY, snapshot: snapshot.clone() };
    connection.writer.send(&welcome).await?;
    if let Message::Register(asked) = timeout(VALIDITY, connection.reader.receive()).await?? {
        let host = format!("[no other broker has this id. The cause is that {cause}]");
        let endpoints = vec![Endpoint { listener: String::new(), host, port: 0 }];
        let brokers = vec![Arc::new(Broker { epoch: BrokerEpoch(0), endpoints, ..asked.broker })];
        let granted = Message::RegisterAnswer(Admission::Granted(BrokerEpoch(1)));
        for message in [Message::Changed(Delta { version: 1, brokers, ..snapshot }), granted] {
            connection.writer.send(&message).await?;
        }
    }
    Ok(())
}
