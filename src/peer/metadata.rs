//! Metadata to and from `schemas/metadata.fbs`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use flatbuffers::{ForwardsUOffset, Vector, WIPOffset};
use uuid::Uuid;

use super::flat::{self, Builder, Malformed, tables};
use super::generated::metadata_generated as fb;
use super::grants;
use crate::config::Overrides;
use crate::ids::{
    BrokerEpoch, ClusterId, DirectoryId, Lane, LeaderEpoch, NodeId, PartitionEpoch, TopicId,
};
use crate::metadata::{
    AbsentCopy, AutomaticMove, Broker, BrokerDisks, BrokerStatus, ControllerAddress, Delta,
    Endpoint, FeatureLevel, History, MoveReason, Partition, Reassignment, Recovery, Term, TooOld,
    Topic,
};

/// Bounds a decoded broker's shard count. It is more cores than Linux supports.
const SHARD_COUNT_MAX: u32 = 8192;

pub fn encode_delta(delta: &Delta) -> Bytes {
    flat::write(|b| {
        let removed = delta.removed_topics.iter().map(|id| write_uuid(id.0));
        let args = fb::DeltaArgs {
            base_version: delta.base_version,
            version: delta.version,
            cluster_id: Some(&write_uuid(delta.cluster_id.0)),
            feature_level: delta.feature_level.0,
            next_producer_id: delta.next_producer_id,
            brokers: Some(tables(b, &delta.brokers, |b, broker| write_broker(b, broker))),
            controllers: delta
                .controllers
                .as_ref()
                .map(|controllers| tables(b, controllers, write_controller)),
            grants: (!delta.grants.is_empty()).then(|| grants::write_changes(b, &delta.grants)),
            history: delta.history.as_ref().map(|history| write_history(b, history)),
            stored_versions: delta
                .stored_versions
                .as_ref()
                .map(|all| write_stored_versions(b, all)),
            removed_brokers: Some(write_nodes(b, &delta.removed_brokers)),
            removed_topics: Some(b.create_vector_from_iter(removed)),
            topics: Some(tables(b, &delta.topics, |b, topic| write_topic(b, topic))),
            partitions: Some(tables(b, &delta.partitions, |b, (topic, changed)| {
                let args = fb::ChangedPartitionsArgs {
                    topic: Some(&write_uuid(topic.0)),
                    partitions: Some(tables(b, changed, |b, (i, p)| write_partition(b, *i, p))),
                };
                fb::ChangedPartitions::create(b, &args)
            })),
            group_configs: (!delta.group_configs.is_empty()).then(|| {
                tables(b, &delta.group_configs, |b, (group, configs)| {
                    let (group, configs) =
                        (Some(b.create_string(group)), Some(write_settings(b, configs)));
                    fb::GroupConfigs::create(b, &fb::GroupConfigsArgs { group, configs })
                })
            }),
            broker_configs: delta.broker_configs.as_ref().map(|all| {
                tables(b, all.iter(), |b, (node, configs)| {
                    let (broker, configs) =
                        (node.map(|node| node.0), Some(write_settings(b, configs)));
                    fb::BrokerConfigs::create(b, &fb::BrokerConfigsArgs { broker, configs })
                })
            }),
        };
        fb::Delta::create(b, &args)
    })
}

pub fn decode_delta(bytes: &[u8]) -> Result<Delta, Malformed> {
    let delta = flat::read::<fb::Delta>(bytes)?;
    let feature_level = FeatureLevel(delta.feature_level());
    // A newer level may have fields that this release would silently drop.
    TooOld::check(feature_level, FeatureLevel::LATEST)?;
    let brokers = delta.brokers().iter().map(|broker| read_broker(broker).map(Arc::new));
    let changed = |topic: fb::ChangedPartitions| {
        let partitions = topic.partitions().iter().map(|p| (p.index(), read_partition(p)));
        (TopicId(read_uuid(topic.topic())), partitions.collect())
    };
    Ok(Delta {
        base_version: delta.base_version(),
        version: delta.version(),
        cluster_id: ClusterId(read_uuid(delta.cluster_id())),
        feature_level,
        next_producer_id: delta.next_producer_id(),
        brokers: brokers.collect::<Result<_, _>>()?,
        controllers: delta
            .controllers()
            .map(|controllers| controllers.iter().map(read_controller).collect()),
        grants: delta.grants().map(grants::read_changes).transpose()?.unwrap_or_default(),
        history: delta.history().map(|history| Arc::new(read_history(history))),
        stored_versions: delta.stored_versions().map(read_stored_versions),
        removed_brokers: delta.removed_brokers().map(read_nodes).unwrap_or_default(),
        broker_configs: delta.broker_configs().map(|all| {
            let each = all.iter().map(|c| (c.broker().map(NodeId), read_settings(c.configs())));
            Arc::new(each.collect())
        }),
        group_configs: (delta.group_configs().into_iter().flatten())
            .map(|it| (it.group().into(), read_settings(it.configs()).into()))
            .collect(),
        removed_topics: delta.removed_topics().iter().map(|id| TopicId(read_uuid(id))).collect(),
        topics: delta.topics().iter().map(|topic| Arc::new(read_topic(topic))).collect(),
        partitions: delta.partitions().iter().map(changed).collect(),
    })
}

/// The feature level of an encoded delta.
pub fn delta_level(bytes: &[u8]) -> Result<FeatureLevel, Malformed> {
    Ok(FeatureLevel(flat::read::<fb::Delta>(bytes)?.feature_level()))
}

/// The version of an encoded delta, read without decoding the rest.
pub fn delta_version(bytes: &[u8]) -> Result<u64, Malformed> {
    flat::read::<fb::Delta>(bytes).map(|delta| delta.version())
}

/// The brokers' stored versions in an encoded delta, read without decoding the rest.
pub fn delta_stored_versions(bytes: &[u8]) -> Result<Option<BTreeMap<NodeId, u64>>, Malformed> {
    Ok(flat::read::<fb::Delta>(bytes)?.stored_versions().map(read_stored_versions))
}

flat::stored_versions_codec!();

fn write_history(b: &mut Builder, history: &History) -> WIPOffset<fb::History<'static>> {
    let terms = history.terms.iter().map(|term| fb::Term::new(term.id, term.base_version));
    let terms = Some(b.create_vector_from_iter(terms));
    let recovery = history.recovery.map(|it| fb::Recovery::new(it.version, it.leader_epoch.0));
    fb::History::create(b, &fb::HistoryArgs { terms, recovery: recovery.as_ref() })
}

fn read_history(history: fb::History) -> History {
    let term = |it: &fb::Term| Term { id: it.id(), base_version: it.base_version() };
    let recovery = |it: &fb::Recovery| Recovery {
        version: it.version(),
        leader_epoch: LeaderEpoch(it.leader_epoch()),
    };
    History {
        terms: history.terms().iter().map(term).collect(),
        recovery: history.recovery().map(recovery),
    }
}

pub(super) fn encode_broker(broker: &Broker) -> Bytes {
    flat::write(|b| write_broker(b, broker))
}

pub(super) fn decode_broker(bytes: &[u8]) -> Result<Broker, Malformed> {
    read_broker(flat::read::<fb::Broker>(bytes)?)
}

pub fn encode_controller(advertised: &ControllerAddress) -> Bytes {
    flat::write(|b| write_controller(b, advertised))
}

pub fn decode_controller(bytes: &[u8]) -> Result<ControllerAddress, Malformed> {
    flat::read::<fb::ControllerAddress>(bytes).map(read_controller)
}

pub(super) fn encode_controllers(controllers: &[ControllerAddress]) -> Bytes {
    flat::write(|b| {
        let controllers = Some(tables(b, controllers, write_controller));
        fb::Controllers::create(b, &fb::ControllersArgs { controllers })
    })
}

pub(super) fn decode_controllers(bytes: &[u8]) -> Result<Vec<ControllerAddress>, Malformed> {
    Ok(flat::read::<fb::Controllers>(bytes)?.controllers().iter().map(read_controller).collect())
}

fn write_controller(
    b: &mut Builder,
    advertised: &ControllerAddress,
) -> WIPOffset<fb::ControllerAddress<'static>> {
    let directory = Some(&write_uuid(advertised.directory.0));
    let endpoint = Some(write_endpoint(b, &advertised.endpoint));
    fb::ControllerAddress::create(
        b,
        &fb::ControllerAddressArgs { node: advertised.node.0, directory, endpoint },
    )
}

fn read_controller(advertised: fb::ControllerAddress) -> ControllerAddress {
    let directory = DirectoryId(read_uuid(advertised.directory()));
    ControllerAddress {
        node: NodeId(advertised.node()),
        directory,
        endpoint: read_endpoint(advertised.endpoint()),
    }
}

fn write_endpoint(b: &mut Builder, endpoint: &Endpoint) -> WIPOffset<fb::Endpoint<'static>> {
    let args = fb::EndpointArgs {
        listener: Some(b.create_string(&endpoint.listener)),
        host: Some(b.create_string(&endpoint.host)),
        port: endpoint.port,
    };
    fb::Endpoint::create(b, &args)
}

fn read_endpoint(endpoint: fb::Endpoint) -> Endpoint {
    let (listener, host) = (endpoint.listener().to_owned(), endpoint.host().to_owned());
    Endpoint { listener, host, port: endpoint.port() }
}

fn write_uuid(id: Uuid) -> fb::Uuid {
    let (high, low) = id.as_u64_pair();
    fb::Uuid::new(high, low)
}

fn read_uuid(id: &fb::Uuid) -> Uuid {
    Uuid::from_u64_pair(id.high(), id.low())
}

pub(super) fn write_nodes(b: &mut Builder, nodes: &[NodeId]) -> WIPOffset<Vector<'static, i32>> {
    b.create_vector_from_iter(nodes.iter().map(|node| node.0))
}

pub(super) fn read_nodes(nodes: Vector<i32>) -> Vec<NodeId> {
    nodes.iter().map(NodeId).collect()
}

fn write_disks(
    b: &mut Builder,
    disks: &[DirectoryId],
) -> Option<WIPOffset<Vector<'static, fb::Uuid>>> {
    (!disks.is_empty()).then(|| b.create_vector_from_iter(disks.iter().map(|it| write_uuid(it.0))))
}

fn read_disks(disks: Option<Vector<fb::Uuid>>) -> Vec<DirectoryId> {
    disks.into_iter().flatten().map(|id| DirectoryId(read_uuid(id))).collect()
}

fn write_broker(b: &mut Builder, broker: &Broker) -> WIPOffset<fb::Broker<'static>> {
    let args = fb::BrokerArgs {
        id: broker.id.0,
        epoch: broker.epoch.0,
        incarnation: broker.incarnation,
        applied_version: broker.applied_version,
        registered_disks: write_disks(b, &broker.disks.registered),
        failed_disks: write_disks(b, &broker.disks.failed),
        directory: Some(&write_uuid(broker.directory.0)),
        status: match broker.status {
            BrokerStatus::Fenced => fb::BrokerStatus::Fenced,
            BrokerStatus::Active => fb::BrokerStatus::Active,
            BrokerStatus::ShuttingDown => fb::BrokerStatus::ShuttingDown,
        },
        rack: broker.rack.as_ref().map(|rack| b.create_string(rack)),
        shard_count: broker.shard_count,
        endpoints: Some(tables(b, &broker.endpoints, write_endpoint)),
    };
    fb::Broker::create(b, &args)
}

fn read_broker(broker: fb::Broker) -> Result<Broker, Malformed> {
    Ok(Broker {
        id: NodeId(broker.id()),
        epoch: BrokerEpoch(broker.epoch()),
        incarnation: broker.incarnation(),
        applied_version: broker.applied_version(),
        disks: BrokerDisks {
            registered: read_disks(broker.registered_disks()),
            failed: read_disks(broker.failed_disks()),
        },
        directory: DirectoryId(read_uuid(broker.directory())),
        status: match broker.status() {
            fb::BrokerStatus::Fenced => BrokerStatus::Fenced,
            fb::BrokerStatus::Active => BrokerStatus::Active,
            fb::BrokerStatus::ShuttingDown => BrokerStatus::ShuttingDown,
            _ => return Err(Malformed::Value("broker status")),
        },
        rack: broker.rack().map(str::to_owned),
        shard_count: match broker.shard_count() {
            count @ 1..=SHARD_COUNT_MAX => count,
            _ => return Err(Malformed::Value("shard count")),
        },
        endpoints: broker.endpoints().iter().map(read_endpoint).collect(),
    })
}

type Settings<'a> = Vector<'a, ForwardsUOffset<fb::Setting<'a>>>;

fn write_settings(b: &mut Builder, settings: &Overrides) -> WIPOffset<Settings<'static>> {
    tables(b, settings, |b, (key, value)| {
        let (key, value) = (Some(b.create_string(key)), Some(b.create_string(value)));
        fb::Setting::create(b, &fb::SettingArgs { key, value })
    })
}

fn read_settings(settings: Settings) -> Overrides {
    settings.iter().map(|setting| (setting.key().into(), setting.value().into())).collect()
}

fn write_topic(b: &mut Builder, topic: &Topic) -> WIPOffset<fb::Topic<'static>> {
    let partitions = (0..).zip(&topic.partitions);
    let args = fb::TopicArgs {
        id: Some(&write_uuid(topic.id.0)),
        name: Some(b.create_string(&topic.name)),
        created_version: topic.created_version,
        follows_brokers: topic.follows_brokers,
        configs: Some(write_settings(b, &topic.configs)),
        partitions: Some(tables(b, partitions, |b, (index, p)| write_partition(b, index, p))),
    };
    fb::Topic::create(b, &args)
}

fn read_topic(topic: fb::Topic) -> Topic {
    Topic {
        id: TopicId(read_uuid(topic.id())),
        name: topic.name().into(),
        created_version: topic.created_version(),
        follows_brokers: topic.follows_brokers(),
        configs: read_settings(topic.configs()),
        partitions: topic.partitions().iter().map(read_partition).collect(),
    }
}

fn write_partition(
    b: &mut Builder,
    index: i32,
    partition: &Partition,
) -> WIPOffset<fb::Partition<'static>> {
    let args = fb::PartitionArgs {
        index,
        lane: partition.lane.0,
        next_lane: partition.next_lane.map(|lane| lane.0),
        replicas: Some(write_nodes(b, &partition.replicas)),
        leader: partition.leader.map(|node| node.0),
        successor: partition.successor.map(|node| node.0),
        leader_epoch: partition.leader_epoch.0,
        epoch: partition.epoch.0,
        isr: Some(write_nodes(b, &partition.isr)),
        eligible: Some(write_nodes(b, &partition.eligible)),
        absent: (!partition.absent.is_empty()).then(|| {
            b.create_vector_from_iter(partition.absent.iter().map(|copy| {
                let AbsentCopy { node, directory, versions } = copy;
                fb::AbsentCopy::new(&write_uuid(directory.0), versions.start, versions.end, node.0)
            }))
        }),
        offline: (!partition.offline.is_empty()).then(|| {
            let replicas = partition.offline.iter();
            b.create_vector_from_iter(
                replicas.map(|(node, disk)| fb::OfflineReplica::new(&write_uuid(disk.0), node.0)),
            )
        }),
        unclean_epoch: partition.unclean_epoch.0,
        min_isr: partition.min_isr,
        reassignment: partition.reassignment.as_ref().map(|moving| {
            let original = Some(write_nodes(b, &moving.original));
            let target = Some(write_nodes(b, &moving.target));
            let reason = moving.automatic.map(|it| it.reason as u8);
            let write_allowance = moving.automatic.map_or(0, |it| it.write_allowance);
            let args = fb::ReassignmentArgs { original, target, reason, write_allowance };
            fb::Reassignment::create(b, &args)
        }),
    };
    fb::Partition::create(b, &args)
}

fn read_absent_copy(copy: &fb::AbsentCopy) -> AbsentCopy {
    let (node, directory) = (NodeId(copy.node()), DirectoryId(read_uuid(copy.directory())));
    AbsentCopy { node, directory, versions: copy.from()..copy.until() }
}

fn read_partition(partition: fb::Partition) -> Partition {
    Partition {
        lane: Lane(partition.lane()),
        next_lane: partition.next_lane().map(Lane),
        replicas: read_nodes(partition.replicas()),
        leader: partition.leader().map(NodeId),
        successor: partition.successor().map(NodeId),
        leader_epoch: LeaderEpoch(partition.leader_epoch()),
        epoch: PartitionEpoch(partition.epoch()),
        isr: read_nodes(partition.isr()),
        eligible: read_nodes(partition.eligible()),
        absent: partition.absent().into_iter().flatten().map(read_absent_copy).collect(),
        offline: (partition.offline().into_iter().flatten())
            .map(|it| (NodeId(it.node()), DirectoryId(read_uuid(it.directory()))))
            .collect(),
        unclean_epoch: LeaderEpoch(partition.unclean_epoch()),
        min_isr: partition.min_isr(),
        reassignment: partition.reassignment().map(|moving| {
            let (original, target) = (read_nodes(moving.original()), read_nodes(moving.target()));
            let (reason, write_allowance) = (moving.reason(), moving.write_allowance());
            let reason = reason.and_then(MoveReason::from_number);
            let automatic = reason.map(|reason| AutomaticMove { reason, write_allowance });
            Box::new(Reassignment { original, target, automatic })
        }),
    }
}
