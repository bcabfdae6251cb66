//! Submits again what the kernel interrupted, could not start, or did only in part.

use std::io::{self, ErrorKind};

use crate::log::BLOCK_BYTES;

/// A disk that takes less than a block this many times in a row has no room for more.
const FRUITLESS_WRITES_MAX: usize = 3;

/// Tells `call` whether it has been tried before.
pub async fn until_done<T>(call: impl AsyncFn(bool) -> io::Result<T>) -> io::Result<T> {
    let mut outcome = call(false).await;
    while let Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) =
        outcome.as_ref().map_err(io::Error::kind)
    {
        outcome = call(true).await;
    }
    outcome
}

/// Writes `len` bytes. `write` gets the number to skip, which direct I/O needs in whole blocks.
pub async fn write_all(
    len: usize,
    write: impl AsyncFn(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let (mut done, mut fruitless) = (0, 0);
    while done < len {
        let written = write(done).await? / BLOCK_BYTES * BLOCK_BYTES;
        done += written;
        fruitless = if written == 0 { fruitless + 1 } else { 0 };
        if fruitless == FRUITLESS_WRITES_MAX {
            return Err(ErrorKind::StorageFull.into());
        }
    }
    Ok(())
}

/// The `vectors` without their first `skipped` bytes.
pub fn after(mut skipped: usize, mut vectors: Vec<libc::iovec>) -> Vec<libc::iovec> {
    vectors.retain_mut(|vector| {
        let len = skipped.min(vector.iov_len);
        skipped -= len;
        vector.iov_base = vector.iov_base.wrapping_byte_add(len);
        vector.iov_len -= len;
        vector.iov_len > 0
    });
    vectors
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use libc::{EAGAIN, EINTR, EIO, ENOSPC};

    use super::*;

    /// Writes three blocks to a kernel that gives these results. Returns where each call began.
    fn write_with(results: &[i32]) -> (Result<(), Option<i32>>, Vec<usize>) {
        let starts = RefCell::new(Vec::new());
        let submit = |start| {
            let result = results[starts.borrow().len()];
            starts.borrow_mut().push(start);
            usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
        };
        let write = write_all(3 * BLOCK_BYTES, async |at| until_done(async |_| submit(at)).await);
        let outcome = futures_lite::future::block_on(write);
        (outcome.map_err(|error| error.raw_os_error()), starts.into_inner())
    }

    #[test]
    fn a_write_goes_on_from_its_last_whole_block() {
        let results = [-EAGAIN, -EINTR, 4096 + 512, -EAGAIN, 512, 8192];
        assert_eq!(write_with(&results), (Ok(()), vec![0, 0, 0, 4096, 4096, 4096]));
    }

    #[test]
    fn a_failure_or_a_full_disk_ends_it() {
        assert_eq!(write_with(&[4096, -ENOSPC]), (Err(Some(ENOSPC)), vec![0, 4096]));
        assert_eq!(write_with(&[-EIO]), (Err(Some(EIO)), vec![0]));
        assert_eq!(write_with(&[512, 0, 512]), (Err(None), vec![0; 3]));
    }
}
