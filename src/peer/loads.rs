//! The part of `schemas/control.fbs` that carries a broker's load, and the balancer's answer.

use super::control::{Body, read_partition_id, write_partition_id};
use super::flat::{Builder, body, tables};
use super::generated::control_generated as fb;
use crate::ids::{BrokerEpoch, Lane, NodeId, PartitionId};
use crate::metadata::{
    BalancerStatus, DirectorySpace, Load, LoadReport, MoveReason, ReplicaLoad, Request, Response,
};

pub(super) fn write_report(
    b: &mut Builder,
    (broker, epoch): (NodeId, BrokerEpoch),
    report: &LoadReport,
) -> Body {
    let directories = tables(b, &report.directories, |b, it| {
        let (total_bytes, free_bytes) = (it.total_bytes, it.free_bytes);
        let path = Some(b.create_string(&it.path));
        fb::DirectorySpace::create(b, &fb::DirectorySpaceArgs { path, total_bytes, free_bytes })
    });
    let replicas = report.replicas.iter().map(|it| {
        let (id, Load { bytes, write_rate, read_rate }) =
            (write_partition_id(it.partition), it.load);
        fb::ReplicaLoad::new(&id, bytes, write_rate, read_rate, it.lane.0, it.directory)
    });
    let args = fb::ReportLoadArgs {
        broker: broker.0,
        broker_epoch: epoch.0,
        directories: Some(directories),
        replicas: Some(b.create_vector_from_iter(replicas)),
        is_moving_replicas: report.is_moving_replicas,
    };
    body!(b, ReportLoad(args))
}

pub(super) fn read_report(m: fb::ReportLoad) -> Request {
    let directories = m.directories().iter().map(|it| DirectorySpace {
        path: it.path().to_owned(),
        total_bytes: it.total_bytes(),
        free_bytes: it.free_bytes(),
    });
    let replicas = m.replicas().iter().map(|it| ReplicaLoad {
        partition: read_partition_id(it.partition()),
        lane: Lane(it.lane()),
        directory: it.directory(),
        load: Load { bytes: it.bytes(), write_rate: it.write_rate(), read_rate: it.read_rate() },
    });
    let report = LoadReport {
        directories: directories.collect(),
        replicas: replicas.collect(),
        is_moving_replicas: m.is_moving_replicas(),
    };
    let (broker, broker_epoch) = (NodeId(m.broker()), BrokerEpoch(m.broker_epoch()));
    Request::ReportLoad { broker, broker_epoch, report }
}

pub(super) fn write_answer(
    b: &mut Builder,
    status: &BalancerStatus,
    directory_moves: &[(PartitionId, u16)],
) -> Body {
    let moves = directory_moves.iter();
    let moves = moves.map(|&(id, to)| fb::DirectoryMove::new(&write_partition_id(id), to));
    let begun =
        status.begun.iter().map(|(&reason, &count)| fb::MoveCount::new(count, reason as u8));
    let args = fb::ReportLoadAnswerArgs {
        directory_moves: Some(b.create_vector_from_iter(moves)),
        state: Some(b.create_string(&status.state)),
        moving: Some(tables(b, &status.moving, |b, line| b.create_string(line))),
        waiting: status.waiting,
        recent: Some(tables(b, &status.recent, |b, line| b.create_string(line))),
        begun: Some(b.create_vector_from_iter(begun)),
    };
    body!(b, ReportLoadAnswer(args))
}

pub(super) fn read_answer(m: fb::ReportLoadAnswer) -> Response {
    let count = |it: &fb::MoveCount| Some((MoveReason::from_number(it.reason())?, it.count()));
    let status = BalancerStatus {
        state: m.state().to_owned(),
        moving: m.moving().iter().map(str::to_owned).collect(),
        waiting: m.waiting(),
        recent: m.recent().iter().map(str::to_owned).collect(),
        begun: m.begun().iter().filter_map(count).collect(),
    };
    let moves = m.directory_moves().iter();
    let directory_moves = moves.map(|it| (read_partition_id(it.partition()), it.to())).collect();
    Response::ReportLoad { status, directory_moves }
}
