//! What it costs a shard to take a batch into a log's tail and hand it to a follower.

use std::hint::black_box;
use std::time::Instant;

use corelane::ids::{Lane, LeaderEpoch, Offset, PartitionId, TopicId};
use corelane::log::{AppendOrigin, Identity, Limit, LogKey, LogSettings, Store};
use corelane::shard::MemoryPlan;
use corelane::wire::records::{BatchBuilder, Codec};
use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

/// No disk drains the store, so each iteration fills a new one with about this much.
const ROUND_BYTES: usize = 8 << 20;
const BATCHES_PER_COMMIT: usize = 64;
const EVERYTHING: Limit = Limit { end: Offset::MAX, bytes: usize::MAX, at_least_one: true };

fn store_with(partitions: i32) -> (Store, Vec<(LogKey, Offset)>) {
    let mut store = Store::new(MemoryPlan::new(256 << 20).log, Instant::now(), 0);
    let create = |index| {
        let identity =
            Identity::new(PartitionId { topic: TopicId::default(), index }, "t", 1, Lane(0));
        (store.create(identity, LogSettings::default()), 0)
    };
    let logs = (0..partitions).map(create).collect();
    (store, logs)
}

/// A read seals what is open, as a commit would.
fn fill(store: &mut Store, logs: &mut [(LogKey, Offset)], batch: &[u8], count: usize) {
    for first in (0..count).step_by(BATCHES_PER_COMMIT) {
        let turns = first..count.min(first + BATCHES_PER_COMMIT);
        for turn in turns.clone() {
            store.append(
                logs[turn % logs.len()].0,
                black_box(batch),
                AppendOrigin::Client(LeaderEpoch(0)),
            );
        }
        for turn in turns.take(logs.len()) {
            let (key, next) = &mut logs[turn % logs.len()];
            *next = store.read_hot(*key, *next, EVERYTHING).expect("nothing is flushed").next;
        }
    }
}

fn append(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("append");
    for (records, value_bytes) in [(1, 100), (16, 1024), (256, 1024)] {
        let mut builder = BatchBuilder::new(Codec::None);
        for _ in 0..records {
            builder.push(0, None, Some(&vec![b'x'; value_bytes]), &[]);
        }
        let batch = builder.finish();
        let count = ROUND_BYTES / batch.len();
        group.throughput(Throughput::Bytes((count * batch.len()) as u64));
        for partitions in [1, 1000] {
            let id = BenchmarkId::new(format!("{records}x{value_bytes}"), partitions);
            group.bench_function(id, |bencher| {
                bencher.iter_batched_ref(
                    || store_with(partitions),
                    |(store, logs)| fill(store, logs, &batch, count),
                    BatchSize::PerIteration,
                );
            });
        }
    }
    group.finish();
}

criterion_group!(benches, append);
criterion_main!(benches);
