//! Finds out what a damaged batch held, where only one of its bytes has changed.

use super::batch::{self, BatchHeader, CHECKSUM_FROM, HEADER_BYTES};

/// CRC-32C's, with its bits reversed.
const POLYNOMIAL: u32 = 0x82f6_3b78;
/// Worse damage passes for a change of one byte by a chance of one in 2^24 for each byte searched.
const SEARCHED_BYTES_MAX: usize = 16 << 10;

pub enum Salvaged {
    /// Its checksum holds. Only fields that the checksum does not cover can be wrong.
    Intact(Vec<u8>),
    /// Its checksum holds once one byte is changed. Most likely this is the batch as it was.
    Corrected(Vec<u8>),
}

/// The batches that make up `bytes`, unless any part of those remains unexplained.
pub fn salvage(mut bytes: &[u8]) -> Option<Vec<Salvaged>> {
    let mut batches = Vec::new();
    while !bytes.is_empty() {
        let stated = BatchHeader::peek(bytes).map(BatchHeader::total_bytes);
        // The length itself may be what changed.
        let mut lengths = stated.into_iter().chain([bytes.len()]);
        let (len, batch) = lengths.find_map(|len| Some((len, salvage_one(bytes.get(..len)?)?)))?;
        batches.push(batch);
        bytes = &bytes[len..];
    }
    Some(batches)
}

fn salvage_one(bytes: &[u8]) -> Option<Salvaged> {
    let mut batch = Some(bytes).filter(|bytes| bytes.len() >= HEADER_BYTES)?.to_vec();
    let stored = BatchHeader::of_mut(&mut batch).checksum.get();
    batch::seal(&mut batch);
    let mut difference = stored ^ BatchHeader::of_mut(&mut batch).checksum.get();
    if difference == 0 {
        return Some(Salvaged::Intact(batch));
    }
    if difference.to_be_bytes().iter().filter(|&&byte| byte != 0).count() == 1 {
        return Some(Salvaged::Corrected(batch));
    }
    // A CRC is linear: the difference is that of the wrong bits alone, shifted through the bytes
    // after them. Shifting it back leaves one byte at the place where they are.
    for at in (CHECKSUM_FROM..batch.len()).rev().take(SEARCHED_BYTES_MAX) {
        for _ in 0..u8::BITS {
            let carry = difference >> 31;
            difference = (difference ^ (POLYNOMIAL * carry)) << 1 | carry;
        }
        if let Ok(wrong_bits) = u8::try_from(difference) {
            batch[at] ^= wrong_bits;
            batch::seal(&mut batch);
            return Some(Salvaged::Corrected(batch));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::records::{BatchBuilder, Codec};

    #[test]
    fn any_one_byte_is_put_right_and_more_are_not_explained() {
        let sound =
            BatchBuilder::new(Codec::None).push(5, Some(b"key"), Some(b"value"), &[]).finish();
        for (at, bits) in (0..sound.len()).flat_map(|at| [1, 0x80, 0xff].map(|bits| (at, bits))) {
            let mut damaged = sound.to_vec();
            damaged[at] ^= bits;
            let (Salvaged::Intact(batch) | Salvaged::Corrected(batch)) =
                salvage(&damaged).unwrap().remove(0);
            assert_eq!(batch[CHECKSUM_FROM..], sound[CHECKSUM_FROM..], "{bits} at {at}");
        }
        let mut damaged = sound.repeat(2);
        assert_eq!(salvage(&damaged).unwrap().len(), 2);
        damaged[HEADER_BYTES..][..8].fill(0x55);
        assert!(salvage(&damaged).is_none() && salvage(&[0; 200]).is_none());
    }
}
