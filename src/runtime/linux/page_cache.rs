//! Asks the kernel what is in its page cache.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Whether the page cache has the byte at `position`.
pub fn is_cached(file: &File, position: u64) -> io::Result<bool> {
    let start = position - position % rustix::param::page_size() as u64;
    let (fd, mut state) = (file.as_raw_fd(), 0_u8);
    // SAFETY: the mapping is never touched, and `mincore` writes one byte for its one page.
    let outcome = unsafe {
        let null = std::ptr::null_mut();
        let page = libc::mmap(null, 1, libc::PROT_NONE, libc::MAP_SHARED, fd, start as _);
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let outcome = libc::mincore(page, 1, &raw mut state);
        libc::munmap(page, 1);
        outcome
    };
    Ok(outcome != 0 || state & 1 != 0)
}
