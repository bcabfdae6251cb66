//! One run of the built binary.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use corelane::cli::local_cluster::die_with_parent;
use rustix::process::{Pid, Signal, kill_process};

use super::{Scratch, seccomp, wait_for, wait_until};

const LOG_LINES_SHOWN: usize = 60;

/// The built binary with these arguments.
pub fn corelane(args: &[&str]) -> Command {
    corelane_at(env!("CARGO_BIN_EXE_corelane").as_ref(), args)
}

pub fn corelane_at(binary: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(binary);
    command.args(args).stdin(Stdio::null()).env_remove("CORELANE_FIRST_RELEASE");
    command
}

/// A child that is killed when this is dropped. If the test fails, the end of its log is printed.
pub struct Process {
    name: String,
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    /// Runs `command` in `scratch`, which gets its output in files that start with `name`.
    pub fn spawn(scratch: &Scratch, name: &str, mut command: Command) -> Self {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("{name}.run-{}", RUNS.fetch_add(1, Ordering::Relaxed));
        let [stdout, stderr] = ["out", "log"].map(|kind| scratch.join(format!("{name}.{kind}")));
        command.current_dir(scratch.path()).env("XDG_STATE_HOME", scratch.join("state"));
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        die_with_parent(&mut command);
        if seccomp::is_on_for_all() {
            seccomp::block_io_uring(&mut command);
        }
        Self { name, child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap_or_default()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap_or_default()).into_owned()
    }

    /// `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Waits for a line on stdout that starts with `prefix`, and returns the rest of it.
    #[track_caller]
    pub fn wait_for_line(&mut self, prefix: &str) -> String {
        wait_for(&format!("{} prints {prefix:?}", self.name), || {
            let exit = self.exit_status();
            let stdout = self.stdout();
            let mut whole = stdout.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
            let rest = whole.find_map(|line| line.strip_prefix(prefix));
            assert!(rest.is_some() || exit.is_none(), "{} ended early: {exit:?}", self.name);
            rest.map(String::from)
        })
    }

    #[track_caller]
    pub fn wait_ready(&mut self) {
        self.wait_for_line("ready");
    }

    #[track_caller]
    pub fn wait_exit(&mut self) -> ExitStatus {
        wait_for(&format!("{} exits", self.name), || self.exit_status())
    }

    /// Expects the process to fail without serving, and returns its one line of error.
    #[track_caller]
    pub fn wait_refusal(&mut self) -> String {
        let status = wait_for(&format!("{} refuses to start", self.name), || {
            assert!(!self.stdout().contains("ready"), "{} started", self.name);
            self.exit_status()
        });
        assert_eq!(status.code(), Some(1), "{status}");
        let last = self.stderr().lines().last().unwrap_or_default().to_owned();
        assert!(last.starts_with("error: "), "{last}");
        last
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        // Once it is reaped, its id may be another process's.
        assert_eq!(self.exit_status(), None, "{} has already ended", self.name);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends SIGSTOP and waits until every thread has stopped.
    pub fn pause(&mut self) {
        self.signal(Signal::STOP);
        wait_until("the process pauses", || {
            // io_uring's workers are the kernel's, and finish what was handed to them.
            let threads = self.thread_fields("Name").into_iter().zip(self.thread_fields("State"));
            threads
                .into_iter()
                .all(|(name, state)| name.starts_with("iou-") || state.starts_with('T'))
        });
    }

    /// One field of `/proc/PID/task/*/status` for each thread.
    pub fn thread_fields(&self, field: &str) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let value = |status: String| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
            line.map(|value| value.trim().to_owned())
        };
        threads
            .filter_map(|thread| value(fs::read_to_string(thread.path().join("status")).ok()?))
            .collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let ended = self.child.try_wait().ok().flatten();
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            let state = ended.map_or("was running".into(), |status| status.to_string());
            let log = self.stderr();
            let lines: Vec<&str> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
            eprintln!("---- {} ({state}) ----\n{tail}", self.name);
        }
    }
}
