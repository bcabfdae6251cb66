//! A replication, control or metadata message is refused, or means something that can be said again.

use std::fmt::Debug;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use corelane::config::{Edit, Operation, Overrides, ScramHash};
use corelane::ids::*;
use corelane::log::{EpochEnd, Records};
use corelane::metadata::*;
use corelane::peer::control::{FailoverReason, LogSummary, Message};
use corelane::peer::metadata::{decode_delta, encode_delta};
use corelane::peer::replica::{self, Encoder, PREAMBLE};
use corelane::peer::transactions::{self, Answer, Call, MarkerWrite, ShareCall, Verification};
use corelane::replication::message::{
    Divergence, Fetch, FromFollower, Hello, LeaderState, Objection, Part, Payload, Status,
    Subscribe,
};
use corelane::security::scram;
use corelane::wire::Output;
use corelane::wire::marker::Marker;
use corelane::wire::share_state::{State, StateRequest};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::{Input, Outcome, in_proportion};

const CLUSTER: ClusterId = ClusterId(Uuid::from_u128(1));
const TOPIC: TopicId = TopicId(Uuid::from_u128(2));
const PARTITION: PartitionId = PartitionId { topic: TOPIC, index: 1 };
const LENGTH_BYTES: usize = 4;

trait Said: PartialEq + Debug + Sized {
    fn write(&self) -> Vec<u8>;
    fn read(bytes: &[u8]) -> Option<Self>;
}

/// A sound message, and what reads its kind.
type Sample = (Vec<u8>, fn(&[u8]) -> bool);

static SAMPLES: LazyLock<Vec<Sample>> = LazyLock::new(|| {
    let mut samples = replication_samples();
    samples.extend(transaction_samples());
    samples.extend([snapshot(), change()].map(sample));
    samples.extend(control_messages().into_iter().map(sample));
    samples.extend(requests().into_iter().map(|request| sample(Message::Request(8, request))));
    samples.extend(responses().into_iter().map(|response| sample(Message::Response(8, response))));
    samples
});

pub fn check(input: &mut Input) -> Outcome {
    let (sound, is_read) = input.pick(&SAMPLES);
    let bytes = input.damaged(sound);
    Outcome::of(bytes == *sound, is_read(&bytes))
}

fn sample<T: Said>(message: T) -> Sample {
    let bytes = message.write();
    assert_eq!(T::read(&bytes), Some(message));
    (bytes, is_read::<T>)
}

fn is_read<T: Said>(bytes: &[u8]) -> bool {
    let Some(message) = in_proportion(bytes, || T::read(bytes)) else { return false };
    assert_eq!(T::read(&message.write()), Some(message));
    true
}

impl Said for Message {
    fn write(&self) -> Vec<u8> {
        self.encode().into()
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        Self::decode(bytes).ok()
    }
}

impl Said for Delta {
    fn write(&self) -> Vec<u8> {
        encode_delta(self).into()
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let delta = decode_delta(bytes).ok()?;
        let full = Image::default().apply(snapshot()).unwrap();
        for image in [Image::default(), full].iter().flat_map(|old| old.apply(delta.clone())) {
            let copy = Image::default().apply(Delta::snapshot(&image)).unwrap();
            assert_eq!((copy.brokers, copy.topics), (image.brokers, image.topics));
        }
        Some(delta)
    }
}

fn written(prefix_bytes: usize, write: impl FnOnce(&mut Encoder, &mut Output)) -> Vec<u8> {
    let mut output = Output::default();
    write(&mut Encoder::default(), &mut output);
    output.to_vec().split_off(prefix_bytes)
}

impl Said for Hello {
    fn write(&self) -> Vec<u8> {
        written(PREAMBLE.len() + LENGTH_BYTES, |encoder, output| encoder.hello(self, output))
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        replica::decode_hello(bytes).ok()
    }
}

impl Said for Vec<(u64, Call)> {
    fn write(&self) -> Vec<u8> {
        written(LENGTH_BYTES, |_, output| transactions::encode_calls(self, output))
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        transactions::decode_calls(bytes).ok()
    }
}

impl Said for Vec<(u64, Answer)> {
    fn write(&self) -> Vec<u8> {
        written(LENGTH_BYTES, |_, output| transactions::encode_answers(self, output))
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        transactions::decode_answers(bytes).ok()
    }
}

fn transaction_samples() -> [Sample; 2] {
    let marker = Marker { producer_id: 7, producer_epoch: 2, coordinator_epoch: 3, commits: true };
    let (partition, leader_epoch) = (PARTITION, LeaderEpoch(4));
    let write = MarkerWrite { partition, leader_epoch, marker, raises_epoch: false };
    let asked = Verification {
        transactional_id: "payments".into(),
        producer_id: 7,
        producer_epoch: 2,
        adds: true,
        partitions: vec![PARTITION; 2],
    };
    let state = State { token: 5, sequence: 6, snapshot: vec![2, 4].into() };
    let requests =
        [None, Some(state.clone())].map(|write| StateRequest { partition, leader_epoch, write });
    let share =
        ShareCall { coordinator: partition, group: "jobs".into(), requests: requests.into() };
    let calls =
        [Call::Marker(write), Call::Verification(asked), Call::Share(share), Call::End(partition)];
    let answers: [Answer; 4] = [
        Ok(transactions::Outcome::CoordinatorEpoch(3)),
        Err(ResponseError::ProducerFenced),
        Ok(transactions::Outcome::Share(vec![Ok(state), Err(ResponseError::FencedStateEpoch)])),
        Ok(transactions::Outcome::End(9)),
    ];
    [sample(Vec::from_iter((1_u64..).zip(calls))), sample(Vec::from_iter((1_u64..).zip(answers)))]
}

impl Said for FromFollower {
    fn write(&self) -> Vec<u8> {
        written(LENGTH_BYTES, |encoder, output| encoder.follower_message(self, output))
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        replica::decode_follower_message(bytes).ok()
    }
}

impl Said for Vec<Part<usize>> {
    fn write(&self) -> Vec<u8> {
        let parts = self.iter().map(|part| {
            let payload = match part.payload {
                Payload::Records { from, log_start, high_watermark, records: len } => {
                    let records = Records { len, ..Records::default() };
                    Payload::Records { from, log_start, high_watermark, records }
                }
                Payload::Diverged(at) => Payload::Diverged(at),
                Payload::Tombstones { bound, removed_below } => {
                    Payload::Tombstones { bound, removed_below }
                }
            };
            Part { subscription: part.subscription, payload }
        });
        written(LENGTH_BYTES, |encoder, output| encoder.fetch_reply(parts.collect(), output))
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        replica::decode_fetch_reply(bytes).ok()
    }
}

fn replication_samples() -> Vec<Sample> {
    let (follower, leader, broker_epoch) = (NodeId(1), NodeId(2), BrokerEpoch(3));
    let (leader_epoch, last_epoch) = (LeaderEpoch(5), Some(LeaderEpoch(4)));
    let max_wait = Duration::from_millis(500);
    let state = Some(LeaderState { high_watermark: 20, yields_to_longer: true });
    let payload = [
        Payload::Tombstones { bound: 20, removed_below: 15 },
        Payload::Records { from: 40, log_start: 10, high_watermark: 30, records: 1000_usize },
        Payload::Diverged(Divergence {
            at: EpochEnd { epoch: leader_epoch, end: 35 },
            leader: state,
        }),
    ];
    vec![
        sample(Hello {
            cluster: CLUSTER,
            follower,
            broker_epoch,
            incarnation: 6,
            leader,
            shard: 4,
        }),
        sample(FromFollower {
            unsubscribe: vec![1, 2],
            subscribe: vec![Subscribe {
                id: 3,
                partition: PARTITION,
                leader_epoch,
                from: 40,
                last_epoch,
            }],
            stored: vec![(4, 10..40)],
            statuses: vec![(4, Status { compacted_end: 20, is_full: true, has_readers: true })],
            objections: vec![Objection {
                partition: PARTITION,
                leader_epoch,
                cut: 30,
                is_committed: true,
            }],
            fetch: Some(Fetch { max_wait, max_bytes: 2000, partition_max_bytes: 1000 }),
        }),
        sample(payload.map(|payload| Part { subscription: 3, payload }).to_vec()),
    ]
}

fn settings() -> Overrides {
    [("retention.ms".into(), "1000".into())].into()
}

fn broker() -> Broker {
    Broker {
        disks: BrokerDisks {
            registered: vec![DirectoryId::default()],
            failed: vec![DirectoryId::default()],
        },
        id: NodeId(1),
        epoch: BrokerEpoch(3),
        incarnation: 5,
        directory: DirectoryId(Uuid::from_u128(4)),
        applied_version: Some(2),
        status: BrokerStatus::Active,
        rack: Some("north".into()),
        shard_count: 2,
        endpoints: vec![Endpoint { listener: "PLAINTEXT".into(), host: "host".into(), port: 9092 }],
    }
}

pub fn advertised() -> ControllerAddress {
    let Broker { id, directory, mut endpoints, .. } = broker();
    ControllerAddress { node: id, directory, endpoint: endpoints.remove(0) }
}

fn partition() -> Partition {
    Partition {
        lane: Lane(1),
        next_lane: Some(Lane(2)),
        replicas: vec![NodeId(1), NodeId(2), NodeId(3)],
        leader: Some(NodeId(1)),
        successor: Some(NodeId(2)),
        leader_epoch: LeaderEpoch(5),
        epoch: PartitionEpoch(6),
        isr: vec![NodeId(1), NodeId(2)],
        eligible: vec![NodeId(3)],
        absent: vec![AbsentCopy { node: NodeId(4), directory: broker().directory, versions: 3..8 }],
        offline: vec![(NodeId(4), broker().directory)],
        unclean_epoch: LeaderEpoch(2),
        min_isr: 2,
        reassignment: Some(Box::new(Reassignment {
            original: vec![NodeId(1), NodeId(3)],
            target: vec![NodeId(1), NodeId(2)],
            automatic: Some(AutomaticMove { reason: MoveReason::Racks, write_allowance: 9 }),
        })),
    }
}

fn grants() -> Vec<GrantChange> {
    let rule = Rule { host: "*".into(), action: Action::READ, permission: Permission::ALLOW };
    let (name, principal) = ("orders".into(), "User:app".into());
    let acl = Acl { resource: Resource::TOPIC, pattern: Pattern::PREFIXED, name, principal, rule };
    let (hash, entity) = (
        ScramHash::Sha256,
        QuotaEntity { user: QuotaName::Default, client: QuotaName::Named("id".into()) },
    );
    vec![
        GrantChange::Acl(acl, true),
        GrantChange::Credential(
            ("app".into(), hash),
            Some(scram::credential(hash, b"key", b"salt", 4096)),
        ),
        GrantChange::Quota((entity, QuotaKind::Fetch), Some(1000)),
    ]
}

pub fn snapshot() -> Delta {
    let (name, configs, partitions) = ("orders".into(), settings(), vec![partition(); 2]);
    Delta {
        grants: grants(),
        version: 9,
        cluster_id: CLUSTER,
        next_producer_id: 1000,
        history: Some(Arc::new(History {
            terms: vec![Term { id: 1, base_version: 4 }],
            recovery: Some(Recovery { version: 3, leader_epoch: LeaderEpoch(2) }),
        })),
        stored_versions: Some([(NodeId(1), 8)].into()),
        controllers: Some(vec![advertised()]),
        brokers: vec![broker().into()],
        broker_configs: Some(Arc::new([(None, settings()), (Some(NodeId(1)), settings())].into())),
        group_configs: vec![("group".into(), settings().into())],
        topics: vec![
            Topic {
                id: TOPIC,
                name,
                created_version: 7,
                configs,
                partitions,
                follows_brokers: true,
            }
            .into(),
        ],
        ..Delta::default()
    }
}

pub fn change() -> Delta {
    Delta {
        base_version: 9,
        version: 10,
        removed_brokers: vec![NodeId(4)],
        removed_topics: vec![TopicId(Uuid::from_u128(3))],
        partitions: vec![(TOPIC, vec![(1, Partition { leader: None, ..partition() })])],
        ..Delta::default()
    }
}

fn control_messages() -> Vec<Message> {
    let (member, cluster, epoch) = (7, Some(CLUSTER), BrokerEpoch(3));
    let (suspect_partitions, applied) = (vec![PARTITION], Some(Position { term: 1, version: 8 }));
    let stored_versions = [(NodeId(1), 8)].into();
    let log = LogSummary {
        last: Some((2, member, 4)),
        version: 9,
        stored_versions,
        recovered_version: 3,
    };
    vec![
        Message::Identify,
        Message::Identity {
            member,
            is_empty: true,
            cluster,
            controllers: vec![advertised(); 2],
            log,
        },
        Message::LeaderCheck(FailoverReason::Silent),
        Message::LeaderCheckAnswer { member, lost_term: Some(2), last_index: 4 },
        Message::FencingStatus { is_settled: true },
        Message::OpenRaft { member, advertised: Some(advertised()) },
        Message::Join { member, cluster, advertised: Some(advertised()), has_log: true },
        Message::JoinAnswer {
            cluster: CLUSTER,
            refusal: Some("no".into()),
            is_waiting: true,
            version: 9,
        },
        Message::Follow,
        Message::Welcome { session_timeout: Duration::from_secs(2), snapshot: snapshot() },
        Message::Refused { cluster: CLUSTER, reason: "no".into() },
        Message::Changed(change()),
        Message::Register(Registration {
            disks: vec![DiskContents {
                id: broker().directory,
                applied_version: 7,
                partitions: vec![PartitionId::EVERY],
            }],
            lost_disks: vec![broker().directory],
            broker: broker(),
            incarnation: 5,
            suspect_partitions,
            applied,
            is_snapshot: true,
        }),
        Message::RegisterAnswer(Admission::Granted(epoch)),
        Message::RegisterAnswer(Admission::Duplicate),
        Message::Heartbeat(Heartbeat {
            node: NodeId(1),
            epoch,
            version: 9,
            stored_version: 8,
            leaving: true,
        }),
        Message::HeartbeatAnswer,
    ]
}

fn requests() -> Vec<Request> {
    let (name, validate_only, broker_epoch) = (|| "orders".to_owned(), true, BrokerEpoch(3));
    let assignment = vec![vec![NodeId(1), NodeId(2)]; 2];
    let layouts = [
        Layout::Spread { partitions: Some(6), replication_factor: Some(3) },
        Layout::Assigned(assignment.clone()),
    ];
    let topics = layouts.map(|layout| NewTopic { name: name(), layout, configs: settings() });
    let proposal = IsrProposal {
        partition: PARTITION,
        leader_epoch: LeaderEpoch(5),
        partition_epoch: PartitionEpoch(6),
        isr: vec![(NodeId(1), broker_epoch)],
        hands_over: true,
        cause: WithdrawalCause::Shorter { successor: NodeId(2), epoch: broker_epoch },
    };
    let (leader_epoch, last_epoch) = (LeaderEpoch(5), Some(LeaderEpoch(4)));
    let logs = vec![LogEnd {
        partition: PARTITION,
        leader_epoch,
        last_epoch,
        end: 40,
        high_watermark: 30,
    }];
    let edits = vec![Edit { key: "key".into(), operation: Operation::Append, value: "1".into() }];
    let changes = [
        ConfigTarget::Topic(name()),
        ConfigTarget::Brokers(Some(NodeId(1))),
        ConfigTarget::Group(name()),
    ]
    .map(|target| ConfigChange { target, replaces_all: true, edits: edits.clone() });
    let relocations = [Some(vec![NodeId(2)]), None]
        .map(|target| NewReassignment { partition: PARTITION, target });
    let growth = NewPartitions { topic: name(), count: 4, assignment: Some(assignment) };
    vec![
        Request::CreateTopics { topics: topics.into(), validate_only },
        Request::DeleteTopics(vec![TopicRef::Name(name()), TopicRef::Id(TOPIC)]),
        Request::AlterIsr { leader: NodeId(1), broker_epoch, proposals: vec![proposal] },
        Request::AllocateProducerIds,
        Request::ReportDiskFailure(DiskFailure {
            node: NodeId(2),
            broker_epoch,
            disk: broker().directory,
            partitions: vec![PartitionId::EVERY],
        }),
        Request::ReportLogEnds { replica: NodeId(2), broker_epoch, logs },
        Request::AlterConfigs { changes: changes.into(), validate_only },
        Request::CreatePartitions { topics: vec![growth], validate_only },
        Request::ElectLeaders { election: Election::Unclean, partitions: vec![PARTITION; 2] },
        Request::Reassign { partitions: relocations.into(), may_change_factor: true },
        Request::ChangeLanes(vec![(PartitionId::EVERY, Lane(7))]),
        Request::EndLeaderEpochs(vec![(PartitionId::EVERY, LeaderEpoch(3))]),
        Request::UnregisterBroker(NodeId(4)),
        Request::ChangeGrants(vec![grants(), Vec::new()]),
        Request::ReportLoad { broker: NodeId(2), broker_epoch, report: load_report() },
        Request::DescribeQuorum,
        Request::ChangeVoter(VoterChange {
            node: NodeId(4),
            directory: advertised().directory,
            adds: true,
        }),
    ]
}

fn responses() -> Vec<Response> {
    let error = ResponseError::InvalidRequest;
    let refusal = || Refusal { error, message: "no".into() };
    let created = CreatedTopic { id: TOPIC, partitions: 6, replication_factor: 3 };
    let deleted = DeletedTopic { id: TOPIC, name: "orders".into() };
    let members = vec![QuorumMember {
        node: NodeId(1),
        directory: advertised().directory,
        advertised: Some(advertised()),
        is_voter: true,
        log_end: Some(7),
        silence: Some(Duration::from_millis(20)),
    }];
    vec![
        Response::ReportLoad {
            status: BalancerStatus {
                state: "idle".into(),
                moving: vec!["one".into()],
                waiting: 3,
                recent: vec!["two".into()],
                begun: [(MoveReason::Bytes, 4)].into(),
            },
            directory_moves: vec![(PARTITION, 1)],
        },
        Response::DescribeQuorum(QuorumStatus {
            leader: NodeId(1),
            term: 2,
            committed: 7,
            members,
        }),
        Response::CreateTopics(vec![Ok(created), Err(refusal())]),
        Response::DeleteTopics(vec![Ok(deleted), Err(refusal())]),
        Response::AlterIsr(vec![Ok(()), Err(error)]),
        Response::AllocateProducerIds(1000..2000),
        Response::Outcomes(vec![Ok(()), Err(refusal())]),
    ]
}

fn load_report() -> LoadReport {
    let load = Load { bytes: 1, write_rate: 2, read_rate: 3 };
    LoadReport {
        directories: vec![DirectorySpace { path: "/data".into(), total_bytes: 9, free_bytes: 4 }],
        replicas: vec![ReplicaLoad { partition: PARTITION, lane: Lane(5), directory: 1, load }],
        is_moving_replicas: true,
    }
}
