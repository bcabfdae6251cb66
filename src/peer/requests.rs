//! The part of `schemas/control.fbs` that carries a [`Request`] or a [`Response`].

use flatbuffers::WIPOffset;
use kafka_protocol::ResponseError;

use super::changes::{
    read_config_change, read_growth, read_relocation, write_config_change, write_growth,
    write_relocation,
};
use super::control::{Body, read_partition_id, read_uuid, write_partition_id, write_uuid};
use super::flat::{Builder, body, tables};
use super::generated::control_generated as fb;
use super::metadata::{read_nodes, write_nodes};
use super::quorum::{read_status, write_status};
use super::{grants, loads};
use crate::ids::{BrokerEpoch, DirectoryId, Lane, LeaderEpoch, NodeId, PartitionEpoch, TopicId};
use crate::metadata::{
    CreatedTopic, DeletedTopic, DiskFailure, Election, IsrProposal, Layout, LogEnd, NewTopic,
    Refusal, Request, Response, TopicRef, VoterChange, WithdrawalCause,
};

pub(super) fn write_request(b: &mut Builder, request: &Request) -> Body {
    match request {
        Request::CreateTopics { topics, validate_only } => {
            let topics = Some(tables(b, topics, write_new_topic));
            body!(b, CreateTopics(fb::CreateTopicsArgs { topics, validate_only: *validate_only }))
        }
        Request::DeleteTopics(topics) => {
            let topics = Some(tables(b, topics, write_topic_ref));
            body!(b, DeleteTopics(fb::DeleteTopicsArgs { topics }))
        }
        Request::AlterIsr { leader, broker_epoch, proposals } => {
            let (leader, broker_epoch) = (leader.0, broker_epoch.0);
            let proposals = Some(tables(b, proposals, write_proposal));
            body!(b, AlterIsr(fb::AlterIsrArgs { leader, broker_epoch, proposals }))
        }
        &Request::AlterConfigs { ref changes, validate_only } => {
            let changes = Some(tables(b, changes, write_config_change));
            body!(b, AlterConfigs(fb::AlterConfigsArgs { changes, validate_only }))
        }
        &Request::CreatePartitions { ref topics, validate_only } => {
            let topics = Some(tables(b, topics, write_growth));
            body!(b, CreatePartitions(fb::CreatePartitionsArgs { topics, validate_only }))
        }
        Request::ReportLogEnds { replica, broker_epoch, logs } => {
            let (replica, broker_epoch) = (replica.0, broker_epoch.0);
            let high_watermarks = logs.iter().map(|log| log.high_watermark);
            let high_watermarks = Some(b.create_vector_from_iter(high_watermarks));
            let logs = Some(b.create_vector_from_iter(logs.iter().map(write_log_end)));
            let args = fb::ReportLogEndsArgs { replica, broker_epoch, logs, high_watermarks };
            body!(b, ReportLogEnds(args))
        }
        Request::ReportDiskFailure(DiskFailure { node, broker_epoch, disk, partitions }) => {
            let partitions = partitions.iter().copied().map(write_partition_id);
            let args = fb::ReportDiskFailureArgs {
                node: node.0,
                broker_epoch: broker_epoch.0,
                disk: Some(&write_uuid(disk.0)),
                partitions: Some(b.create_vector_from_iter(partitions)),
            };
            body!(b, ReportDiskFailure(args))
        }
        Request::ElectLeaders { election, partitions } => {
            let ids = partitions.iter().copied().map(write_partition_id);
            let (is_unclean, partitions) =
                (*election == Election::Unclean, Some(b.create_vector_from_iter(ids)));
            body!(b, ElectLeaders(fb::ElectLeadersArgs { is_unclean, partitions }))
        }
        &Request::Reassign { ref partitions, may_change_factor } => {
            let partitions = Some(tables(b, partitions, write_relocation));
            body!(b, Reassign(fb::ReassignArgs { partitions, may_change_factor }))
        }
        Request::ChangeLanes(lanes) => {
            let each =
                lanes.iter().map(|&(id, to)| fb::NewLane::new(&write_partition_id(id), to.0));
            let lanes = Some(b.create_vector_from_iter(each));
            body!(b, ChangeLanes(fb::ChangeLanesArgs { lanes }))
        }
        Request::EndLeaderEpochs(epochs) => {
            let each = epochs.iter().map(|&(id, epoch)| (write_partition_id(id), epoch.0));
            let each = each.map(|(id, epoch)| fb::PartitionInEpoch::new(&id, epoch));
            let epochs = Some(b.create_vector_from_iter(each));
            body!(b, EndLeaderEpochs(fb::EndLeaderEpochsArgs { epochs }))
        }
        Request::ReportLoad { broker, broker_epoch, report } => {
            loads::write_report(b, (*broker, *broker_epoch), report)
        }
        Request::DescribeQuorum => body!(b, DescribeQuorum(fb::DescribeQuorumArgs {})),
        &Request::ChangeVoter(VoterChange { node, directory, adds }) => {
            let directory = Some(&write_uuid(directory.0));
            body!(b, ChangeVoter(fb::ChangeVoterArgs { node: node.0, directory, adds }))
        }
        Request::ChangeGrants(changes) => {
            let changes = Some(grants::write_lists(b, changes));
            body!(b, ChangeGrants(fb::ChangeGrantsArgs { changes }))
        }
        Request::UnregisterBroker(node) => {
            body!(b, UnregisterBroker(fb::UnregisterBrokerArgs { node: node.0 }))
        }
        Request::AllocateProducerIds => {
            body!(b, AllocateProducerIds(fb::AllocateProducerIdsArgs {}))
        }
    }
}

pub(super) fn read_request(e: fb::Envelope) -> Option<Request> {
    if let Some(m) = e.body_as_create_topics() {
        let topics = m.topics().iter().map(read_new_topic).collect();
        Some(Request::CreateTopics { topics, validate_only: m.validate_only() })
    } else if let Some(m) = e.body_as_delete_topics() {
        m.topics().iter().map(read_topic_ref).collect::<Option<_>>().map(Request::DeleteTopics)
    } else if let Some(m) = e.body_as_alter_isr() {
        Some(Request::AlterIsr {
            leader: NodeId(m.leader()),
            broker_epoch: BrokerEpoch(m.broker_epoch()),
            proposals: m.proposals().iter().map(read_proposal).collect::<Option<_>>()?,
        })
    } else if let Some(m) = e.body_as_alter_configs() {
        let changes = m.changes().iter().map(read_config_change).collect::<Option<_>>()?;
        Some(Request::AlterConfigs { changes, validate_only: m.validate_only() })
    } else if let Some(m) = e.body_as_create_partitions() {
        let topics = m.topics().iter().map(read_growth).collect();
        Some(Request::CreatePartitions { topics, validate_only: m.validate_only() })
    } else if let Some(m) = e.body_as_report_log_ends() {
        let high_watermarks = m.high_watermarks().into_iter().flatten().chain(std::iter::repeat(0));
        Some(Request::ReportLogEnds {
            replica: NodeId(m.replica()),
            broker_epoch: BrokerEpoch(m.broker_epoch()),
            logs: m.logs().iter().zip(high_watermarks).map(read_log_end).collect(),
        })
    } else if let Some(m) = e.body_as_report_disk_failure() {
        Some(Request::ReportDiskFailure(DiskFailure {
            node: NodeId(m.node()),
            broker_epoch: BrokerEpoch(m.broker_epoch()),
            disk: DirectoryId(read_uuid(m.disk())),
            partitions: m.partitions().iter().map(read_partition_id).collect(),
        }))
    } else if let Some(m) = e.body_as_elect_leaders() {
        Some(Request::ElectLeaders {
            election: if m.is_unclean() { Election::Unclean } else { Election::Preferred },
            partitions: m.partitions().iter().map(read_partition_id).collect(),
        })
    } else if let Some(m) = e.body_as_reassign() {
        let partitions = m.partitions().iter().map(read_relocation).collect();
        Some(Request::Reassign { partitions, may_change_factor: m.may_change_factor() })
    } else if let Some(m) = e.body_as_change_lanes() {
        let read = |it: &fb::NewLane| (read_partition_id(it.partition()), Lane(it.lane()));
        Some(Request::ChangeLanes(m.lanes().iter().map(read).collect()))
    } else if let Some(m) = e.body_as_end_leader_epochs() {
        let read = |it: &fb::PartitionInEpoch| {
            (read_partition_id(it.partition()), LeaderEpoch(it.leader_epoch()))
        };
        Some(Request::EndLeaderEpochs(m.epochs().iter().map(read).collect()))
    } else if let Some(m) = e.body_as_report_load() {
        Some(loads::read_report(m))
    } else if e.body_as_describe_quorum().is_some() {
        Some(Request::DescribeQuorum)
    } else if let Some(m) = e.body_as_change_voter() {
        let (node, directory) = (NodeId(m.node()), DirectoryId(read_uuid(m.directory())));
        Some(Request::ChangeVoter(VoterChange { node, directory, adds: m.adds() }))
    } else if let Some(m) = e.body_as_change_grants() {
        grants::read_lists(m.changes()).ok().map(Request::ChangeGrants)
    } else if let Some(m) = e.body_as_unregister_broker() {
        Some(Request::UnregisterBroker(NodeId(m.node())))
    } else {
        e.body_as_allocate_producer_ids().map(|_| Request::AllocateProducerIds)
    }
}

pub(super) fn write_response(b: &mut Builder, response: &Response) -> Body {
    match response {
        Response::CreateTopics(outcomes) => {
            let topics = Some(tables(b, outcomes, write_created));
            body!(b, CreateTopicsAnswer(fb::CreateTopicsAnswerArgs { topics }))
        }
        Response::DeleteTopics(outcomes) => {
            let topics = Some(tables(b, outcomes, write_deleted));
            body!(b, DeleteTopicsAnswer(fb::DeleteTopicsAnswerArgs { topics }))
        }
        Response::AlterIsr(outcomes) => {
            let codes = outcomes.iter().map(|outcome| outcome.err().map_or(0, |e| e.code()));
            let errors = Some(b.create_vector_from_iter(codes));
            body!(b, AlterIsrAnswer(fb::AlterIsrAnswerArgs { errors }))
        }
        Response::Outcomes(outcomes) => {
            let outcomes = Some(tables(b, outcomes, |b, outcome| match outcome {
                Ok(()) => fb::TopicOutcome::create(b, &Default::default()),
                Err(refusal) => write_refusal(b, refusal),
            }));
            body!(b, Outcomes(fb::OutcomesArgs { outcomes }))
        }
        Response::ReportLoad { status, directory_moves } => {
            loads::write_answer(b, status, directory_moves)
        }
        Response::DescribeQuorum(status) => write_status(b, status),
        Response::AllocateProducerIds(ids) => {
            let args = fb::AllocateProducerIdsAnswerArgs { start: ids.start, end: ids.end };
            body!(b, AllocateProducerIdsAnswer(args))
        }
    }
}

pub(super) fn read_response(e: fb::Envelope) -> Option<Response> {
    if let Some(m) = e.body_as_create_topics_answer() {
        let created = |outcome: fb::TopicOutcome| {
            let (partitions, replication_factor) =
                (outcome.partitions(), outcome.replication_factor());
            read_outcome(outcome).map(|id| CreatedTopic { id, partitions, replication_factor })
        };
        Some(Response::CreateTopics(m.topics().iter().map(created).collect()))
    } else if let Some(m) = e.body_as_delete_topics_answer() {
        let deleted = |outcome: fb::TopicOutcome| {
            let name = outcome.text().unwrap_or_default().to_owned();
            read_outcome(outcome).map(|id| DeletedTopic { id, name })
        };
        Some(Response::DeleteTopics(m.topics().iter().map(deleted).collect()))
    } else if let Some(m) = e.body_as_alter_isr_answer() {
        let outcome = |code| ResponseError::try_from_code(code).map_or(Ok(()), Err);
        Some(Response::AlterIsr(m.errors().iter().map(outcome).collect()))
    } else if let Some(m) = e.body_as_quorum_answer() {
        read_status(m).map(Response::DescribeQuorum)
    } else if let Some(m) = e.body_as_report_load_answer() {
        Some(loads::read_answer(m))
    } else if let Some(m) = e.body_as_outcomes() {
        Some(Response::Outcomes(m.outcomes().iter().map(|o| read_outcome(o).map(drop)).collect()))
    } else {
        let ids = e.body_as_allocate_producer_ids_answer()?;
        Some(Response::AllocateProducerIds(ids.start()..ids.end()))
    }
}

fn write_new_topic(b: &mut Builder, topic: &NewTopic) -> WIPOffset<fb::NewTopic<'static>> {
    let mut args = fb::NewTopicArgs {
        name: Some(b.create_string(&topic.name)),
        configs: Some(tables(b, &topic.configs, |b, (key, value)| {
            let (key, value) = (Some(b.create_string(key)), Some(b.create_string(value)));
            fb::Setting::create(b, &fb::SettingArgs { key, value })
        })),
        ..Default::default()
    };
    match &topic.layout {
        Layout::Spread { partitions, replication_factor } => {
            (args.partitions, args.replication_factor) = (*partitions, *replication_factor);
        }
        Layout::Assigned(assignment) => {
            args.assignment = Some(tables(b, assignment, |b, nodes| {
                let nodes = Some(write_nodes(b, nodes));
                fb::Replicas::create(b, &fb::ReplicasArgs { nodes })
            }));
        }
    }
    fb::NewTopic::create(b, &args)
}

fn read_new_topic(topic: fb::NewTopic) -> NewTopic {
    NewTopic {
        name: topic.name().to_owned(),
        layout: match topic.assignment() {
            Some(lists) => Layout::Assigned(lists.iter().map(|l| read_nodes(l.nodes())).collect()),
            None => Layout::Spread {
                partitions: topic.partitions(),
                replication_factor: topic.replication_factor(),
            },
        },
        configs: topic.configs().iter().map(|s| (s.key().into(), s.value().into())).collect(),
    }
}

fn write_topic_ref(b: &mut Builder, topic: &TopicRef) -> WIPOffset<fb::TopicRef<'static>> {
    let (name, id) = match topic {
        TopicRef::Name(name) => (Some(b.create_string(name)), None),
        TopicRef::Id(id) => (None, Some(write_uuid(id.0))),
    };
    fb::TopicRef::create(b, &fb::TopicRefArgs { name, id: id.as_ref() })
}

fn read_topic_ref(topic: fb::TopicRef) -> Option<TopicRef> {
    match topic.id() {
        Some(id) => Some(TopicRef::Id(TopicId(read_uuid(id)))),
        None => topic.name().map(|name| TopicRef::Name(name.to_owned())),
    }
}

fn write_proposal(b: &mut Builder, proposal: &IsrProposal) -> WIPOffset<fb::IsrProposal<'static>> {
    let isr = proposal.isr.iter().map(|(node, epoch)| fb::IsrMember::new(epoch.0, node.0));
    let (cause, successor) = match proposal.cause {
        WithdrawalCause::Damage => (fb::WithdrawalCause::Damage, None),
        WithdrawalCause::NoRoom { successor } => {
            (fb::WithdrawalCause::NoRoom, Some(fb::IsrMember::new(0, successor.0)))
        }
        WithdrawalCause::LacksCommitted => (fb::WithdrawalCause::LacksCommitted, None),
        WithdrawalCause::Shorter { successor, epoch } => {
            (fb::WithdrawalCause::Shorter, Some(fb::IsrMember::new(epoch.0, successor.0)))
        }
    };
    let args = fb::IsrProposalArgs {
        cause,
        successor: successor.as_ref(),
        partition: Some(&write_partition_id(proposal.partition)),
        leader_epoch: proposal.leader_epoch.0,
        partition_epoch: proposal.partition_epoch.0,
        isr: Some(b.create_vector_from_iter(isr)),
        hands_over: proposal.hands_over,
    };
    fb::IsrProposal::create(b, &args)
}

fn read_proposal(proposal: fb::IsrProposal) -> Option<IsrProposal> {
    let member = |m: &fb::IsrMember| (NodeId(m.node()), BrokerEpoch(m.broker_epoch()));
    let cause = match (proposal.cause(), proposal.successor().map(member)) {
        (fb::WithdrawalCause::Damage, _) => WithdrawalCause::Damage,
        (fb::WithdrawalCause::NoRoom, Some((successor, _))) => {
            WithdrawalCause::NoRoom { successor }
        }
        (fb::WithdrawalCause::LacksCommitted, _) => WithdrawalCause::LacksCommitted,
        (fb::WithdrawalCause::Shorter, Some((successor, epoch))) => {
            WithdrawalCause::Shorter { successor, epoch }
        }
        _ => return None,
    };
    Some(IsrProposal {
        cause,
        partition: read_partition_id(proposal.partition()),
        leader_epoch: LeaderEpoch(proposal.leader_epoch()),
        partition_epoch: PartitionEpoch(proposal.partition_epoch()),
        isr: proposal.isr().iter().map(member).collect(),
        hands_over: proposal.hands_over(),
    })
}

fn write_log_end(log: &LogEnd) -> fb::LogEnd {
    let last_epoch = log.last_epoch.map_or(-1, |epoch| epoch.0);
    fb::LogEnd::new(&write_partition_id(log.partition), log.end, log.leader_epoch.0, last_epoch)
}

fn read_log_end((log, high_watermark): (&fb::LogEnd, i64)) -> LogEnd {
    LogEnd {
        partition: read_partition_id(log.partition()),
        leader_epoch: LeaderEpoch(log.leader_epoch()),
        last_epoch: LeaderEpoch::from_wire(log.last_epoch()),
        end: log.end(),
        high_watermark,
    }
}

type Outcome = WIPOffset<fb::TopicOutcome<'static>>;

fn write_created(b: &mut Builder, outcome: &Result<CreatedTopic, Refusal>) -> Outcome {
    match outcome {
        Err(refusal) => write_refusal(b, refusal),
        &Ok(CreatedTopic { id, partitions, replication_factor }) => {
            let id = Some(&write_uuid(id.0));
            let args =
                fb::TopicOutcomeArgs { id, partitions, replication_factor, ..Default::default() };
            fb::TopicOutcome::create(b, &args)
        }
    }
}

fn write_deleted(b: &mut Builder, outcome: &Result<DeletedTopic, Refusal>) -> Outcome {
    match outcome {
        Err(refusal) => write_refusal(b, refusal),
        Ok(topic) => {
            let (id, text) = (Some(&write_uuid(topic.id.0)), Some(b.create_string(&topic.name)));
            fb::TopicOutcome::create(b, &fb::TopicOutcomeArgs { id, text, ..Default::default() })
        }
    }
}

fn write_refusal(b: &mut Builder, refusal: &Refusal) -> Outcome {
    let (error, text) = (refusal.error.code(), Some(b.create_string(&refusal.message)));
    fb::TopicOutcome::create(b, &fb::TopicOutcomeArgs { error, text, ..Default::default() })
}

fn read_outcome(outcome: fb::TopicOutcome) -> Result<TopicId, Refusal> {
    match ResponseError::try_from_code(outcome.error()) {
        Some(error) => Err(Refusal { error, message: outcome.text().unwrap_or_default().into() }),
        None => Ok(TopicId(outcome.id().map(read_uuid).unwrap_or_default())),
    }
}
