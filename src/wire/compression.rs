//! The four codecs, in the framings that Kafka's clients use.

use std::cell::Cell;
use std::io::{Read, Write};

use twox_hash::XxHash32;
use zstd::zstd_safe::{DCtx, DParameter, InBuffer, OutBuffer, ResetDirective};

/// The most that one batch may expand to. Clients fill batches to about 1 MB before compressing.
pub const EXPANDED_BYTES_MAX: usize = 64 << 20;
/// A buffer or zstd window that a rare batch grew beyond this is freed rather than kept.
const KEPT_BYTES_MAX: usize = 8 << 20;
/// What zstd's highest level asks for, and the most that a consumer's decoder accepts by default.
/// Only as much of a window is touched as the batch expands to.
const ZSTD_WINDOW_LOG_MAX: u32 = 27;
/// Snappy's densest element copies 64 bytes and takes 3, so a larger claim is a lie.
const SNAPPY_RATIO_MAX: usize = 22;
/// LZ4 spends at least one byte on every 255 that it copies.
const LZ4_RATIO_MAX: usize = 255;
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const LZ4_MAGIC: &[u8] = &[0x04, 0x22, 0x4d, 0x18];
const STREAM_STEP_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Codec {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(super) fn from_id(id: i16) -> Option<Self> {
        Self::ALL.get(usize::try_from(id).ok()?).copied()
    }

    /// Its spelling in `compression.type`.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpandError {
    #[error("the records expand to more than {} MiB; send smaller batches", EXPANDED_BYTES_MAX >> 20)]
    TooLarge,
    #[error("the records are not valid {} data", .0.name())]
    Damaged(Codec),
    #[error("{0} bytes follow the compressed records")]
    SpareBytes(usize),
}

/// How hard to compress. Snappy has one level only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Levels {
    /// -1 takes the codec's default.
    pub gzip: i32,
    /// As in Kafka, the default takes the fast encoder, and any other the thorough one.
    pub lz4: u32,
    pub zstd: i32,
}

impl Levels {
    pub const DEFAULT: Self = Self { gzip: -1, lz4: 9, zstd: 3 };

    /// Roughly how many times longer than reading them it takes to store records in `codec`.
    pub fn effort_per_byte(self, codec: Codec) -> usize {
        match codec {
            Codec::None | Codec::Snappy => 3,
            Codec::Lz4 if self.lz4 == Self::DEFAULT.lz4 => 3,
            Codec::Zstd if self.zstd <= Self::DEFAULT.zstd => 4,
            Codec::Gzip => 32,
            Codec::Lz4 | Codec::Zstd => 256,
        }
    }
}

/// Appends `plain`, compressed, to `output`.
pub fn compress(codec: Codec, levels: Levels, plain: &[u8], output: &mut Vec<u8>) {
    let mut attempt = || -> std::io::Result<()> {
        match codec {
            Codec::None => output.extend_from_slice(plain),
            Codec::Gzip => {
                let level =
                    u32::try_from(levels.gzip).map_or(Default::default(), flate2::Compression::new);
                let mut encoder = flate2::write::GzEncoder::new(&mut *output, level);
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Codec::Snappy => output.extend(snap::raw::Encoder::new().compress_vec(plain)?),
            Codec::Lz4 if levels.lz4 != Levels::DEFAULT.lz4 => {
                // Java refuses linked blocks.
                let mut encoder = lz4::EncoderBuilder::new()
                    .level(levels.lz4)
                    .block_size(lz4::BlockSize::Max64KB)
                    .block_mode(lz4::BlockMode::Independent)
                    .block_checksum(lz4::liblz4::BlockChecksum::NoBlockChecksum)
                    .checksum(lz4::ContentChecksum::NoChecksum)
                    .build(&mut *output)?;
                encoder.write_all(plain)?;
                encoder.finish().1?;
            }
            Codec::Lz4 => {
                use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(frame, &mut *output);
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Codec::Zstd => output.extend(zstd::bulk::compress(plain, levels.zstd)?),
        }
        Ok(())
    };
    attempt().expect("compressing a batch into memory cannot fail");
}

/// Calls `read` with the plain form of `payload`, held in a buffer that this thread reuses.
#[inline]
pub fn with_expanded<T>(
    codec: Codec,
    payload: &[u8],
    read: impl FnOnce(&[u8]) -> T,
) -> Result<T, ExpandError> {
    if codec == Codec::None {
        return Ok(read(payload));
    }
    let mut expander = EXPANDER.take().unwrap_or_default();
    let result = expander.expand(codec, payload).map(read);
    expander.shed();
    EXPANDER.set(Some(expander));
    result
}

thread_local! {
    static EXPANDER: Cell<Option<Expander>> = const { Cell::new(None) };
    static BYTES_MAX: Cell<usize> = const { Cell::new(EXPANDED_BYTES_MAX) };
    /// The most that a batch has expanded to, or above `BYTES_MAX` if one did not fit.
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

/// Runs `work` with a lower limit on what a batch may expand to. Also returns the most that one
/// did, which is above the limit if it was met.
pub fn with_limit<T>(bytes_max: usize, work: impl FnOnce() -> T) -> (T, usize) {
    let before = BYTES_MAX.replace(bytes_max);
    LARGEST.set(0);
    let result = work();
    BYTES_MAX.set(before);
    (result, LARGEST.get())
}

#[derive(Default)]
struct Expander {
    plain: Plain,
    zstd: Option<DCtx<'static>>,
}

impl Expander {
    fn expand(&mut self, codec: Codec, payload: &[u8]) -> Result<&[u8], ExpandError> {
        let plain = &mut self.plain;
        plain.filled = 0;
        plain.overflowed = false;
        plain.spare_bytes = 0;
        plain.bytes_max = BYTES_MAX.get();
        let outcome = match codec {
            Codec::None => plain.copy(payload),
            Codec::Gzip => expand_gzip(payload, plain),
            Codec::Snappy => expand_snappy(payload, plain),
            Codec::Lz4 => expand_lz4(payload, plain),
            Codec::Zstd => expand_zstd(payload, plain, self.zstd.get_or_insert_with(DCtx::create)),
        };
        let reached = if plain.overflowed { plain.bytes_max + 1 } else { plain.filled };
        LARGEST.set(LARGEST.get().max(reached));
        match outcome {
            Some(()) if plain.spare_bytes > 0 => Err(ExpandError::SpareBytes(plain.spare_bytes)),
            Some(()) => Ok(&plain.buffer[..plain.filled]),
            None if plain.overflowed => Err(ExpandError::TooLarge),
            None => Err(ExpandError::Damaged(codec)),
        }
    }

    fn shed(&mut self) {
        if self.plain.buffer.len() > KEPT_BYTES_MAX {
            self.plain = Plain::default();
        }
        self.zstd.take_if(|context| context.sizeof() > KEPT_BYTES_MAX);
    }
}

/// The expanded bytes. The buffer keeps its length between batches, so it is zeroed only once.
#[derive(Default)]
struct Plain {
    buffer: Vec<u8>,
    filled: usize,
    bytes_max: usize,
    overflowed: bool,
    /// What was left of the payload after a gzip or LZ4 stream.
    spare_bytes: usize,
}

impl Plain {
    /// Room for `bytes` more, which must be a bounded step or have passed [`Self::admit`].
    fn room(&mut self, bytes: usize) -> &mut [u8] {
        let end = self.filled + bytes;
        if self.buffer.len() < end {
            self.buffer.resize(end, 0);
        }
        &mut self.buffer[self.filled..end]
    }

    fn admit(&mut self, bytes: usize) -> Option<()> {
        self.overflowed = bytes > self.bytes_max - self.filled;
        (!self.overflowed).then_some(())
    }

    fn advance(&mut self, bytes: usize) -> Option<()> {
        self.admit(bytes)?;
        self.filled += bytes;
        Some(())
    }

    fn copy(&mut self, bytes: &[u8]) -> Option<()> {
        self.admit(bytes.len())?;
        self.room(bytes.len()).copy_from_slice(bytes);
        self.advance(bytes.len())
    }
}

fn expand_gzip(mut payload: &[u8], plain: &mut Plain) -> Option<()> {
    loop {
        let mut member = flate2::bufread::GzDecoder::new(&mut payload);
        while let bytes @ 1.. = member.read(plain.room(STREAM_STEP_BYTES)).ok()? {
            plain.advance(bytes)?;
        }
        if !payload.starts_with(GZIP_MAGIC) {
            plain.spare_bytes = payload.len();
            return Some(());
        }
    }
}

/// Java and kafka-python send the Xerial framing; librdkafka and franz-go send one raw block.
fn expand_snappy(payload: &[u8], plain: &mut Plain) -> Option<()> {
    let Some(mut rest) = payload.strip_prefix(XERIAL_MAGIC) else {
        return expand_snappy_block(payload, plain);
    };
    let version = i32::from_be_bytes(take_array(&mut rest)?);
    let _compatible_version: [u8; 4] = take_array(&mut rest)?;
    require(version >= 1)?;
    while !rest.is_empty() {
        let length = u32::from_be_bytes(take_array(&mut rest)?);
        expand_snappy_block(rest.split_off(..length as usize)?, plain)?;
    }
    Some(())
}

fn expand_snappy_block(block: &[u8], plain: &mut Plain) -> Option<()> {
    let claimed = snap::raw::decompress_len(block).ok()?;
    require(claimed <= block.len() * SNAPPY_RATIO_MAX)?;
    plain.admit(claimed)?;
    let bytes = snap::raw::Decoder::new().decompress(block, plain.room(claimed)).ok()?;
    plain.advance(bytes)
}

/// Reads the frame here because `lz4_flex`'s own reader allocates for each frame, copies each
/// block, and accepts the linked blocks that would stop every Java consumer.
fn expand_lz4(payload: &[u8], plain: &mut Plain) -> Option<()> {
    const STORED: u32 = 1 << 31;
    let mut rest = payload.strip_prefix(LZ4_MAGIC)?;
    let frame = Lz4Frame::take(&mut rest)?;
    loop {
        let word = u32::from_le_bytes(take_array(&mut rest)?);
        if word == 0 {
            break;
        }
        let block = rest.split_off(..(word & !STORED) as usize)?;
        require(block.len() <= frame.block_bytes_max)?;
        if frame.block_checksums {
            take_lz4_checksum(&mut rest, block)?;
        }
        if word & STORED != 0 {
            plain.copy(block)?;
        } else {
            let room = plain.room(frame.block_bytes_max.min(block.len() * LZ4_RATIO_MAX));
            // liblz4 is a little faster, but accepts a match at distance 0, which the format forbids.
            let bytes = lz4_flex::block::decompress_into(block, room).ok()?;
            plain.advance(bytes)?;
        }
    }
    if frame.content_checksum {
        take_lz4_checksum(&mut rest, &plain.buffer[..plain.filled])?;
    }
    plain.spare_bytes = rest.len();
    require(frame.content_bytes.is_none_or(|bytes| bytes == plain.filled as u64))
}

struct Lz4Frame {
    block_bytes_max: usize,
    block_checksums: bool,
    content_checksum: bool,
    content_bytes: Option<u64>,
}

impl Lz4Frame {
    fn take(rest: &mut &[u8]) -> Option<Self> {
        let start = *rest;
        let [flags, sizes] = take_array(rest)?;
        // Version 1, independent blocks, no dictionary, and a block size from 64 KiB to 4 MiB.
        require(flags & 0b1110_0011 == 0b0110_0000 && sizes & 0b1100_1111 == 0b0100_0000)?;
        let content_bytes = match flags & 0b1000 {
            0 => None,
            _ => Some(u64::from_le_bytes(take_array(rest)?)),
        };
        let descriptor = &start[..start.len() - rest.len()];
        require(*rest.split_off_first()? == (XxHash32::oneshot(0, descriptor) >> 8) as u8)?;
        Some(Self {
            block_bytes_max: 1 << (8 + 2 * (sizes >> 4)),
            block_checksums: flags & 0b1_0000 != 0,
            content_checksum: flags & 0b100 != 0,
            content_bytes,
        })
    }
}

fn take_lz4_checksum(rest: &mut &[u8], covered: &[u8]) -> Option<()> {
    require(u32::from_le_bytes(take_array(rest)?) == XxHash32::oneshot(0, covered))
}

fn expand_zstd(payload: &[u8], plain: &mut Plain, context: &mut DCtx<'static>) -> Option<()> {
    context.reset(ResetDirective::SessionOnly).ok()?;
    context.set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_LOG_MAX)).ok()?;
    let mut input = InBuffer::around(payload);
    loop {
        // Given room for a whole frame, zstd writes straight into it and skips its window.
        let spare = plain.buffer.len().min(plain.bytes_max) - plain.filled;
        let mut output = OutBuffer::around(plain.room(spare.max(STREAM_STEP_BYTES)));
        let frame_ended = context.decompress_stream(&mut output, &mut input).ok()? == 0;
        let bytes = output.pos();
        plain.advance(bytes)?;
        if input.pos() == payload.len() && (frame_ended || bytes == 0) {
            return require(frame_ended);
        }
    }
}

fn take_array<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
