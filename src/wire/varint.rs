//! Variable-length integers: unsigned in requests, zigzag inside records.

use bytes::BufMut;

/// Takes an unsigned varint of at most `MAX_BYTES` off the front of `input`.
#[inline(always)]
fn take<const MAX_BYTES: usize>(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for index in 0..MAX_BYTES {
        let byte = *input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Bits beyond the 32nd are dropped, as Kafka drops them.
#[inline(always)]
pub fn take_u32(input: &mut &[u8]) -> Option<u32> {
    take::<5>(input).map(|value| value as u32)
}

#[inline(always)]
pub fn take_i32(input: &mut &[u8]) -> Option<i32> {
    take_u32(input).map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
}

#[inline(always)]
pub fn take_i64(input: &mut &[u8]) -> Option<i64> {
    take::<10>(input).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline]
pub fn put_unsigned(output: &mut impl BufMut, mut value: u64) {
    while value >= 0x80 {
        output.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    output.put_u8(value as u8);
}

#[inline]
pub fn put_signed(output: &mut impl BufMut, value: i64) {
    put_unsigned(output, zigzag(value));
}

pub fn signed_bytes(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_at_every_width_come_back() {
        for value in (0..63).flat_map(|bit| [1i64 << bit, (1 << bit) - 1]).chain([i64::MAX]) {
            for value in [value, !value] {
                let mut bytes = Vec::new();
                put_signed(&mut bytes, value);
                assert_eq!(bytes.len(), signed_bytes(value));
                assert_eq!(take_i64(&mut &bytes[..]), Some(value));
                if let Ok(value) = i32::try_from(value) {
                    assert_eq!(take_i32(&mut &bytes[..]), Some(value));
                }
            }
        }
    }

    #[test]
    fn an_unfinished_or_endless_varint_is_refused() {
        assert_eq!(take_i32(&mut &[0x80][..]), None);
        assert_eq!(take_i32(&mut &[0x80, 0x80, 0x80, 0x80, 0x80, 0][..]), None);
    }
}
