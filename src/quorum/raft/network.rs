//! Raft's calls between voters, one at a time on each connection.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{AnyError, RaftNetworkFactory, RaftNetworkV2};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Answer, Call, KnownLeader, LogStore, MemberId, Snapshot, StateMachine, Types, Vote};
use crate::metadata::{ControllerAddress, FeatureLevel, Image};
use crate::peer::control::Message;
use crate::quorum::bulk;
use crate::quorum::connection::Connection;
use crate::quorum::discovery::Discovery;

/// openraft suggests one heartbeat interval, which a sync on a busy disk often exceeds.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const UNREACHABLE_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(in crate::quorum) struct Network {
    discovery: Arc<Discovery>,
    log_level: watch::Receiver<FeatureLevel>,
    image: watch::Receiver<Arc<Image>>,
}

impl Network {
    pub fn new(discovery: Arc<Discovery>, log: &LogStore, machine: &StateMachine) -> Self {
        Network { discovery, log_level: log.levels(), image: machine.images() }
    }

    /// What another voter must read. An entry counts before it is committed, since an older
    /// release would store it without the parts that it does not know.
    pub fn needed_level(&self) -> FeatureLevel {
        self.image.borrow().feature_level.max(*self.log_level.borrow())
    }

    fn client(&self, target: MemberId) -> Client {
        let (network, level) = (self.clone(), self.needed_level());
        Client { network, target, level, connection: None, unanswered: None }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, target: MemberId, _: &Option<ControllerAddress>) -> Client {
        self.client(target)
    }
}

pub(in crate::quorum) struct Client {
    network: Network,
    target: MemberId,
    /// What the connection was opened with, so that the other end reads at least this.
    level: FeatureLevel,
    /// Only between calls, so that a cancelled call's answer is never read as the next one's.
    connection: Option<Connection>,
    /// The connection of a call that was sent, and until when its answer is awaited.
    unanswered: Option<(Connection, Instant)>,
}

impl Client {
    async fn call<T>(
        &mut self,
        call: Call,
        time_limit: Duration,
        read: impl FnOnce(Answer) -> Option<T>,
    ) -> Result<T, Unreachable<Types>> {
        let outcome = async {
            let request = bulk::run(call.bytes(), move || call.encode()).await;
            let time_limit = time_limit + bulk::extra_time(request.len());
            let answer = timeout(time_limit, self.exchange(&request)).await??;
            read(Answer::decode(&answer)?).context("the answer does not fit the call")
        };
        outcome.await.map_err(|error| Unreachable::new(&AnyError::error(format!("{error:#}"))))
    }

    async fn exchange(&mut self, request: &[u8]) -> Result<Bytes> {
        // openraft cancels a heartbeat that is late. If the next went out regardless, a leader that
        // hears nothing could not govern, and yet would keep its followers from electing another.
        if let Some(&(_, deadline)) = self.unanswered.as_ref() {
            let _ = timeout_at(deadline, self.receive()).await;
            self.unanswered = None;
        }
        let (needed, node) = (self.network.needed_level(), self.target.node());
        if std::mem::replace(&mut self.level, needed) != needed {
            self.connection = None;
        }
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.network.discovery.connect(node, needed, &self.opening()).await?,
        };
        connection.writer.send_frame(request).await?;
        self.unanswered = Some((connection, Instant::now() + CALL_TIMEOUT));
        self.receive().await
    }

    async fn receive(&mut self) -> Result<Bytes> {
        let (connection, _) = self.unanswered.as_mut().expect("a call was sent");
        let answer = connection.reader.frame().await;
        self.connection = self.unanswered.take().filter(|_| answer.is_ok()).map(|(kept, _)| kept);
        answer
    }

    fn opening(&self) -> Message {
        Message::OpenRaft {
            member: self.target.0,
            advertised: self.network.discovery.own_address.clone(),
        }
    }

    async fn canvass(
        &mut self,
        request: VoteRequest<Types>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let read = |answer| if let Answer::Canvass(answer) = answer { Some(answer) } else { None };
        Ok(self.call(Call::Canvass { request, is_pre_vote }, CALL_TIMEOUT, read).await?)
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let read = |answer| if let Answer::Append(answer) = answer { Some(answer) } else { None };
        Ok(self.call(Call::Append(request), CALL_TIMEOUT, read).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.canvass(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.canvass(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let call = Call::Snapshot(vote, snapshot);
        let read = |answer| match answer {
            Answer::Done(vote) => vote.map(SnapshotResponse::new),
            _ => None,
        };
        tokio::select! {
            answer = self.call(call, option.hard_ttl(), read) => Ok(answer?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(Call::HandOver(request), CALL_TIMEOUT, |_| Some(Ok(()))).await?)
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(UNREACHABLE_PAUSE)))
    }
}

/// Tells `successor` to start an election at once, as the lost leader would have done before it stopped.
pub(in crate::quorum) async fn hand_over_for(
    lost: KnownLeader,
    successor: MemberId,
    network: &Network,
) {
    let mut client = network.client(successor);
    let request = TransferLeaderRequest::new(lost.vote, successor, None);
    // If it fails, an ordinary election follows.
    let _ = client.transfer_leader(request, RPCOption::new(CALL_TIMEOUT)).await;
}
