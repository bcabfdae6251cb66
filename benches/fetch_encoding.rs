//! What it costs to queue a Fetch reply and list its slices. The size of its batches should not
//! matter, since they are never copied.

use bytes::Bytes;
use corelane::ids::TopicId;
use corelane::wire::fetch::{PartitionResponse, Response, TopicResponse, VERSIONS};
use corelane::wire::{Output, TopicKey};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use smallvec::smallvec;

fn response(partitions: i32, batch: &Bytes) -> Response {
    let served = |index| PartitionResponse::served(index, 1000, 0, vec![batch.clone(); 4]);
    let partitions = (0..partitions).map(served).collect();
    let topics = smallvec![TopicResponse { topic: TopicKey::Id(TopicId::default()), partitions }];
    Response { topics, ..Response::default() }
}

fn fetch_encoding(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("fetch_encoding");
    for partitions in [1, 64, 1000] {
        for batch_bytes in [1 << 10, 256 << 10] {
            let batch = Bytes::from(vec![0; batch_bytes]);
            let mut output = Output::default();
            group.throughput(Throughput::Elements(partitions as u64));
            let id = BenchmarkId::new(format!("{partitions}_partitions"), batch_bytes);
            group.bench_function(id, |bencher| {
                bencher.iter(|| {
                    response(partitions, &batch).encode(1, *VERSIONS.end(), &mut output);
                    let sent = output.io_slices().map(|slice| slice.len()).sum();
                    output.advance(sent);
                });
            });
        }
    }
    group.finish();
}

criterion_group!(benches, fetch_encoding);
criterion_main!(benches);
