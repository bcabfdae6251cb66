//! Hands each request to its handler.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request as KafkaRequest};

use super::cluster::{
    alter_replica_log_dirs, api_versions, describe_cluster, describe_log_dirs, describe_quorum,
    metadata, raft_voters, unregister_broker, unregister_controller, update_features,
};
use super::configs::{alter_configs, describe_configs, list_config_resources};
use super::context::{Broker, Context, ProducerIds};
use super::groups::{
    consumer_group_describe, consumer_group_heartbeat, delete_groups, describe_groups,
    find_coordinator, heartbeat, join_group, leave_group, list_groups, offset_commit,
    offset_delete, offset_fetch, sync_group,
};
use super::records::fetch::SessionCache;
use super::records::{
    delete_records, describe_producers, fetch, init_producer_id, list_offsets,
    offset_for_leader_epoch, produce,
};
use super::security::{acls, client_quotas, sasl, scram_credentials};
use super::share::{
    ShareSessions, alter_share_group_offsets, delete_share_group_offsets,
    describe_share_group_offsets, share_acknowledge, share_fetch, share_group_describe,
    share_group_heartbeat,
};
use super::topics::{
    alter_partition_reassignments, create_partitions, create_topics, delete_topics,
    describe_topic_partitions, elect_leaders, list_partition_reassignments,
};
use super::transactions::{
    add_offsets_to_txn, add_partitions_to_txn, describe_transactions, end_txn, list_transactions,
    txn_offset_commit, write_txn_markers,
};
use crate::config::NodeConfig;
use crate::ids::NodeId;
use crate::ids::PartitionId;
use crate::metadata::{Action, Image, QuotaKind, Request, Resource, Response, Unanswered};
use crate::runtime::Runtime;
use crate::security::{Authorizer, Caller};
use crate::shard::{
    AuthState, Close, Connection, Handler, Handling, ReadTime, Reply, Shard, Share,
};
use crate::wire::{self, Checked, DecodeError, ErrorCodes, RequestHeader};

/// The memory that is charged for each topic, partition or other entry of an unanswered request.
const ELEMENT_BYTES: usize = 128;
/// A larger request has a receive buffer to itself.
const COPIED_BYTES_MAX: usize = 2 << 20;

/// A reply that `kafka-protocol` encodes.
pub(super) trait Answer: Encodable + HeaderVersion + ErrorCodes {}

impl<A: Encodable + HeaderVersion + ErrorCodes> Answer for A {}

struct Dispatcher<R: Runtime> {
    shard: Rc<Shard<R>>,
    producer_ids: Rc<ProducerIds>,
    fetch_sessions: Rc<RefCell<SessionCache>>,
    share_sessions: Rc<ShareSessions<R>>,
}

pub fn handler<R: Runtime>(shard: Rc<Shard<R>>) -> Rc<dyn Handler> {
    let slots = shard.config.fetch_session_slots.div_ceil(shard.shard_count());
    let seed = shard.runtime.random_uuid().as_u64_pair().1;
    let fetch_sessions = Rc::new(RefCell::new(SessionCache::new(slots, seed)));
    let share_sessions = Rc::new(ShareSessions::new(shard.clone()));
    Rc::new(Dispatcher { shard, producer_ids: Rc::default(), fetch_sessions, share_sessions })
}

impl<R: Runtime> Broker for Shard<R> {
    fn wall_clock_ms(&self) -> i64 {
        self.runtime.wall_clock_ms()
    }

    fn image(&self) -> Arc<Image> {
        Shard::image(self)
    }

    fn config(&self) -> &NodeConfig {
        &self.config
    }

    fn was_just_fenced(&self, node: NodeId) -> bool {
        self.metadata.was_just_fenced(node, self.runtime.now())
    }

    fn authorizer(&self) -> Option<&Authorizer> {
        self.security.authorizer.as_ref()
    }

    fn allows(&self, caller: &Caller, action: Action, what: (Resource, &str)) -> bool {
        self.access.allows(caller, action, what)
    }

    fn authorize(&self, caller: &Caller, action: Action, what: (Resource, &str)) -> bool {
        self.access.authorize(caller, action, what)
    }

    fn ask_controller(
        &self,
        request: Request,
        timeout: Duration,
    ) -> LocalBoxFuture<'static, Result<Response, Unanswered>> {
        Box::pin(Shard::ask_controller(self, request, timeout))
    }
}

impl From<DecodeError> for Close {
    fn from(error: DecodeError) -> Self {
        Self::because(format!("malformed request: {error}"))
    }
}

impl<R: Runtime> Handler for Dispatcher<R> {
    fn on_partition_change(&self, slot: u32, partition: PartitionId) {
        self.fetch_sessions.borrow().on_partition_change(slot, partition);
    }

    fn on_close(&self, connection: &Connection) {
        self.share_sessions.on_close(connection);
    }

    fn handle(
        &self,
        connection: &Rc<Connection>,
        mut body: Bytes,
        read: ReadTime,
    ) -> Result<Handling, Close> {
        let (bytes, checks_login) = (body.len(), connection.auth.state() != AuthState::Valid);
        if checks_login && let Some(reply) = sasl::bare_message(&self.shard, connection, &body) {
            return Ok(Handling::InOrder(reply));
        }
        let identify = |client_id: &[u8]| {
            self.shard.traffic.identify((&connection.meter, &connection.auth.caller()), client_id);
        };
        let header = RequestHeader::parse(&mut body).inspect_err(|_| {
            RequestHeader::client_id_in(&body).iter().for_each(|id| identify(id))
        })?;
        identify(&header.client_id);
        let RequestHeader { api_key, version, correlation_id, .. } = header;
        if checks_login {
            sasl::check_login(&self.shard, connection, api_key)?;
        }
        if api_key == ApiKey::Produce && wire::produce::VERSIONS.contains(&version) {
            let request = wire::produce::Request::decode(&body, version)?;
            let elements = request.topics.iter().map(|topic| 1 + topic.partitions.len());
            // The first partition is part of what every request is charged.
            connection.charge(elements.sum::<usize>().saturating_sub(2) * ELEMENT_BYTES);
            let client = (&**connection, &header.client_id[..]);
            // A default quota that the mirror has copied must not slow the mirror itself.
            let throttle_ms = match produce::is_of_mirror(&self.shard, connection, &request) {
                true => 0,
                false => self.shard.quotas.charge(client, QuotaKind::Produce, bytes),
            };
            let reply =
                produce::handle(&self.shard, connection, (&header, read), request, throttle_ms);
            return Ok(Handling::InOrder(reply));
        }
        if !api_versions::is_served(api_key, version) {
            if api_key != ApiKey::ApiVersions {
                self.shard.traffic.count_error(api_key, ResponseError::UnsupportedVersion);
                return Err(Close::because(format!(
                    "version {version} of {api_key:?} is not supported"
                )));
            }
            let connection = connection.clone();
            return Ok(Handling::InOrder(Box::pin(async move {
                send(&connection, &api_versions::unsupported_version(), correlation_id, 0)
            })));
        }

        // These requests may wait for a long time, so they are copied out of the receive buffer.
        if body.len() <= COPIED_BYTES_MAX {
            body = Bytes::copy_from_slice(&body);
        }
        let shard = self.shard.clone();
        let cx = Context {
            version,
            listener: connection.listener.clone(),
            connection: Rc::downgrade(connection),
            client_id: Bytes::copy_from_slice(&header.client_id),
            caller: connection.auth.caller().clone(),
            minds_dead_brokers: connection.minds_dead_brokers.get(),
            broker: shard.clone(),
            producer_ids: self.producer_ids.clone(),
        };
        let call = Call { cx, connection: connection.clone(), correlation_id, body };
        let reply = match api_key {
            ApiKey::OffsetCommit => {
                return call.pipeline(move |cx, connection, request| {
                    offset_commit::start(&shard, cx, connection, request)
                });
            }
            ApiKey::Fetch => {
                let request = wire::fetch::Request::decode(&call.body, version)?;
                let elements = request.topics.iter().map(|topic| 1 + topic.partitions.len());
                let forgotten = request.forgotten.len();
                connection.charge((elements.sum::<usize>() + forgotten) * ELEMENT_BYTES);
                connection.note_owners(owners(&shard, &request));
                let sessions = self.fetch_sessions.clone();
                Ok(fetch::handle(
                    shard,
                    sessions,
                    call.connection,
                    (correlation_id, call.cx),
                    request,
                ))
            }
            ApiKey::ShareFetch => {
                let (sessions, Call { cx, connection, body, .. }) =
                    (self.share_sessions.clone(), call);
                let body = check(&connection, body, version)?;
                Ok(Box::pin(async move {
                    let response =
                        share_fetch::handle(&shard, &sessions, (&cx, &connection), body.decode()?)
                            .await;
                    response.encode(correlation_id, &mut connection.output.borrow_mut());
                    Ok(())
                }) as Reply)
            }
            ApiKey::ShareAcknowledge => {
                let (sessions, connection) = (self.share_sessions.clone(), connection.clone());
                call.answer(async move |cx, request| {
                    share_acknowledge::handle(&shard, &sessions, (cx, &connection), request).await
                })
            }
            ApiKey::SaslHandshake => sasl::handshake(&shard, connection, &header, call.body),
            ApiKey::SaslAuthenticate => sasl::authenticate(&shard, connection, &header, call.body),
            ApiKey::DescribeAcls => {
                call.checked(acls::check_description)?.describe(shard, acls::describe)
            }
            ApiKey::CreateAcls => call.checked(acls::check_creation)?.answer(acls::create),
            ApiKey::DeleteAcls => call.checked(acls::check_deletion)?.answer(acls::delete),
            ApiKey::DescribeClientQuotas => call.describe(shard, client_quotas::describe),
            ApiKey::AlterClientQuotas => call.answer(client_quotas::alter),
            ApiKey::DescribeUserScramCredentials => {
                call.describe(shard, scram_credentials::describe)
            }
            ApiKey::AlterUserScramCredentials => {
                let reply = call.answer(scram_credentials::alter)?;
                Ok(sasl::answer_before_closing(shard, connection.clone(), reply))
            }
            ApiKey::ListOffsets => call
                .answer(async move |cx, request| list_offsets::handle(&shard, cx, request).await),
            ApiKey::DeleteRecords => call
                .answer(async move |cx, request| delete_records::handle(&shard, cx, request).await),
            ApiKey::DescribeProducers => call.answer(async move |cx, request| {
                describe_producers::handle(&shard, cx, request).await
            }),
            ApiKey::OffsetForLeaderEpoch => call.answer(async move |cx, request| {
                offset_for_leader_epoch::handle(&shard, cx, request).await
            }),
            ApiKey::ApiVersions => {
                let connection = connection.clone();
                call.answer(async move |cx, request| {
                    connection.minds_dead_brokers.set(metadata::minds_dead_brokers(&request));
                    if cx.version >= 3 {
                        let version = &request.client_software_version;
                        connection.meter.set_software(&request.client_software_name, version);
                    }
                    api_versions::handle(cx, request).await
                })
            }
            ApiKey::Metadata => call.describe(shard.clone(), async move |cx, request| {
                shard.until_leaders_are_settled().await;
                metadata::handle(cx, request).await
            }),
            ApiKey::FindCoordinator => call.answer(find_coordinator::handle),
            ApiKey::CreateTopics => call.answer(create_topics::handle),
            ApiKey::DeleteTopics => call.answer(delete_topics::handle),
            ApiKey::DescribeConfigs => call.describe(shard, describe_configs::handle),
            ApiKey::ListConfigResources => call.describe(shard, list_config_resources::handle),
            ApiKey::AlterConfigs => call.answer(alter_configs::replace),
            ApiKey::IncrementalAlterConfigs => call.answer(alter_configs::edit),
            ApiKey::CreatePartitions => call.answer(create_partitions::handle),
            ApiKey::ElectLeaders => call
                .answer(async move |cx, request| elect_leaders::handle(&shard, cx, request).await),
            ApiKey::AlterPartitionReassignments => {
                call.answer(alter_partition_reassignments::handle)
            }
            ApiKey::ListPartitionReassignments => {
                call.describe(shard, list_partition_reassignments::handle)
            }
            ApiKey::DescribeQuorum => call.answer(describe_quorum::handle),
            ApiKey::AddRaftVoter => call.answer(raft_voters::add),
            ApiKey::RemoveRaftVoter => call.answer(raft_voters::remove),
            ApiKey::UnregisterBroker => call.answer(unregister_broker::handle),
            ApiKey::UnregisterController => call.answer(unregister_controller::handle),
            ApiKey::UpdateFeatures => call.answer(update_features::handle),
            ApiKey::DescribeCluster => call.describe(shard.clone(), async move |cx, request| {
                describe_cluster::handle(&shard, cx, request).await
            }),
            ApiKey::DescribeTopicPartitions => {
                call.describe(shard, describe_topic_partitions::handle)
            }
            ApiKey::AlterReplicaLogDirs => call.answer(async move |cx, request| {
                alter_replica_log_dirs::handle(&shard, cx, request).await
            }),
            ApiKey::DescribeLogDirs => call.describe(shard.clone(), async move |cx, request| {
                describe_log_dirs::handle(&shard, cx, request).await
            }),
            _ => call.answer_for_groups(api_key, shard),
        };
        reply.map(Handling::InOrder)
    }
}

/// The shards of the partitions that a fetch names. Within a session, those are the ones that have
/// just had records.
fn owners<R: Runtime>(
    shard: &Shard<R>,
    request: &wire::fetch::Request,
) -> impl Iterator<Item = usize> {
    request.topics.iter().flat_map(|topic| {
        let entry = shard.metadata.topic(&topic.topic).ok();
        let routes = topic.partitions.iter();
        routes.filter_map(move |it| Some(entry.as_ref()?.route(it.index).ok()?.0.shard))
    })
}

/// A request that `kafka-protocol` decodes.
struct Call {
    cx: Context,
    connection: Rc<Connection>,
    correlation_id: i32,
    body: Bytes,
}

impl Call {
    fn answer_for_groups<R: Runtime>(
        self,
        api_key: ApiKey,
        shard: Rc<Shard<R>>,
    ) -> Result<Reply, Close> {
        let connection = self.connection.clone();
        match api_key {
            ApiKey::ConsumerGroupHeartbeat => self.answer(async move |cx, q| {
                consumer_group_heartbeat::handle(&shard, cx, connection.peer, q).await
            }),
            ApiKey::ConsumerGroupDescribe => self.describe(shard.clone(), async move |cx, q| {
                consumer_group_describe::handle(&shard, cx, q).await
            }),
            ApiKey::JoinGroup => self.answer(async move |cx, q| {
                // The group counts a member's subscription while it waits for the others.
                connection.release_request();
                connection.meter.notes().note_wait();
                join_group::handle(&shard, cx, connection.peer, q).await
            }),
            ApiKey::SyncGroup => self.answer(async move |cx, q| {
                connection.meter.notes().note_wait();
                sync_group::handle(&shard, cx, q).await
            }),
            ApiKey::Heartbeat => {
                self.answer(async move |cx, q| heartbeat::handle(&shard, cx, q).await)
            }
            ApiKey::LeaveGroup => {
                self.answer(async move |cx, q| leave_group::handle(&shard, cx, q).await)
            }
            ApiKey::OffsetFetch => self.describe(shard.clone(), async move |cx, q| {
                offset_fetch::handle(&shard, cx, q).await
            }),
            ApiKey::OffsetDelete => {
                self.answer(async move |cx, q| offset_delete::handle(&shard, cx, q).await)
            }
            ApiKey::ListGroups => self.describe(shard.clone(), async move |cx, q| {
                list_groups::handle(&shard, cx, q).await
            }),
            ApiKey::DescribeGroups => self.describe(shard.clone(), async move |cx, q| {
                describe_groups::handle(&shard, cx, q).await
            }),
            ApiKey::DeleteGroups => {
                self.answer(async move |cx, q| delete_groups::handle(&shard, cx, q).await)
            }
            ApiKey::ShareGroupHeartbeat => self.answer(async move |cx, q| {
                share_group_heartbeat::handle(&shard, cx, connection.peer, q).await
            }),
            ApiKey::ShareGroupDescribe => self.describe(shard.clone(), async move |cx, q| {
                share_group_describe::handle(&shard, cx, q).await
            }),
            ApiKey::DescribeShareGroupOffsets => self
                .describe(shard.clone(), async move |cx, q| {
                    describe_share_group_offsets::handle(&shard, cx, q).await
                }),
            ApiKey::AlterShareGroupOffsets => self
                .answer(async move |cx, q| alter_share_group_offsets::handle(&shard, cx, q).await),
            ApiKey::DeleteShareGroupOffsets => self
                .answer(async move |cx, q| delete_share_group_offsets::handle(&shard, cx, q).await),
            _ => self.answer_for_transactions(api_key, shard),
        }
    }

    fn answer_for_transactions<R: Runtime>(
        self,
        api_key: ApiKey,
        shard: Rc<Shard<R>>,
    ) -> Result<Reply, Close> {
        match api_key {
            ApiKey::InitProducerId => {
                self.answer(async move |cx, q| init_producer_id::handle(&shard, cx, q).await)
            }
            ApiKey::AddPartitionsToTxn => {
                self.answer(async move |cx, q| add_partitions_to_txn::handle(&shard, cx, q).await)
            }
            ApiKey::AddOffsetsToTxn => {
                self.answer(async move |cx, q| add_offsets_to_txn::handle(&shard, cx, q).await)
            }
            ApiKey::TxnOffsetCommit => {
                self.answer(async move |cx, q| txn_offset_commit::handle(&shard, cx, q).await)
            }
            ApiKey::EndTxn => self.answer(async move |cx, q| end_txn::handle(&shard, cx, q).await),
            ApiKey::WriteTxnMarkers => {
                self.answer(async move |cx, q| write_txn_markers::handle(&shard, cx, q).await)
            }
            ApiKey::DescribeTransactions => self.describe(shard.clone(), async move |cx, q| {
                describe_transactions::handle(&shard, cx, q).await
            }),
            ApiKey::ListTransactions => self.describe(shard.clone(), async move |cx, q| {
                list_transactions::handle(&shard, cx, q).await
            }),
            _ => Err(Close::because(format!("{api_key:?} is not supported"))),
        }
    }

    fn checked<Q: KafkaRequest>(self, check: fn(&Q) -> Result<(), Close>) -> Result<Self, Close> {
        check(&wire::decode(self.body.clone(), self.cx.version)?).map(|()| self)
    }

    /// The handler runs when the replies before this one are done, and so sees their effects.
    fn answer<Q, A>(
        self,
        handle: impl AsyncFnOnce(&Context, Q) -> A + 'static,
    ) -> Result<Reply, Close>
    where
        Q: KafkaRequest + 'static,
        A: Answer,
    {
        let Self { cx, connection, correlation_id, body } = self;
        let body = check::<Q>(&connection, body, cx.version)?;
        Ok(Box::pin(async move {
            // It is decoded only now, since a decoded request takes many times as much memory.
            let request = body.decode()?;
            drop(body);
            send(&connection, &handle(&cx, request).await, correlation_id, cx.version)
        }))
    }

    /// For a request that takes effect in `start`, whose future only waits for that to be stored.
    fn pipeline<Q, F>(
        self,
        start: impl Fn(&Context, &Connection, Q) -> F + 'static,
    ) -> Result<Handling, Close>
    where
        Q: KafkaRequest + 'static,
        F: Future<Output: Answer> + 'static,
    {
        let Self { cx, connection, correlation_id, body } = self;
        let (body, version) = (check::<Q>(&connection, body, cx.version)?, cx.version);
        Ok(Handling::Pipelined(Box::new(move || {
            let (response, connection) =
                (start(&cx, &connection, body.decode()?), connection.clone());
            Ok(Box::pin(async move {
                let response = response.await;
                send(&connection, &response, correlation_id, version)
            }))
        })))
    }

    /// As [`Self::answer`], for a request that may be repeated and whose reply may be far larger
    /// than itself. A reply that finds no memory is dropped, and made again when there is some.
    fn describe<R: Runtime, Q, A>(
        self,
        shard: Rc<Shard<R>>,
        handle: impl AsyncFn(&Context, Q) -> A + 'static,
    ) -> Result<Reply, Close>
    where
        Q: KafkaRequest + 'static,
        A: Answer,
    {
        let Self { cx, connection, correlation_id, body } = self;
        let body = check::<Q>(&connection, body, cx.version)?;
        Ok(Box::pin(async move {
            let response = handle(&cx, body.decode()?).await;
            let bytes = response.compute_size(cx.version).unwrap_or(0);
            if shard.memory.may_reply(&connection.memory, bytes) {
                return send(&connection, &response, correlation_id, cx.version);
            }
            drop(response);
            let _room = shard.memory.reserve(&connection.memory, Share::Replies, bytes).await;
            let response = handle(&cx, body.decode()?).await;
            send(&connection, &response, correlation_id, cx.version)
        }))
    }
}

fn check<Q: KafkaRequest>(
    connection: &Connection,
    body: Bytes,
    version: i16,
) -> Result<Checked<Q>, Close> {
    let body = Checked::new(body, version)?;
    connection.charge(body.elements * ELEMENT_BYTES);
    Ok(body)
}

pub(super) fn send<A: Answer>(
    connection: &Connection,
    response: &A,
    correlation_id: i32,
    version: i16,
) -> Result<(), Close> {
    let mut notes = connection.meter.notes();
    response.for_each_code(&mut |code| notes.add_error(ResponseError::try_from_code(code)));
    wire::encode(response, correlation_id, version, &mut connection.output.borrow_mut())
        .map_err(|error| Close::because(format!("its reply cannot be encoded: {error}")))
}
