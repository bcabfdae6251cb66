//! The messages of a controller listener, and their codec for `schemas/control.fbs`.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use flatbuffers::{UnionWIPOffset, Vector, WIPOffset};
use uuid::Uuid;

use super::flat::{self, Builder, Malformed, body};
use super::generated::control_generated as fb;
use super::metadata::{
    decode_broker, decode_controller, decode_controllers, decode_delta, encode_broker,
    encode_controller, encode_controllers, encode_delta,
};
use super::requests;
use crate::ids::{BrokerEpoch, ClusterId, DirectoryId, NodeId, PartitionId, TopicId};
use crate::metadata::{
    Admission, ControllerAddress, Delta, DiskContents, FeatureLevel, Heartbeat, Position,
    Registration, Request, Response,
};

/// A connection opens with `Identify`, `LeaderCheck`, `OpenRaft`, `Join` or `Follow`. Only the
/// active controller answers the last two; the others hold them until they are elected.
#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Identify,
    Identity {
        member: u64,
        is_empty: bool,
        cluster: Option<ClusterId>,
        controllers: Vec<ControllerAddress>,
        log: LogSummary,
    },
    /// Asks another voter whether it too has lost the quorum's leader.
    LeaderCheck(FailoverReason),
    LeaderCheckAnswer {
        member: u64,
        lost_term: Option<u64>,
        last_index: u64,
    },
    OpenRaft {
        member: u64,
        advertised: Option<ControllerAddress>,
    },
    Join {
        member: u64,
        cluster: Option<ClusterId>,
        advertised: Option<ControllerAddress>,
        has_log: bool,
    },
    JoinAnswer {
        cluster: ClusterId,
        refusal: Option<String>,
        is_waiting: bool,
        version: u64,
    },
    Follow,
    Welcome {
        session_timeout: Duration,
        snapshot: Delta,
    },
    Refused {
        cluster: ClusterId,
        reason: String,
    },
    Changed(Delta),
    /// Unsettled while a broker has lost its connection, and may be about to be fenced.
    FencingStatus {
        is_settled: bool,
    },
    Register(Registration),
    RegisterAnswer(Admission),
    Heartbeat(Heartbeat),
    HeartbeatAnswer,
    Request(u64, Request),
    Response(u64, Response),
}

/// The term, leader and index of a log's last entry. Raft orders logs by them.
pub type LastEntry = Option<(u64, u64, u64)>;

/// What a controller's metadata log holds, committed or not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogSummary {
    pub last: LastEntry,
    pub version: u64,
    pub stored_versions: BTreeMap<NodeId, u64>,
    /// The version at which an operator last recovered the metadata, or 0.
    pub recovered_version: u64,
}

/// Why a voter suspects the quorum's leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailoverReason {
    /// Its connection closed, and its port refuses new ones.
    Gone,
    /// It has missed heartbeats while an ISR change waits for it.
    Silent,
}

flat::stored_versions_codec!();

pub(super) type Body = (fb::Body, WIPOffset<UnionWIPOffset>);

impl Message {
    pub fn encode(&self) -> Bytes {
        let correlation = match self {
            Message::Request(id, _) | Message::Response(id, _) => *id,
            _ => 0,
        };
        flat::write(|b| {
            let (body_type, body) = self.write_body(b);
            let (body, feature_level) = (Some(body), FeatureLevel::LATEST.0);
            fb::Envelope::create(
                b,
                &fb::EnvelopeArgs { correlation, body_type, body, feature_level },
            )
        })
    }

    fn write_body(&self, b: &mut Builder) -> Body {
        match self {
            Message::Identify => body!(b, Identify(fb::IdentifyArgs {})),
            &Message::Identity { member, is_empty, cluster, ref controllers, ref log } => {
                let controllers = Some(b.create_vector(&encode_controllers(controllers)));
                let cluster = cluster.map(|id| write_uuid(id.0));
                let last =
                    log.last.map(|(term, leader, index)| fb::LogId::new(term, leader, index));
                let args = fb::IdentityArgs {
                    member,
                    is_empty,
                    cluster: cluster.as_ref(),
                    controllers,
                    last_log: last.as_ref(),
                    stored_versions: Some(write_stored_versions(b, &log.stored_versions)),
                    recovered_version: log.recovered_version,
                    version: log.version,
                };
                body!(b, Identity(args))
            }
            Message::LeaderCheck(reason) => {
                let reason = match reason {
                    FailoverReason::Gone => fb::FailoverReason::Gone,
                    FailoverReason::Silent => fb::FailoverReason::Silent,
                };
                body!(b, LeaderCheck(fb::LeaderCheckArgs { reason }))
            }
            &Message::LeaderCheckAnswer { member, lost_term, last_index } => {
                body!(
                    b,
                    LeaderCheckAnswer(fb::LeaderCheckAnswerArgs { member, lost_term, last_index })
                )
            }
            &Message::FencingStatus { is_settled } => {
                body!(b, FencingStatus(fb::FencingStatusArgs { is_settled }))
            }
            &Message::OpenRaft { member, ref advertised } => {
                let advertised = advertised
                    .as_ref()
                    .map(|advertised| b.create_vector(&encode_controller(advertised)));
                body!(b, OpenRaft(fb::OpenRaftArgs { member, advertised }))
            }
            &Message::Join { member, cluster, ref advertised, has_log } => {
                let advertised = advertised
                    .as_ref()
                    .map(|advertised| b.create_vector(&encode_controller(advertised)));
                let cluster = cluster.map(|id| write_uuid(id.0));
                body!(
                    b,
                    Join(fb::JoinArgs { member, cluster: cluster.as_ref(), advertised, has_log })
                )
            }
            &Message::JoinAnswer { cluster, ref refusal, is_waiting, version } => {
                let refusal = refusal.as_ref().map(|text| b.create_string(text));
                let cluster = Some(&write_uuid(cluster.0));
                body!(b, JoinAnswer(fb::JoinAnswerArgs { cluster, refusal, is_waiting, version }))
            }
            Message::Follow => body!(b, Follow(fb::FollowArgs {})),
            Message::Welcome { session_timeout, snapshot } => {
                let session_timeout_ms = session_timeout.as_millis() as u64;
                let snapshot = Some(flat::bytes(b, &encode_delta(snapshot)));
                body!(b, Welcome(fb::WelcomeArgs { session_timeout_ms, snapshot }))
            }
            Message::Refused { cluster, reason } => {
                let (cluster, reason) = (write_uuid(cluster.0), Some(b.create_string(reason)));
                body!(b, Refused(fb::RefusedArgs { cluster: Some(&cluster), reason }))
            }
            Message::Changed(delta) => {
                let delta = Some(flat::bytes(b, &encode_delta(delta)));
                body!(b, Changed(fb::ChangedArgs { delta }))
            }
            Message::Register(registration) => write_registration(b, registration),
            Message::RegisterAnswer(admission) => {
                let (admission, epoch) = match admission {
                    Admission::Granted(epoch) => (fb::Admission::Granted, epoch.0),
                    Admission::Duplicate => (fb::Admission::Duplicate, 0),
                    Admission::Later => (fb::Admission::Later, 0),
                    Admission::OlderMetadata => (fb::Admission::OlderMetadata, 0),
                };
                body!(b, RegisterAnswer(fb::RegisterAnswerArgs { admission, epoch }))
            }
            &Message::Heartbeat(Heartbeat { node, epoch, version, stored_version, leaving }) => {
                let (node, epoch) = (node.0, epoch.0);
                body!(
                    b,
                    Heartbeat(fb::HeartbeatArgs { node, epoch, version, leaving, stored_version })
                )
            }
            Message::HeartbeatAnswer => body!(b, HeartbeatAnswer(fb::HeartbeatAnswerArgs {})),
            Message::Request(_, request) => requests::write_request(b, request),
            Message::Response(_, response) => requests::write_response(b, response),
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Message, Malformed> {
        Ok(Self::decode_with_level(bytes)?.0)
    }

    /// Also returns the highest feature level that the sender reads.
    pub fn decode_with_level(bytes: &[u8]) -> Result<(Message, FeatureLevel), Malformed> {
        let envelope = flat::read::<fb::Envelope>(bytes)?;
        Ok((Self::read_body(envelope)?, FeatureLevel(envelope.feature_level())))
    }

    fn read_body(e: fb::Envelope) -> Result<Message, Malformed> {
        Ok(if e.body_as_identify().is_some() {
            Message::Identify
        } else if let Some(m) = e.body_as_identity() {
            let cluster = m.cluster().map(read_uuid).map(ClusterId);
            let controllers = m
                .controllers()
                .map_or(Ok(Vec::new()), |controllers| decode_controllers(controllers.bytes()))?;
            let log = LogSummary {
                last: m.last_log().map(|id| (id.term(), id.leader(), id.index())),
                stored_versions: m.stored_versions().map(read_stored_versions).unwrap_or_default(),
                recovered_version: m.recovered_version(),
                version: m.version(),
            };
            Message::Identity {
                member: m.member(),
                is_empty: m.is_empty(),
                cluster,
                controllers,
                log,
            }
        } else if let Some(m) = e.body_as_leader_check() {
            Message::LeaderCheck(match m.reason() {
                fb::FailoverReason::Silent => FailoverReason::Silent,
                _ => FailoverReason::Gone,
            })
        } else if let Some(m) = e.body_as_leader_check_answer() {
            let (lost_term, last_index) = (m.lost_term(), m.last_index());
            Message::LeaderCheckAnswer { member: m.member(), lost_term, last_index }
        } else if let Some(m) = e.body_as_fencing_status() {
            Message::FencingStatus { is_settled: m.is_settled() }
        } else if let Some(m) = e.body_as_open_raft() {
            let advertised = m
                .advertised()
                .map(|advertised| decode_controller(advertised.bytes()))
                .transpose()?;
            Message::OpenRaft { member: m.member(), advertised }
        } else if let Some(m) = e.body_as_join() {
            let cluster = m.cluster().map(read_uuid).map(ClusterId);
            let advertised = m
                .advertised()
                .map(|advertised| decode_controller(advertised.bytes()))
                .transpose()?;
            Message::Join { member: m.member(), cluster, advertised, has_log: m.has_log() }
        } else if let Some(m) = e.body_as_join_answer() {
            let refusal = m.refusal().map(str::to_owned);
            Message::JoinAnswer {
                cluster: ClusterId(read_uuid(m.cluster())),
                refusal,
                is_waiting: m.is_waiting(),
                version: m.version(),
            }
        } else if e.body_as_follow().is_some() {
            Message::Follow
        } else if let Some(m) = e.body_as_welcome() {
            let session_timeout = Duration::from_millis(m.session_timeout_ms());
            Message::Welcome { session_timeout, snapshot: decode_delta(m.snapshot().bytes())? }
        } else if let Some(m) = e.body_as_refused() {
            let cluster = ClusterId(read_uuid(m.cluster()));
            Message::Refused { cluster, reason: m.reason().to_owned() }
        } else if let Some(m) = e.body_as_changed() {
            Message::Changed(decode_delta(m.delta().bytes())?)
        } else if let Some(m) = e.body_as_register() {
            Message::Register(Registration {
                broker: decode_broker(m.broker().bytes())?,
                incarnation: m.incarnation(),
                suspect_partitions: m.suspect_partitions().iter().map(read_partition_id).collect(),
                applied: m.applied().map(|at| Position { term: at.term(), version: at.version() }),
                is_snapshot: m.is_snapshot(),
                disks: m.disks().into_iter().flatten().map(read_disk_contents).collect(),
                lost_disks: (m.lost_disks().into_iter().flatten())
                    .map(|id| DirectoryId(read_uuid(id)))
                    .collect(),
            })
        } else if let Some(m) = e.body_as_register_answer() {
            Message::RegisterAnswer(match m.admission() {
                fb::Admission::Granted => Admission::Granted(BrokerEpoch(m.epoch())),
                fb::Admission::Duplicate => Admission::Duplicate,
                fb::Admission::OlderMetadata => Admission::OlderMetadata,
                _ => Admission::Later,
            })
        } else if let Some(m) = e.body_as_heartbeat() {
            let (node, epoch) = (NodeId(m.node()), BrokerEpoch(m.epoch()));
            let (version, stored_version, leaving) = (m.version(), m.stored_version(), m.leaving());
            Message::Heartbeat(Heartbeat { node, epoch, version, stored_version, leaving })
        } else if e.body_as_heartbeat_answer().is_some() {
            Message::HeartbeatAnswer
        } else if let Some(request) = requests::read_request(e) {
            Message::Request(e.correlation(), request)
        } else if let Some(response) = requests::read_response(e) {
            Message::Response(e.correlation(), response)
        } else {
            return Err(Malformed::Value("kind of message"));
        })
    }
}

fn write_registration(b: &mut Builder, registration: &Registration) -> Body {
    let suspects = registration.suspect_partitions.iter().copied().map(write_partition_id);
    let applied = registration.applied.map(|at| fb::Position::new(at.term, at.version));
    let disks = flat::tables(b, &registration.disks, |b, disk| {
        let partitions = disk.partitions.iter().copied().map(write_partition_id);
        let args = fb::DiskContentsArgs {
            id: Some(&write_uuid(disk.id.0)),
            applied_version: disk.applied_version,
            partitions: Some(b.create_vector_from_iter(partitions)),
        };
        fb::DiskContents::create(b, &args)
    });
    let lost_disks = registration.lost_disks.iter().map(|id| write_uuid(id.0));
    let args = fb::RegisterArgs {
        disks: Some(disks),
        lost_disks: Some(b.create_vector_from_iter(lost_disks)),
        applied: applied.as_ref(),
        is_snapshot: registration.is_snapshot,
        broker: Some(b.create_vector(&encode_broker(&registration.broker))),
        incarnation: registration.incarnation,
        suspect_partitions: Some(b.create_vector_from_iter(suspects)),
    };
    body!(b, Register(args))
}

fn read_disk_contents(disk: fb::DiskContents) -> DiskContents {
    DiskContents {
        id: DirectoryId(read_uuid(disk.id())),
        applied_version: disk.applied_version(),
        partitions: disk.partitions().iter().map(read_partition_id).collect(),
    }
}

pub(super) fn write_uuid(id: Uuid) -> fb::Uuid {
    let (high, low) = id.as_u64_pair();
    fb::Uuid::new(high, low)
}

pub(super) fn read_uuid(id: &fb::Uuid) -> Uuid {
    Uuid::from_u64_pair(id.high(), id.low())
}

pub(super) fn write_partition_id(id: PartitionId) -> fb::PartitionId {
    fb::PartitionId::new(&write_uuid(id.topic.0), id.index)
}

pub(super) fn read_partition_id(id: &fb::PartitionId) -> PartitionId {
    PartitionId { topic: TopicId(read_uuid(id.topic())), index: id.index() }
}
