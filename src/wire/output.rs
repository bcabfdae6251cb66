//! Replies on their way to a socket.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

/// A drained queue frees a buffer that one large reply grew beyond this.
const KEPT_BYTES_MAX: usize = 64 << 10;

/// A queue of bytes to send. Small pieces are copied into one buffer, so a burst of replies is one
/// slice and allocates nothing; records are held by reference and spliced in as they are sent.
#[derive(Debug, Default)]
pub struct Output {
    copied: Vec<u8>,
    /// How much of `copied` has been sent.
    sent: usize,
    /// Each goes out before the byte of `copied` at its position. None is empty.
    shared: VecDeque<(usize, Bytes)>,
    shared_bytes: usize,
    /// Some of `shared` may be slices of larger buffers.
    pins: bool,
}

impl Output {
    /// The bytes still to send.
    pub fn len(&self) -> usize {
        self.copied.len() - self.sent + self.shared_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What it keeps in memory, once it is [unpinned](Self::unpin).
    pub fn memory_bytes(&self) -> usize {
        let places = self.shared.capacity() * size_of::<(usize, Bytes)>();
        self.copied.capacity() + places + self.shared_bytes
    }

    /// Copies what it holds by reference, and so lets go of the buffers that those bytes lie in.
    pub fn unpin(&mut self) {
        if std::mem::take(&mut self.pins) {
            self.shared.iter_mut().for_each(|(_, bytes)| *bytes = Bytes::copy_from_slice(bytes));
        }
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.copied.extend_from_slice(bytes);
    }

    /// Queues `bytes` without copying them.
    pub fn push_shared(&mut self, bytes: Bytes) {
        if !bytes.is_empty() {
            self.shared_bytes += bytes.len();
            self.pins = true;
            self.shared.push_back((self.copied.len(), bytes));
        }
    }

    /// Queues what `write` pushes behind its length, as four big-endian bytes.
    #[inline]
    pub fn frame(&mut self, write: impl FnOnce(&mut Self)) {
        let prefix_at = self.copied.len();
        self.push(&[0; 4]);
        let before = self.len();
        write(self);
        let length = i32::try_from(self.len() - before).expect("a frame is below 2 GiB");
        self.copied[prefix_at..prefix_at + 4].copy_from_slice(&length.to_be_bytes());
    }

    /// Queues all that `other` has yet to send.
    pub fn append(&mut self, other: Self) {
        let start = self.copied.len();
        self.push(&other.copied[other.sent..]);
        self.shared_bytes += other.shared_bytes;
        self.pins |= other.pins;
        let moved = other.shared.into_iter().map(|(at, bytes)| (start + at - other.sent, bytes));
        self.shared.extend(moved);
    }

    /// The bytes still to send, in order, as slices of which none is empty.
    pub fn io_slices(&self) -> impl Iterator<Item = IoSlice<'_>> {
        self.first_io_slices(usize::MAX)
    }

    /// As [`Self::io_slices`], for no more than the first `bytes`.
    pub fn first_io_slices(&self, mut bytes: usize) -> impl Iterator<Item = IoSlice<'_>> {
        let mut from = self.sent;
        let splices = self.shared.iter().map(|(at, bytes)| (*at, &bytes[..]));
        splices
            .chain([(self.copied.len(), &[][..])])
            .flat_map(move |(at, shared)| {
                [&self.copied[std::mem::replace(&mut from, at)..at], shared]
            })
            .filter(|slice| !slice.is_empty())
            .map_while(move |slice| {
                let len = slice.len().min(bytes);
                bytes -= len;
                (len > 0).then(|| IoSlice::new(&slice[..len]))
            })
    }

    /// Drops the first `bytes`, which the socket has taken.
    pub fn advance(&mut self, mut bytes: usize) {
        assert!(bytes <= self.len(), "advanced past the end of the output");
        while let Some((at, shared)) = self.shared.front_mut()
            && bytes > *at - self.sent
        {
            bytes -= *at - self.sent;
            self.sent = *at;
            let taken = bytes.min(shared.len());
            bytes -= taken;
            self.shared_bytes -= taken;
            shared.advance(taken);
            if shared.is_empty() {
                self.shared.pop_front();
            }
        }
        self.sent += bytes;
        self.reclaim();
    }

    /// Moves the unsent bytes to the front once they are the smaller part, so that a queue that
    /// never drains does not grow.
    fn reclaim(&mut self) {
        if self.sent > self.copied.len() / 2 {
            self.copied.drain(..self.sent);
            self.shared.iter_mut().for_each(|(at, _)| *at -= self.sent);
            self.sent = 0;
        }
        if self.is_empty() {
            self.copied.shrink_to(KEPT_BYTES_MAX);
            self.shared.shrink_to(KEPT_BYTES_MAX / size_of::<(usize, Bytes)>());
        }
    }

    /// A contiguous copy of the bytes still to send.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut all = Vec::with_capacity(self.len());
        self.io_slices().for_each(|slice| all.extend_from_slice(&slice));
        all
    }

    /// For encoders that append to a `Vec`.
    #[inline]
    pub(super) fn tail(&mut self) -> &mut Vec<u8> {
        &mut self.copied
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn step(output: &mut Output, model: &mut Vec<u8>, (kind, bytes): (u8, Vec<u8>)) {
        match kind {
            0 => output.push(&bytes),
            1 => output.push_shared(bytes.clone().into()),
            2 => {
                output.frame(|output| output.push_shared(bytes.clone().into()));
                model.extend((bytes.len() as i32).to_be_bytes());
            }
            _ => {
                let taken = (bytes.len() * 2).min(model.len());
                model.drain(..taken);
                return output.advance(taken);
            }
        }
        model.extend(bytes);
    }

    proptest! {
        #[test]
        fn behaves_like_a_queue_of_bytes(
            parts in vec(vec((0u8..4, vec(any::<u8>(), 0..6)), 0..12), 1..4),
        ) {
            let (mut whole, mut whole_model) = (Output::default(), Vec::new());
            for steps in parts {
                let (mut part, mut model) = (Output::default(), Vec::new());
                for action in steps {
                    step(&mut part, &mut model, action.clone());
                    step(&mut whole, &mut whole_model, action);
                }
                whole.append(part);
                whole_model.extend(model);
                prop_assert_eq!(whole.len(), whole_model.len());
                prop_assert_eq!(&whole.to_vec(), &whole_model);
                let half = whole_model.len() / 2;
                let first: Vec<_> = whole.first_io_slices(half).flat_map(|it| it.to_vec()).collect();
                prop_assert_eq!(&first, &whole_model[..half]);
            }
        }
    }

    #[test]
    fn unpinning_frees_the_buffer_and_keeps_the_bytes() {
        let (mut output, buffer) = (Output::default(), Bytes::from(vec![7; 1000]));
        output.push_shared(buffer.slice(..3));
        assert!(!buffer.is_unique());
        output.unpin();
        assert!(buffer.is_unique());
        assert_eq!(output.to_vec(), [7; 3]);
    }

    #[test]
    fn a_queue_that_never_drains_stays_small_and_contiguous() {
        let mut output = Output::default();
        output.push(b"ahead");
        for _ in 0..10_000 {
            output.frame(|output| output.push(&[7; 60]));
            output.advance(64);
        }
        assert_eq!(output.io_slices().count(), 1);
        assert!(output.copied.capacity() < 1024);
    }
}
