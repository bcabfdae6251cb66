//! Batches of random records, built once and made unique as they are sent.
//!
//! What makes a batch unique is a stamp at the very end of its last record. So its checksum is the
//! template's, continued over 17 bytes, and a reader checks the rest by comparing it.
//!
//! Compressed batches have no stamp, since compressing each anew would make the generator the limit.

use std::io::Write;

use bytes::Bytes;

use super::connection::SendBuffer;
use crate::checksum::{crc32c, crc32c_append};
use crate::wire::batch::{self, HEADER_BYTES};
use crate::wire::records::{BatchBuilder, Codec};

pub const STAMP_BYTES: usize = 16;
/// The stamp, then the last record's count of headers.
const TAIL_BYTES: usize = STAMP_BYTES + 1;
const CHECKSUM_AT: usize = 17;
const CHECKED_FROM: usize = CHECKSUM_AT + 4;
/// All the templates together stay in the processor's cache.
const POOL_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    pub producer: u32,
    /// Counts this producer's batches to this partition.
    pub sequence: u32,
    /// When it was meant to be sent, since the run began.
    pub sent_ns: u64,
}

impl Stamp {
    pub fn pack(self) -> u128 {
        u128::from(self.producer) << 96 | u128::from(self.sequence) << 64 | u128::from(self.sent_ns)
    }

    fn unpack(bits: u128) -> Self {
        Self { producer: (bits >> 96) as u32, sequence: (bits >> 64) as u32, sent_ns: bits as u64 }
    }

    fn tail(self) -> [u8; TAIL_BYTES] {
        let mut tail = [0; TAIL_BYTES];
        tail[..STAMP_BYTES].copy_from_slice(&self.pack().to_le_bytes());
        tail
    }
}

struct Template {
    /// A batch without its tail, or a whole compressed batch.
    front: Bytes,
    front_checksum: u32,
}

impl Template {
    fn checksum(&self, tail: &[u8]) -> [u8; 4] {
        crc32c_append(self.front_checksum, tail).to_be_bytes()
    }
}

pub struct Payloads {
    templates: Vec<Template>,
    is_compressed: bool,
}

impl Payloads {
    pub fn new(record_bytes: u32, records: u32, codec: Codec, timestamp: i64) -> Self {
        let is_compressed = codec != Codec::None;
        let mut value = vec![0; record_bytes as usize];
        let count = (POOL_BYTES / (value.len() * records as usize)).clamp(2, 1024);
        let template = |_| {
            let mut builder = BatchBuilder::new(codec);
            for _ in 0..records {
                if is_compressed {
                    fill_with_text(&mut value)
                } else {
                    fastrand::fill(&mut value)
                }
                builder.push(timestamp, None, Some(&value), &[]);
            }
            let mut front = builder.finish();
            if !is_compressed {
                front.truncate(front.len() - TAIL_BYTES);
            }
            Template { front_checksum: crc32c(&front[CHECKED_FROM..]), front }
        };
        Self { templates: (0..count).map(template).collect(), is_compressed }
    }

    /// Queues a batch's length, and the batch.
    pub fn write<'a>(&'a self, send_buffer: &mut SendBuffer<'a>, partition: i32, stamp: Stamp) {
        let template = self.template(partition, stamp);
        if self.is_compressed {
            send_buffer.copy(&(template.front.len() as i32).to_be_bytes());
            return send_buffer.lend(&template.front);
        }
        send_buffer.copy(&((template.front.len() + TAIL_BYTES) as i32).to_be_bytes());
        let tail = stamp.tail();
        send_buffer.copy(&template.front[..CHECKSUM_AT]);
        send_buffer.copy(&template.checksum(&tail));
        send_buffer.lend(&template.front[CHECKED_FROM..]);
        send_buffer.copy(&tail);
    }

    /// Checks that a fetched batch is as it was sent, and returns its stamp if it has one.
    pub fn check(&self, fetched: &[u8], partition: i32) -> Result<Option<Stamp>, &'static str> {
        if !self.is_compressed {
            return self.check_stamped(fetched, partition).map(Some);
        }
        if self.templates.iter().all(|it| it.front[HEADER_BYTES..] != fetched[HEADER_BYTES..]) {
            return Err("has other records than were sent, or the topic recompresses");
        }
        if batch::checksum_holds(fetched) { Ok(None) } else { Err("fails its checksum") }
    }

    fn check_stamped(&self, fetched: &[u8], partition: i32) -> Result<Stamp, &'static str> {
        if fetched.len() != self.templates[0].front.len() + TAIL_BYTES {
            return Err(
                "is not the size that was sent: the topic recompresses, or has other writers",
            );
        }
        let (front, tail) = fetched.split_at(fetched.len() - TAIL_BYTES);
        let bits = tail.first_chunk().expect("a tail begins with a stamp");
        let stamp = Stamp::unpack(u128::from_le_bytes(*bits));
        let template = self.template(partition, stamp);
        if front[HEADER_BYTES..] != template.front[HEADER_BYTES..] {
            return Err("has other records than were sent");
        }
        let header = CHECKED_FROM..HEADER_BYTES;
        let sound = if front[header.clone()] == template.front[header] {
            front[CHECKSUM_AT..CHECKED_FROM] == template.checksum(tail)
        } else {
            // A topic with LogAppendTime rewrites the header.
            batch::checksum_holds(fetched)
        };
        if sound { Ok(stamp) } else { Err("fails its checksum") }
    }

    fn template(&self, partition: i32, stamp: Stamp) -> &Template {
        let turn = partition as usize + stamp.producer as usize * 31 + stamp.sequence as usize;
        &self.templates[turn % self.templates.len()]
    }
}

/// Events in JSON, which compress as real ones do.
fn fill_with_text(mut value: &mut [u8]) {
    const EVENTS: [&str; 4] = ["page_view", "add_to_cart", "checkout", "search"];
    let mut written = Ok(());
    while written.is_ok() {
        let (user, item) = (fastrand::u32(..1_000_000), fastrand::u32(..50_000));
        let (event, cents) = (EVENTS[fastrand::usize(..EVENTS.len())], fastrand::u32(..100_000));
        written = write!(
            value,
            r#"{{"event":"{event}","user_id":{user},"item_id":{item},"price_cents":{cents}}}"#
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAMP: Stamp = Stamp { producer: 3, sequence: 9, sent_ns: 1 << 40 };

    fn sent(payloads: &Payloads) -> Vec<u8> {
        let (mut send_buffer, mut batch) = (SendBuffer::default(), Vec::new());
        payloads.write(&mut send_buffer, 5, STAMP);
        send_buffer.flush(&mut batch).unwrap();
        batch.split_off(4)
    }

    #[test]
    fn a_stamped_batch_is_valid_and_gives_its_stamp_back() {
        for (record_bytes, records) in [(16, 1), (100, 1), (1024, 256)] {
            let payloads = Payloads::new(record_bytes, records, Codec::None, 0);
            let mut bytes = sent(&payloads);
            batch::stamp(&mut bytes, 77, Default::default());
            assert!(batch::checksum_holds(&bytes));
            assert_eq!(payloads.check(&bytes, 5), Ok(Some(STAMP)));
        }
    }

    #[test]
    fn any_changed_byte_is_noticed() {
        for codec in Codec::ALL {
            let payloads = Payloads::new(40, 3, codec, 0);
            assert!(payloads.check(&sent(&payloads), 5).is_ok());
            for at in CHECKSUM_AT..sent(&payloads).len() {
                let mut bytes = sent(&payloads);
                bytes[at] ^= 1;
                assert!(payloads.check(&bytes, 5).is_err(), "byte {at} with {codec:?}");
            }
        }
    }

    #[test]
    fn compressed_batches_shrink_as_text_does() {
        for &codec in &Codec::ALL[1..] {
            let bytes = sent(&Payloads::new(1024, 16, codec, 0)).len();
            assert!((2048..8192).contains(&bytes), "{bytes} bytes with {codec:?}");
        }
    }
}
