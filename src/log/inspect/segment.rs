//! Walks a segment's batches, and goes on past damage.

use std::cell::LazyCell;
use std::ops::ControlFlow;
use std::path::Path;
use std::{fs, io};

use bytes::Bytes;

use super::read_only::read_up_to;
use super::{Finding, Tell};
use crate::ids::{LeaderEpoch, Offset};
use crate::log::disk::BLOCK_BYTES;
use crate::log::recovery::{Piece, ReplayedLog};
use crate::log::segment::Segment;
use crate::log::volume::layout::parse_segment_name;
use crate::wire::batch::{BatchHeader, HEADER_BYTES, checksum_holds};
use crate::wire::records::for_each_record;

const WINDOW_BYTES: usize = 1 << 20;
/// After damage, a batch is sought only this far ahead in offsets. That keeps other bytes from
/// passing for a batch.
const SKIPPED_OFFSETS_MAX: Offset = 1 << 32;
/// Where a batch states its format, and the one that logs hold.
const MAGIC_AT: usize = 16;
const MAGIC: u8 = 2;

/// A file, with the journal's pieces laid over it.
struct Source<'a> {
    file: Option<fs::File>,
    pieces: Vec<&'a Piece>,
    len: u64,
    window: (u64, Bytes),
    /// It may be the segment that a running node writes to.
    may_be_open: &'a dyn Fn() -> bool,
}

impl Source<'_> {
    /// `None` if that goes past the end.
    fn read(&mut self, position: u64, len: usize) -> io::Result<Option<Bytes>> {
        if position + len as u64 > self.len {
            return Ok(None);
        }
        let (start, held) = &self.window;
        if position < *start || position + len as u64 > start + held.len() as u64 {
            self.window = (position, self.load(position, len.max(WINDOW_BYTES))?);
        }
        let skipped = (position - self.window.0) as usize;
        Ok(Some(self.window.1.slice(skipped..skipped + len)))
    }

    fn load(&self, start: u64, len: usize) -> io::Result<Bytes> {
        let end = self.len.min(start + len as u64);
        let mut bytes = vec![0; (end - start) as usize];
        if let Some(file) = &self.file {
            read_up_to(file, start, &mut bytes)?;
        }
        for piece in &self.pieces {
            let from = piece.position.max(start);
            let len = end.min(piece.position + piece.bytes.len() as u64).saturating_sub(from);
            if len > 0 {
                let part = &piece.bytes[(from - piece.position) as usize..][..len as usize];
                bytes[(from - start) as usize..][..part.len()].copy_from_slice(part);
            }
        }
        Ok(bytes.into())
    }

    fn header(&mut self, position: u64) -> io::Result<Option<BatchHeader>> {
        Ok(self.read(position, HEADER_BYTES)?.and_then(|bytes| BatchHeader::peek(&bytes).copied()))
    }

    /// The batch at `position` if its checksum holds, or else what is wrong there.
    fn batch(&mut self, position: u64) -> io::Result<Result<(BatchHeader, Bytes), &'static str>> {
        let Some(header) = self.header(position)? else { return Ok(Err("no batch starts here")) };
        Ok(match self.read(position, header.total_bytes())? {
            None => Err("the batch goes past the segment's end"),
            Some(bytes) if checksum_holds(&bytes) => Ok((header, bytes)),
            Some(_) => Err("the batch fails its checksum"),
        })
    }

    /// Where the next batch starts after the bad one at `position`, which should have had `offset`.
    fn end_of_damage(&mut self, position: u64, offset: Option<Offset>) -> io::Result<u64> {
        let first = offset.unwrap_or(0);
        let later = first..first.saturating_add(SKIPPED_OFFSETS_MAX);
        // Its own length comes first, since a record's value may look like a batch.
        let by_length = self.header(position)?.map(|bad| position + bad.total_bytes() as u64);
        for at in by_length.into_iter().chain(position + 1..self.len) {
            let head = self.read(at, HEADER_BYTES)?.filter(|head| head[MAGIC_AT] == MAGIC);
            let base = head.and_then(|head| Some(BatchHeader::peek(&head)?.base_offset()));
            if base.is_some_and(|base| later.contains(&base)) && self.batch(at)?.is_ok() {
                return Ok(at);
            }
        }
        Ok(self.len)
    }

    /// Whether the batch at `position`, which seemed damaged, was only being written.
    fn has_arrived(&mut self, position: u64) -> io::Result<bool> {
        if !(self.may_be_open)() {
            return Ok(false);
        }
        self.window = (0, Bytes::new());
        Ok(self.batch(position)?.is_ok())
    }

    /// Whether only zeroes follow: the rest of a block, and what may have been allocated ahead.
    fn is_padding(&mut self, position: u64) -> io::Result<bool> {
        for at in (position..self.len).step_by(BLOCK_BYTES) {
            let block = self.read(at, BLOCK_BYTES.min((self.len - at) as usize))?;
            if block.is_none_or(|block| block.iter().any(|&byte| byte != 0)) {
                return Ok(false);
            }
        }
        Ok(self.len - position < BLOCK_BYTES as u64 || (self.may_be_open)())
    }
}

struct Walk<'a> {
    expected: Option<(&'a ReplayedLog, &'a Segment)>,
    /// The least offset and epoch that the next batch may have.
    next: Option<Offset>,
    epoch: LeaderEpoch,
    follows_damage: bool,
    is_damaged: bool,
    offsets: Option<(Offset, Offset)>,
    offset_sum: u64,
    batches: i64,
    records: i64,
}

impl Walk<'_> {
    /// What is wrong with a batch whose checksum holds. That covers neither offset nor epoch.
    fn fault(&self, header: &BatchHeader, bytes: &[u8]) -> Option<String> {
        let (base, epoch) = (header.base_offset(), header.leader_epoch());
        let next = self.next.unwrap_or(0);
        let fits = base >= next
            && match self.expected {
                Some((log, segment)) => {
                    let next = if self.follows_damage { base } else { next };
                    log.state.intact_prefix(segment.base, bytes, next) > 0
                }
                None => epoch >= self.epoch,
            };
        if !fits {
            return Some(format!(
                "a batch with offset {base} and epoch {epoch} does not belong where offset {next} \
                 is due"
            ));
        }
        for_each_record(bytes, |_| ControlFlow::Continue(())).err().map(|error| error.to_string())
    }

    fn accept(&mut self, header: &BatchHeader) {
        let first = self.offsets.map_or(header.base_offset(), |(first, _)| first);
        self.offsets = Some((first, header.last_offset()));
        (self.next, self.epoch) = (Some(header.next_offset()), header.leader_epoch());
        self.offset_sum = self.offset_sum.wrapping_add(header.base_offset() as u64);
        self.batches += 1;
        self.records += i64::from(header.record_count());
        self.follows_damage = false;
    }

    fn run(&mut self, source: &mut Source, tell: Tell) -> io::Result<()> {
        let mut position = 0;
        while position < source.len && !(self.expected.is_none() && source.is_padding(position)?) {
            let (end, fault) = match source.batch(position)? {
                Ok((header, bytes)) => {
                    let fault = self.fault(&header, &bytes);
                    if fault.is_none() {
                        self.accept(&header);
                        tell(Finding::Batch { position: Some(position), bytes: &bytes })?;
                    } else if self.expected.is_none() {
                        // Nothing tells whether this batch or the last is the wrong one.
                        (self.next, self.epoch) = (None, LeaderEpoch(i32::MIN));
                    }
                    (position + bytes.len() as u64, fault)
                }
                Err(fault) => match source.end_of_damage(position, self.next)? {
                    _ if source.has_arrived(position)? => continue,
                    end => (end, Some(fault.into())),
                },
            };
            if let Some(cause) = fault {
                (self.follows_damage, self.is_damaged) = (true, true);
                tell(Finding::Damage { bytes: Some(position..end), cause })?;
            }
            position = end;
        }
        if let zeroes = source.len - position
            && zeroes >= BLOCK_BYTES as u64
        {
            source.len = position;
            tell(Finding::Note(format!(
                "its last {zeroes} bytes are zeroes, and count as not written yet"
            )))?;
        }
        Ok(())
    }
}

pub(super) fn check(
    path: &Path,
    expected: Option<(&ReplayedLog, &Segment)>,
    tell: Tell,
) -> io::Result<()> {
    let file = match fs::File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && expected.is_some() => None,
        opened => Some(opened?),
    };
    let version_of = |file: fs::Metadata| (file.len(), file.modified().ok());
    let first_version = file.as_ref().map(fs::File::metadata).transpose()?.map(version_of);
    let file_len = first_version.map_or(0, |(len, _)| len);
    // Whether this is the active segment is found lazily, since listing the directory for every
    // file would take quadratic time. A segment that changed during the walk was active too.
    let version = || fs::metadata(path).ok().map(version_of);
    let was_last = LazyCell::new(|| {
        expected.is_none() && (!has_successor(path) || version() != first_version)
    });
    let (window, may_be_open) = ((0, Bytes::new()), &|| *was_last);
    let mut source = Source { file, pieces: Vec::new(), len: file_len, window, may_be_open };
    let mut walk = Walk {
        expected,
        next: expected.map_or_else(|| base_in_name(path), |(_, segment)| Some(segment.base)),
        epoch: LeaderEpoch(i32::MIN),
        follows_damage: false,
        is_damaged: false,
        offsets: None,
        offset_sum: 0,
        batches: 0,
        records: 0,
    };
    if let Some((log, segment)) = expected {
        source.pieces = log.pieces.iter().filter(|piece| piece.segment == segment.base).collect();
        let owed = source.pieces.iter().map(|piece| piece.position).fold(segment.bytes, u64::min);
        if file_len < owed {
            let state = if source.file.is_some() { "is cut short" } else { "is missing" };
            let cause = format!("the file {state}, and should hold {owed} bytes");
            tell(Finding::Damage { bytes: Some(file_len..owed), cause })?;
            walk.is_damaged = true;
        } else {
            source.len = segment.bytes;
        }
    }
    walk.run(&mut source, tell)?;
    // In a compacted segment a wrong offset could hide in a gap.
    if !walk.is_damaged && expected.is_some_and(|(_, s)| s.offset_sum != walk.offset_sum) {
        let cause = "its batches' offsets are not those that were written".into();
        tell(Finding::Damage { bytes: None, cause })?;
    }

    let mut totals =
        vec![("bytes", source.len as i64), ("batches", walk.batches), ("records", walk.records)];
    if let Some((first, last)) = walk.offsets {
        totals.extend([("first_offset", first), ("last_offset", last)]);
    }
    if source.len > file_len {
        totals.push(("bytes_only_in_journal", (source.len - file_len) as i64));
    }
    tell(Finding::Checked { kind: "segment", totals })
}

fn has_successor(path: &Path) -> bool {
    let Some(base) = base_in_name(path) else { return false };
    let files = fs::read_dir(path.with_file_name(".")).into_iter().flatten().flatten();
    files
        .filter_map(|file| parse_segment_name(file.file_name().to_str()?))
        .any(|other| other > base)
}

fn base_in_name(path: &Path) -> Option<Offset> {
    path.file_name()?.to_str()?.split('.').next().filter(|base| base.len() == 20)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::log::volume::layout::segment_path;
    use crate::wire::batch::stamp;
    use crate::wire::records::{BatchBuilder, Codec};

    /// Walks two batches in an allocated file, from which the last `missing` bytes are absent until
    /// `meanwhile` has been given the file and all the bytes.
    fn assert_whole(missing: usize, meanwhile: impl Fn(&Path, &fs::File, &[u8]) -> io::Result<()>) {
        let batch = |offset| {
            let mut builder = BatchBuilder::new(Codec::None);
            let mut batch = builder.push(0, None, Some(&[7; 100]), &[]).finish().to_vec();
            stamp(&mut batch, offset, LeaderEpoch(0));
            batch
        };
        let (directory, whole) = (tempfile::tempdir().unwrap(), [batch(0), batch(1)].concat());
        let path = segment_path(directory.path(), 0);
        let file = fs::File::create(&path).unwrap();
        file.set_len(3 * BLOCK_BYTES as u64).unwrap();
        file.write_all_at(&whole[..whole.len() - missing], 0).unwrap();

        let mut positions = Vec::new();
        let tell: Tell = &mut |finding| match finding {
            Finding::Damage { cause, .. } => panic!("{cause}"),
            Finding::Batch { position, .. } => {
                positions.extend(position);
                meanwhile(directory.path(), &file, &whole)
            }
            _ => Ok(()),
        };
        check(&path, None, tell).unwrap();
        assert_eq!(positions, [0, whole.len() as u64 / 2]);
    }

    #[test]
    fn a_batch_that_was_being_written_is_no_damage() {
        assert_whole(50, |_, file, whole| file.write_all_at(whole, 0));
    }

    #[test]
    fn a_segment_may_be_closed_during_its_walk() {
        assert_whole(0, |directory, file, whole| {
            file.set_len(whole.len() as u64)?;
            fs::write(segment_path(directory, 2), "")
        });
    }
}
