//! Refuses io_uring to a child process, as Docker's default seccomp profile does.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

pub const IO_URING_CALLS: [libc::c_long; 3] =
    [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];

/// `TEST_BLOCK_IO_URING=1` puts every node under the filter, and so on the portable runtime.
pub fn is_on_for_all() -> bool {
    std::env::var_os("TEST_BLOCK_IO_URING").is_some()
}

pub fn block_io_uring(command: &mut Command) {
    // SAFETY: between fork and exec it makes only system calls.
    unsafe { command.pre_exec(|| IO_URING_CALLS.into_iter().try_for_each(block)) };
}

/// From now on, the system call fails with EPERM in this process and its children.
pub fn block(call: libc::c_long) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel copies `program` and `steps`, which outlive the call.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
