//! Measures each log's traffic. While the balancer is on, the first shard also reports the whole
//! broker's load to the controller, and does what the answer asks.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::moves::move_to_directory;
use crate::config::absolute_dir;
use crate::log::{LogKey, Store};
use crate::metadata::{DirectorySpace, Load, LoadReport, ReplicaLoad, Request, Response};
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::state::Shard;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn keep_measuring<R: Runtime>(shard: Rc<Shard<R>>) {
    let mut since = shard.runtime.now();
    loop {
        shard.runtime.sleep(shard.image().balancer(&shard.config).interval).await;
        let now = shard.runtime.now();
        let length = now - std::mem::replace(&mut since, now);
        shard.for_each_log(|store, key, _| store[key].traffic.end_period(length)).await;
        if shard.index == 0 {
            report(&shard).await;
        }
    }
}

async fn report<R: Runtime>(shard: &Rc<Shard<R>>) {
    let (image, broker) = (shard.image(), shard.config.node_id);
    if !image.balancer(&shard.config).is_enabled || !image.is_active(broker) {
        shard.balancer_status.take();
        return;
    }
    let (broker_epoch, report) = (image.brokers[&broker].epoch, load_report(shard).await);
    let request = Request::ReportLoad { broker, broker_epoch, report };
    let answer = shard.ask_controller(request, ANSWER_TIMEOUT).await;
    let Ok(Response::ReportLoad { status, directory_moves }) = answer else {
        shard.balancer_status.take();
        return;
    };
    shard.balancer_status.replace(Some(status));
    let rate = shard.image().balancer(&shard.config).throttle_bytes_per_second;
    for (id, root) in directory_moves.into_iter().map(|(id, root)| (id, usize::from(root))) {
        // The next report shows what has not moved, and a later plan tries again.
        if shard.storage.disks().roots().contains(&root) {
            let _ = move_to_directory(shard, id, root, Some(rate));
        }
    }
}

/// The load of the whole broker.
pub async fn load_report<R: Runtime>(shard: &Rc<Shard<R>>) -> LoadReport {
    let shares = join_all((0..shard.shard_count()).map(|at| shard.call(at, replica_loads))).await;
    let disks = shard.storage.disks();
    let directories = disks.roots().map(|root| {
        let path = disks.path(root);
        let volume = disks.is_online(root).then(|| shard.runtime.volume_bytes(path).ok());
        let (total_bytes, free_bytes) = volume.flatten().unwrap_or_default();
        DirectorySpace { path: absolute_dir(path).display().to_string(), total_bytes, free_bytes }
    });
    LoadReport {
        directories: directories.collect(),
        replicas: shares.concat(),
        is_moving_replicas: !shard.storage.destinations().all().is_empty(),
    }
}

async fn replica_loads<R: Runtime>(shard: Rc<Shard<R>>) -> Vec<ReplicaLoad> {
    let (image, mut loads) = (shard.image(), Vec::new());
    let add = |store: &mut Store, key: LogKey, _| {
        let log = &store[key];
        let load = Load {
            bytes: log.size_bytes(),
            write_rate: log.traffic.written.per_second(),
            read_rate: log.traffic.read.per_second(),
        };
        if load != Load::default()
            && let Some(partition) = shard.replicas().get(key).map(|replica| replica.id)
            && let Some(lane) = image.partition(partition).map(|it| it.lane)
        {
            loads.push(ReplicaLoad { partition, lane, directory: log.root() as u16, load });
        }
    };
    shard.for_each_log(add).await;
    loads
}
