//! What it costs to check a produced batch, in bytes of records before compression.

use std::hint::black_box;

use corelane::wire::records::{BatchBuilder, Codec};
use corelane::wire::validate::{Rules, validate};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

const NOW: i64 = 1_700_000_000_000;
const RULES: Rules = Rules {
    max_bytes: 1 << 20,
    zstd_allowed: true,
    log_append_time: false,
    timestamp_before_max_ms: i64::MAX,
    timestamp_after_max_ms: 3_600_000,
    keys_required: false,
    record_bytes_max: usize::MAX,
    codec: None,
};

/// Random words from a small vocabulary, which compress about as well as JSON does.
fn text(random: &mut fastrand::Rng, bytes: usize) -> Vec<u8> {
    let words =
        std::iter::repeat_with(|| format!("\"field{}\":{},", random.u8(..16), random.u16(..)));
    words.flat_map(String::into_bytes).take(bytes).collect()
}

fn batch_validation(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("batch_validation");
    let mut random = fastrand::Rng::with_seed(1);
    for codec in Codec::ALL {
        for (records, value_bytes) in [(1, 100), (160, 100), (16, 1024), (256, 1024)] {
            let mut builder = BatchBuilder::new(codec);
            for _ in 0..records {
                builder.push(NOW, None, Some(&text(&mut random, value_bytes)), &[]);
            }
            group.throughput(Throughput::Bytes(builder.plain_bytes() as u64));
            let batch = builder.finish();
            let id = BenchmarkId::new(codec.name(), format!("{records}x{value_bytes}"));
            group.bench_function(id, |bencher| {
                bencher.iter(|| validate(black_box(batch.clone()), &RULES, NOW).unwrap());
            });
        }
    }
    group.finish();
}

criterion_group!(benches, batch_validation);
criterion_main!(benches);
