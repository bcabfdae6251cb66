//! The requests of `schemas/control.fbs` that change settings, or add or move partitions.

use flatbuffers::WIPOffset;

use super::control::{read_partition_id, write_partition_id};
use super::flat::{Builder, tables};
use super::generated::control_generated as fb;
use super::metadata::{read_nodes, write_nodes};
use crate::config::{Edit, Operation};
use crate::ids::NodeId;
use crate::metadata::{ConfigChange, ConfigTarget, NewPartitions, NewReassignment};

pub(super) fn write_config_change(
    b: &mut Builder,
    change: &ConfigChange,
) -> WIPOffset<fb::ConfigChange<'static>> {
    let (topic, broker, group) = match &change.target {
        ConfigTarget::Topic(name) => (Some(b.create_string(name)), None, None),
        ConfigTarget::Brokers(node) => (None, node.map(|node| node.0), None),
        ConfigTarget::Group(name) => (None, None, Some(b.create_string(name))),
    };
    let edits = Some(tables(b, &change.edits, |b, edit| {
        let (key, value) = (Some(b.create_string(&edit.key)), Some(b.create_string(&edit.value)));
        fb::Edit::create(b, &fb::EditArgs { key, operation: edit.operation as i8, value })
    }));
    let args =
        fb::ConfigChangeArgs { topic, broker, replaces_all: change.replaces_all, edits, group };
    fb::ConfigChange::create(b, &args)
}

pub(super) fn read_config_change(change: fb::ConfigChange) -> Option<ConfigChange> {
    let edit = |edit: fb::Edit| {
        let operation = Operation::from_wire(edit.operation())?;
        Some(Edit { key: edit.key().to_owned(), operation, value: edit.value().to_owned() })
    };
    Some(ConfigChange {
        target: match (change.topic(), change.group()) {
            (Some(name), _) => ConfigTarget::Topic(name.to_owned()),
            (None, Some(name)) => ConfigTarget::Group(name.to_owned()),
            (None, None) => ConfigTarget::Brokers(change.broker().map(NodeId)),
        },
        replaces_all: change.replaces_all(),
        edits: change.edits().iter().map(edit).collect::<Option<_>>()?,
    })
}

pub(super) fn write_growth(
    b: &mut Builder,
    growth: &NewPartitions,
) -> WIPOffset<fb::NewPartitions<'static>> {
    let topic = Some(b.create_string(&growth.topic));
    let assignment = growth.assignment.as_ref().map(|assignment| {
        tables(b, assignment, |b, nodes| {
            let nodes = Some(write_nodes(b, nodes));
            fb::Replicas::create(b, &fb::ReplicasArgs { nodes })
        })
    });
    fb::NewPartitions::create(b, &fb::NewPartitionsArgs { topic, count: growth.count, assignment })
}

pub(super) fn read_growth(growth: fb::NewPartitions) -> NewPartitions {
    NewPartitions {
        topic: growth.topic().to_owned(),
        count: growth.count(),
        assignment: (growth.assignment())
            .map(|lists| lists.iter().map(|list| read_nodes(list.nodes())).collect()),
    }
}

pub(super) fn write_relocation(
    b: &mut Builder,
    relocation: &NewReassignment,
) -> WIPOffset<fb::NewReassignment<'static>> {
    let partition = Some(&write_partition_id(relocation.partition));
    let target = relocation.target.as_ref().map(|nodes| write_nodes(b, nodes));
    fb::NewReassignment::create(b, &fb::NewReassignmentArgs { partition, target })
}

pub(super) fn read_relocation(relocation: fb::NewReassignment) -> NewReassignment {
    let partition = read_partition_id(relocation.partition());
    NewReassignment { partition, target: relocation.target().map(read_nodes) }
}
