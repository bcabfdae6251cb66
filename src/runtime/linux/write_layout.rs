//! Lays out a direct write so that most of it need not be copied.
//!
//! The disk takes whole blocks from memory that is aligned as they are. The tail's large chunks are,
//! so only the blocks at their edges are copied.

use std::ops::Range;

use bytes::Bytes;

use crate::log::BLOCK_BYTES;

/// A shorter span is cheaper to copy than to give an iovec of its own.
const SHARED_BYTES_MIN: usize = 4 * BLOCK_BYTES;
/// With the copies between them, this stays within the 1,024 iovecs that one call takes.
const SHARED_SPANS_MAX: usize = 500;

/// The memory of one write. `B` is a buffer on the heap that starts at a block boundary.
pub struct WriteLayout<B> {
    /// The addresses of its whole blocks, in order. The other fields own them.
    spans: Vec<Range<usize>>,
    _copies: Option<B>,
    _parts: Vec<Bytes>,
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    let start = bytes.as_ptr().expose_provenance();
    start..start + bytes.len()
}

/// The addresses of the blocks among `adjacent` that can be written in place, after `before` bytes.
fn shareable(adjacent: &[Bytes], before: usize) -> Option<Range<usize>> {
    let (start, end) = (addresses(adjacent.first()?).start, addresses(adjacent.last()?).end);
    let blocks = start.next_multiple_of(BLOCK_BYTES)..end - end % BLOCK_BYTES;
    (start % BLOCK_BYTES == before % BLOCK_BYTES && blocks.len() >= SHARED_BYTES_MIN)
        .then_some(blocks)
}

impl<B: AsMut<[u8]>> WriteLayout<B> {
    pub fn of_buffer(mut buffer: B) -> Self {
        let spans = Vec::from([addresses(buffer.as_mut())]);
        Self { spans, _copies: Some(buffer), _parts: Vec::new() }
    }

    /// `parts` end to end, padded with zeroes to a whole block.
    pub fn of_parts(parts: Vec<Bytes>, allocate: impl FnOnce(usize) -> B) -> Self {
        // Each span that is shared, with the number of copied bytes before it.
        let (mut shared, mut to_copy) = (Vec::new(), Vec::new());
        let mut copied = 0;
        for adjacent in parts.chunk_by(|a, b| addresses(a).end == addresses(b).start) {
            let blocks = shareable(adjacent, copied).filter(|_| shared.len() < SHARED_SPANS_MAX);
            if let Some(blocks) = &blocks {
                let head = blocks.start - addresses(&adjacent[0]).start;
                shared.push((copied + head, blocks.clone()));
            }
            let blocks = blocks.unwrap_or_default();
            for part in adjacent {
                let place =
                    |address: usize| address.saturating_sub(addresses(part).start).min(part.len());
                let (head, tail) = (&part[..place(blocks.start)], &part[place(blocks.end)..]);
                copied += head.len() + tail.len();
                to_copy.extend([head, tail]);
            }
        }

        let mut copies = (copied > 0).then(|| allocate(copied.next_multiple_of(BLOCK_BYTES)));
        let buffer = copies.as_mut().map_or(&mut [][..], B::as_mut);
        crate::log::gather(buffer, to_copy.into_iter());
        let (mut spans, mut listed) = (Vec::new(), 0);
        for (copied, blocks) in shared {
            spans.extend([addresses(&buffer[listed..copied]), blocks]);
            listed = copied;
        }
        spans.push(addresses(&buffer[listed..]));
        spans.retain(|span| !span.is_empty());
        Self { spans, _copies: copies, _parts: parts }
    }

    pub fn len(&self) -> usize {
        self.spans.iter().map(Range::len).sum()
    }

    /// The iovecs are valid for as long as `self` lives.
    pub fn vectors(&self) -> Vec<libc::iovec> {
        let vector = |span: &Range<usize>| libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(span.start),
            iov_len: span.len(),
        };
        self.spans.iter().map(vector).collect()
    }
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use proptest::prelude::*;

    use super::*;

    /// Random bytes, `offset` into a block of memory.
    fn placed(offset: usize, len: usize) -> Bytes {
        let mut bytes = vec![0; len + 2 * BLOCK_BYTES];
        fastrand::fill(&mut bytes);
        let start = bytes.as_ptr().align_offset(BLOCK_BYTES) + offset;
        Bytes::from(bytes).slice(start..start + len)
    }

    /// Checks what the disk would get, and returns how many bytes were copied for it.
    fn copied_bytes(parts: Vec<Bytes>) -> usize {
        let mut expected = parts.concat();
        expected.resize(expected.len().next_multiple_of(BLOCK_BYTES), 0);
        let mut copied = 0;
        let layout = WriteLayout::of_parts(parts, |len| {
            copied = len;
            let mut memory = BytesMut::zeroed(len + BLOCK_BYTES);
            let mut aligned = memory.split_off(memory.as_ptr().align_offset(BLOCK_BYTES));
            aligned.truncate(len);
            aligned
        });
        let mut written: Vec<u8> = Vec::new();
        for libc::iovec { iov_base, iov_len } in layout.vectors() {
            assert_eq!((iov_base.addr() % BLOCK_BYTES, iov_len % BLOCK_BYTES), (0, 0));
            // SAFETY: `layout` is alive.
            written.extend(unsafe { std::slice::from_raw_parts(iov_base.cast(), iov_len) });
        }
        assert!(written == expected && layout.len() == expected.len());
        assert!(layout.vectors().len() <= libc::UIO_MAXIOV as usize);
        copied
    }

    #[test]
    fn only_the_edges_of_an_aligned_chunk_are_copied() {
        let chunk = placed(100, 1 << 20);
        let runs = (0..1024).map(|run| chunk.slice(run << 10..(run + 1) << 10));
        let parts = [placed(7, 100)].into_iter().chain(runs).collect();
        assert_eq!(copied_bytes(parts), 2 * BLOCK_BYTES);
        assert_eq!(copied_bytes(vec![placed(0, 1 << 20)]), 0);
        assert_eq!(copied_bytes(vec![placed(1, 1 << 20)]), 1 << 20);
    }

    #[test]
    fn chunks_beyond_what_one_call_takes_are_copied() {
        let len = SHARED_BYTES_MIN + BLOCK_BYTES;
        let chunks = (0..600).map(|_| placed(1, len));
        let copied = copied_bytes([placed(0, 1)].into_iter().chain(chunks).collect());
        assert_eq!(copied, 600 * len + BLOCK_BYTES - SHARED_SPANS_MAX * SHARED_BYTES_MIN);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn any_parts_reach_the_disk_in_order(
            chunks in prop::collection::vec((any::<bool>(), 0..40_000usize, 0..40_000usize), 0..8),
        ) {
            let (mut parts, mut position) = (Vec::new(), 0);
            for (is_aligned, first, second) in chunks {
                let offset = if is_aligned { position } else { first } % BLOCK_BYTES;
                let chunk = placed(offset, first + second);
                parts.extend([chunk.slice(..first), chunk.slice(first..)]);
                position += chunk.len();
            }
            prop_assert!(copied_bytes(parts) <= position.next_multiple_of(BLOCK_BYTES));
        }
    }
}
