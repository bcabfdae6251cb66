//! Asks io_uring not to interrupt a running shard for each completion.
//!
//! A busy shard makes a system call every few microseconds, and then gets its completions anyway.
//! glommio has no way to ask for that, so `build.rs` has the linker put this in the place of the
//! function with which its liburing makes a ring.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};

const IORING_SETUP_COOP_TASKRUN: u32 = 1 << 8;

static IS_COOPERATIVE: AtomicBool = AtomicBool::new(false);

/// The kernel's `io_uring_params`.
#[derive(Default)]
#[repr(C, align(8))]
struct Parameters {
    entries: [u32; 2],
    flags: u32,
    rest: [u32; 27],
}

/// Applies to the rings made from now on. It is not for a shard that spins: that makes no system
/// call while it does, and would see nothing.
pub(super) fn set_cooperative(is_cooperative: bool) {
    IS_COOPERATIVE.store(is_cooperative, Ordering::Relaxed);
}

pub(super) fn is_cooperative() -> bool {
    IS_COOPERATIVE.load(Ordering::Relaxed)
}

fn set_up(entries: c_uint, parameters: &mut Parameters) -> c_int {
    // SAFETY: the kernel reads and writes one `io_uring_params`, which `parameters` is.
    unsafe { libc::syscall(libc::SYS_io_uring_setup, entries, &raw mut *parameters) as c_int }
}

// SAFETY: only the linker's `--wrap` refers to this name. Its caller passes a valid pointer.
#[unsafe(export_name = "__wrap___sys_io_uring_setup")]
extern "C" fn set_up_ring(entries: c_uint, parameters: &mut Parameters) -> c_int {
    let asked = parameters.flags;
    if is_cooperative() {
        parameters.flags |= IORING_SETUP_COOP_TASKRUN;
        let ring = set_up(entries, parameters);
        if ring >= 0 {
            return ring;
        }
    }
    // Linux knows the flag from 5.19 on.
    parameters.flags = asked;
    set_up(entries, parameters)
}

#[cfg(test)]
mod tests {
    use std::os::fd::{FromRawFd, OwnedFd};

    use super::*;

    /// More than liburing's `io_uring` takes.
    type Ring = [u64; 64];

    unsafe extern "C" {
        fn io_uring_queue_init_params(
            entries: c_uint,
            ring: &mut Ring,
            p: &mut Parameters,
        ) -> c_int;
        fn io_uring_queue_exit(ring: &mut Ring);
    }

    #[test]
    fn glommios_rings_get_the_flag_if_the_kernel_knows_it() {
        let mut probe = Parameters { flags: IORING_SETUP_COOP_TASKRUN, ..Parameters::default() };
        let probed = set_up(1, &mut probe);
        // SAFETY: the descriptor is new, and nothing else has it.
        let is_known = (probed >= 0).then(|| unsafe { OwnedFd::from_raw_fd(probed) }).is_some();

        set_cooperative(true);
        let (mut ring, mut parameters) = ([0; 64], Parameters::default());
        // SAFETY: both are large enough, and the ring is closed only once it has been made.
        unsafe {
            assert_eq!(io_uring_queue_init_params(1, &mut ring, &mut parameters), 0);
            io_uring_queue_exit(&mut ring);
        }
        assert_eq!(parameters.flags, if is_known { IORING_SETUP_COOP_TASKRUN } else { 0 });
    }
}
