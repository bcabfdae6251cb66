//! Batches to append, and what they hold.

use std::ops::ControlFlow;
use std::sync::LazyLock;

use bytes::Bytes;
use corelane::wire::batch::batches;
use corelane::wire::records::{BatchBuilder, Codec, for_each_record};

const FILLER_BYTES: usize = 512 << 10;

/// `len` bytes of noise that differ from call to call.
pub fn filler(random: &mut fastrand::Rng, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; FILLER_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    });
    &NOISE[random.usize(..=FILLER_BYTES - len)..][..len]
}

pub fn batch(timestamp: i64, value: impl AsRef<[u8]>) -> Bytes {
    BatchBuilder::new(Codec::None).push(timestamp, None, Some(value.as_ref()), &[]).finish()
}

/// The value of each record, as text.
pub fn values(log: &[u8]) -> Vec<String> {
    let mut values = Vec::new();
    for (_, batch) in batches(log) {
        for_each_record(batch, |record| {
            values.push(String::from_utf8_lossy(record.value.unwrap_or_default()).into_owned());
            ControlFlow::Continue(())
        })
        .unwrap();
    }
    values
}
