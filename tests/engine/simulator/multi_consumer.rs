//! A consumer of all the partitions that one broker leads, with one fetch for all of them.
//!
//! It starts each partition at its beginning, or at an offset that it looks up by time.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use corelane::ids::{NodeId, Offset, PartitionId, TopicId};
use corelane::wire::batch::batches;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::FetchResponse;

use super::consumer::{Fetch, Fetched, Position, check_read_refusal};
use super::counts::Event;
use super::world::World;
use crate::sim::{Client, ensure, fetch_request, list_offsets_request};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

type Fetches = BTreeMap<PartitionId, Fetch>;

/// The limits of a fetch, for all its records and for those of each partition.
#[derive(Clone, Copy)]
struct Limits {
    bytes: usize,
    partition_bytes: usize,
}

/// Ends once it has read some broker's partitions to their ends, after the faults.
pub async fn run(world: Rc<World>) {
    while read_from(&world, world.among(&world.nodes)).await.is_none() {
        world.sleep(10..400).await;
    }
}

async fn read_from(world: &Rc<World>, node: NodeId) -> Option<()> {
    let mut client = Client::connect(&world.tcp, node).await?;
    let (mut fetches, read_committed) = (Fetches::new(), world.one_in(2));
    for id in world.led_by(node) {
        let found = if world.one_in(2) { look_up(world, &mut client, node, id).await? } else { 0 };
        let state = world.history(id).state(node);
        let from = Position::at(found.max(state.start));
        fetches.insert(id, Fetch { id, node, leader_epoch: state.epoch, from, read_committed });
    }
    let sizes = [if world.faults_are_over.get() { 8000 } else { 1 }, 2000, 1 << 20];
    let limits = Limits { bytes: world.among(&sizes), partition_bytes: world.among(&sizes) };
    let (mut session, mut named) = ((0, world.among(&[0, 0, -1])), fetches.clone());
    while !fetches.is_empty() && (world.faults_are_over.get() || !world.one_in(8)) {
        let positions: Vec<_> =
            named.values().map(|it| (it.id, it.leader_epoch, it.from.offset)).collect();
        let mut request = fetch_request(&positions, world.millis(0..300));
        (request.session_id, request.session_epoch) = session;
        request.isolation_level = read_committed.into();
        (request.min_bytes, request.max_bytes) = (world.among(&[1, 1, 500]), limits.bytes as i32);
        let partitions = request.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.for_each(|it| it.partition_max_bytes = limits.partition_bytes as i32);

        let (checker, asked) = (world.clone(), fetches.clone());
        let reply = client.call(&request, REQUEST_TIMEOUT, move |response| {
            check_sizes(&response, limits);
            Some((response.session_id, check(&checker, &asked, &response)?))
        });
        let (session_id, moved) = reply.await??;
        fetches.extend(moved.clone());
        // In a session, a request names only the partitions whose position has moved.
        (session, named) = match session_id {
            0 => ((0, -1), fetches.clone()),
            id => ((id, session.1 + 1), moved),
        };
        let is_at_end = |it: &Fetch| it.from.offset >= world.history(it.id).committed_end();
        if world.faults_are_over.get() && fetches.values().all(is_at_end) {
            return Some(());
        }
        if read_committed && fetches.keys().any(|&id| world.may_hang(id)) && world.one_in(4) {
            break;
        }
        world.sleep(if world.faults_are_over.get() { 0..5 } else { 0..150 }).await;
    }
    None
}

/// The next fetch of each partition that has moved. `None` if any has failed.
fn check(world: &World, asked: &Fetches, response: &FetchResponse) -> Option<Fetches> {
    let (mut answered, mut moved) = (BTreeSet::new(), Fetches::new());
    let mut has_failed = response.error_code != 0;
    for topic in &response.responses {
        for answer in &topic.partitions {
            let id = PartitionId { topic: TopicId(topic.topic_id), index: answer.partition_index };
            let is_owed = asked.contains_key(&id) && answered.insert(id);
            ensure!(is_owed, "each partition has one answer", "{id:?} in a Fetch reply");
            match asked[&id].check_partition(world, answer) {
                Fetched::Records { next, .. } if next.offset == asked[&id].from.offset => {}
                Fetched::Records { next, .. } => {
                    moved.insert(id, Fetch { from: next, ..asked[&id] });
                }
                _ => has_failed = true,
            }
        }
    }
    if moved.len() > 1 {
        world.count(Event::MultiPartitionFetches);
    }
    (!has_failed).then_some(moved)
}

/// Only a single batch may exceed a limit.
fn check_sizes(response: &FetchResponse, limits: Limits) {
    let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
    let records = partitions.filter_map(|partition| partition.records.as_ref());
    let sizes: Vec<_> = records.map(|bytes| (bytes.len(), batches(bytes).count())).collect();
    let all = sizes.iter().fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
    let fits = |(bytes, batches): (usize, usize), limit| bytes <= limit || batches == 1;
    ensure!(
        fits(all, limits.bytes) && sizes.iter().all(|&size| fits(size, limits.partition_bytes)),
        "a fetch keeps to its limits",
        "bytes and batches {sizes:?}, with limits of {} and {}",
        limits.bytes,
        limits.partition_bytes
    );
}

/// The offset for a recent time, or 0 if there is none. `None` if the connection has failed.
async fn look_up(
    world: &Rc<World>,
    client: &mut Client,
    node: NodeId,
    id: PartitionId,
) -> Option<Offset> {
    let name = world.image().topics.get(&id.topic)?.name.clone();
    let time = world.clock.now_ms() - world.millis(0..3000).as_millis() as i64;
    let request = list_offsets_request(&name, id.index, time);
    // The request names its topic, so it may reach an earlier or a later one of that name.
    let checker = world.clone();
    let is_meant = move || checker.topic_known_to(node, &name).is_some_and(|it| it.id == id.topic);
    let (was_meant, end) = (is_meant(), world.history(id).state(node).high_watermark);
    let world = world.clone();
    let found = client.call(&request, REQUEST_TIMEOUT, move |response| {
        let answer = &response.topics[0].partitions[0];
        if let Some(error) = answer.error_code.err() {
            check_read_refusal(&world, node, error);
            return 0;
        }
        let history = world.history(id);
        let is_whole = !world.may_be_damaged(node) && history.behind.is_empty();
        if !(was_meant && is_meant() && is_whole && history.loss_excused_before.is_none()) {
            return 0;
        }
        let found = (answer.offset >= 0).then_some((answer.offset, answer.timestamp));
        history.check_lookup(node, (time, end), found);
        world.count(Event::LookupsByTime);
        answer.offset.max(0)
    });
    found.await
}
