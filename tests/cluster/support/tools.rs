//! Runs the commands that act as clients.

use std::fs::{self, File};

use super::{Cluster, Process, corelane};

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Cluster {
    /// Starts `corelane` against this cluster, with the words of `line` as its arguments.
    pub fn spawn_tool(&self, line: &str, input: &str) -> Process {
        let path = self.scratch.join(format!("input-{}", fastrand::u64(..)));
        fs::write(&path, input).unwrap();
        let mut command = corelane(&line.split_whitespace().collect::<Vec<_>>());
        command.args(["--bootstrap-server", &self.bootstrap_servers()]);
        command.stdin(File::open(path).unwrap());
        Process::spawn(&self.scratch, "tool", command)
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn run_with_input(&self, line: &str, input: &str) -> Printed {
        let mut tool = self.spawn_tool(line, input);
        assert!(tool.wait_exit().success(), "corelane {line} failed");
        Printed { stdout: tool.stdout(), stderr: tool.stderr() }
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Printed {
        self.run_with_input(line, "")
    }

    /// Runs a command with `--json`, and returns the one document that it prints.
    #[track_caller]
    pub fn run_json(&self, line: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(&format!("{line} --json")).stdout).unwrap()
    }

    /// The health report, whose verdict must be the command's exit status too.
    #[track_caller]
    pub fn health(&self, flags: &str) -> serde_json::Value {
        let mut tool = self.spawn_tool(&format!("cluster --json {flags}"), "");
        let is_success = tool.wait_exit().success();
        let report: serde_json::Value = serde_json::from_str(&tool.stdout()).unwrap();
        assert_eq!(report["healthy"], is_success, "{report}");
        report
    }

    /// Runs a command that must fail, and returns its error.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> String {
        let mut tool = self.spawn_tool(line, "");
        assert_eq!(tool.wait_exit().code(), Some(1), "corelane {line}");
        tool.stderr()
    }
}
