//! A cluster of child processes on loopback, for `corelane local` and `corelane bench`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{
    Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal,
};
use rustix::thread::{CpuSet, sched_setaffinity};
use tracing::Level;

use crate::config::{NodeConfig, Properties, Resources, VARIABLE_PREFIX};
use crate::ids::NodeId;
use crate::node::listeners::ReservedPort;

/// Covers the recovery of a large directory on a busy machine.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
/// The keys that make the nodes one cluster, and so cannot be overridden.
const LAYOUT_KEYS: &[&str] =
    &["node.id", "process.roles", "listeners", "controller.quorum.voters", "log.dirs"];

/// What cluster to start. Every node is both broker and controller; ids count from 1.
#[derive(Clone, Debug)]
pub struct LocalOptions {
    pub nodes: u16,
    /// Node N keeps its data in `node-N` under this.
    pub data_dir: PathBuf,
    /// Node 1's port. The other nodes' follow, then the controllers'. 0 takes free ports.
    pub first_port: u16,
    /// `key=value` for every node.
    pub overrides: Vec<String>,
    /// `key=value` for single nodes, applied last.
    pub node_overrides: BTreeMap<NodeId, Vec<String>>,
    /// Confines every thread of every node to these cores.
    pub cores: Option<Vec<usize>>,
    /// The nodes' lines at this level and above are copied to stderr.
    pub log_level: Level,
}

/// Running nodes. Dropping it kills them, and so does the end of the thread that started them.
pub struct LocalCluster {
    nodes: Vec<LocalNode>,
    _reserved: Vec<ReservedPort>,
}

pub struct LocalNode {
    pub id: NodeId,
    /// `host:port` for clients.
    pub address: String,
    pub pid: u32,
    child: Child,
    log_copier: Option<JoinHandle<()>>,
    exited: bool,
}

impl LocalOptions {
    /// Default settings on free ports.
    pub fn new(nodes: u16, data_dir: impl Into<PathBuf>) -> Self {
        Self {
            nodes,
            data_dir: data_dir.into(),
            first_port: 0,
            overrides: Vec::new(),
            node_overrides: BTreeMap::new(),
            cores: None,
            log_level: Level::WARN,
        }
    }

    /// Every node's client port, then every node's controller port.
    fn ports(&self) -> Result<(Vec<u16>, Vec<ReservedPort>)> {
        let count = 2 * usize::from(self.nodes);
        if self.first_port == 0 {
            let reserved: Vec<_> =
                (0..count).map(|_| ReservedPort::new()).collect::<io::Result<_>>()?;
            return Ok((reserved.iter().map(|reserved| reserved.port).collect(), reserved));
        }
        let ports: Vec<u16> = (self.first_port..=u16::MAX).take(count).collect();
        ensure!(ports.len() == count, "{count} ports do not fit above {}", self.first_port);
        Ok((ports, Vec::new()))
    }

    /// The checked `key=value` settings of the node at `index`.
    fn settings(&self, index: usize, ports: &[u16]) -> Result<Vec<String>> {
        let id = node_id(index);
        let (clients, controllers) = ports.split_at(self.nodes.into());
        let voters: Vec<String> =
            (1..).zip(controllers).map(|(id, port)| format!("{id}@127.0.0.1:{port}")).collect();
        let dir = self.data_dir.join(format!("node-{id}"));
        let dir = dir.to_str().filter(|dir| !dir.contains(',')).with_context(|| {
            format!("the data directory {:?} must be UTF-8 without a comma", self.data_dir)
        })?;
        let mut settings = vec![
            format!("node.id={id}"),
            format!(
                "listeners=PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{}",
                clients[index], controllers[index]
            ),
            format!("controller.quorum.voters={}", voters.join(",")),
            format!("log.dirs={dir}"),
        ];
        // The nodes share one cgroup.
        let resources = Resources::of_process();
        let cores = self.cores.clone().unwrap_or_else(|| resources.shard_cores(0));
        let own: Vec<_> =
            share(&cores, index, clients.len()).iter().map(usize::to_string).collect();
        settings.push(format!("shard.cores={}", own.join(",")));
        let memory_bytes = resources.shard_memory_bytes(cores.len().max(clients.len()));
        settings.push(format!("shard.memory.bytes={memory_bytes}"));
        for assignment in
            self.overrides.iter().chain(self.node_overrides.get(&id).into_iter().flatten())
        {
            let key = assignment.split('=').next().unwrap_or_default().trim();
            ensure!(
                !LAYOUT_KEYS.contains(&key),
                "a local cluster sets {key} itself; use `corelane serve` for another layout"
            );
            settings.push(assignment.clone());
        }
        let mut properties = Properties::default();
        settings.iter().try_for_each(|assignment| properties.apply_override(assignment))?;
        NodeConfig::from_properties(&properties)?;
        Ok(settings)
    }
}

fn node_id(index: usize) -> NodeId {
    NodeId(index as i32 + 1)
}

/// An equal share of the cores for each node, or one each in turn where there are too few to divide:
/// more shards on the same cores only add journals and wake-ups.
fn share(cores: &[usize], index: usize, nodes: usize) -> &[usize] {
    match cores.len() / nodes {
        0 => &cores[index % cores.len()..][..1],
        each => &cores[index * each..][..each],
    }
}

impl LocalCluster {
    /// Starts the nodes from this executable, and returns when all of them serve.
    pub fn start(options: &LocalOptions) -> Result<Self> {
        ensure!(options.nodes > 0, "a cluster needs at least one node");
        let (ports, reserved) = options.ports()?;
        let mut cluster = Self { nodes: Vec::new(), _reserved: reserved };
        let (started, outcomes) = mpsc::sync_channel(options.nodes.into());
        for index in 0..options.nodes.into() {
            let command = serve_command(options, &options.settings(index, &ports)?)?;
            cluster.nodes.push(LocalNode::spawn(command, index, ports[index], started.clone())?);
        }
        let deadline = Instant::now() + START_TIMEOUT;
        for _ in 0..options.nodes {
            match outcomes.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok((_, true)) => {}
                Ok((index, false)) => {
                    let node = &mut cluster.nodes[index];
                    bail!("node {} stopped while starting ({})", node.id, node.child.wait()?);
                }
                Err(_) => bail!("the cluster did not form in {} s", START_TIMEOUT.as_secs()),
            }
        }
        Ok(cluster)
    }

    pub fn nodes(&self) -> &[LocalNode] {
        &self.nodes
    }

    /// The value for a client's `bootstrap.servers`.
    pub fn bootstrap_servers(&self) -> String {
        self.nodes.iter().map(|node| node.address.as_str()).collect::<Vec<_>>().join(",")
    }

    /// The nodes that have exited since the last call.
    pub fn reap(&mut self) -> Vec<(NodeId, ExitStatus)> {
        let mut exits = Vec::new();
        for node in self.nodes.iter_mut().filter(|node| !node.exited) {
            if let Ok(Some(status)) = node.child.try_wait() {
                node.exited = true;
                exits.push((node.id, status));
            }
        }
        exits
    }

    /// Whether any node has not been reaped.
    pub fn is_running(&self) -> bool {
        self.nodes.iter().any(|node| !node.exited)
    }

    /// Stops every node cleanly, and kills one that takes too long.
    pub fn stop(mut self) -> Result<()> {
        self.reap();
        for node in self.nodes.iter().filter(|node| !node.exited) {
            // A node that the user paused must run to see the request.
            for signal in [Signal::TERM, Signal::CONT] {
                kill_process(Pid::from_child(&node.child), signal)?;
            }
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        let mut exits = Vec::new();
        while self.is_running() {
            ensure!(Instant::now() < deadline, "a node did not stop in time and was killed");
            thread::sleep(Duration::from_millis(10));
            exits.extend(self.reap());
        }
        match exits.iter().find(|(_, status)| !status.success()) {
            Some((id, status)) => bail!("node {id} did not stop cleanly ({status})"),
            None => Ok(()),
        }
    }
}

impl LocalNode {
    /// Sends `(index, true)` to `started` once the node serves, or `false` if it ends before.
    fn spawn(
        mut command: Command,
        index: usize,
        port: u16,
        started: mpsc::SyncSender<(usize, bool)>,
    ) -> Result<Self> {
        let id = node_id(index);
        let mut child = command.spawn().with_context(|| format!("cannot start node {id}"))?;
        let stdout = BufReader::new(child.stdout.take().expect("stdout is piped"));
        let stderr = BufReader::new(child.stderr.take().expect("stderr is piped"));
        thread::spawn(move || {
            let mut lines = stdout.split(b'\n').map_while(io::Result::ok);
            let _ = started.send((index, lines.any(|line| line == b"ready")));
            lines.for_each(drop);
        });
        let log_copier = thread::spawn(move || {
            for line in stderr.split(b'\n').map_while(io::Result::ok) {
                let _ = writeln!(io::stderr(), "node {id}: {}", String::from_utf8_lossy(&line));
            }
        });
        let address = format!("127.0.0.1:{port}");
        Ok(Self {
            id,
            address,
            pid: child.id(),
            child,
            log_copier: Some(log_copier),
            exited: false,
        })
    }
}

impl Drop for LocalNode {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        // The node's last line may be the reason that it stopped.
        let _ = self.log_copier.take().map(JoinHandle::join);
    }
}

fn serve_command(options: &LocalOptions, settings: &[String]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["serve", "--log-level", options.log_level.as_str()]);
    command.args(settings.iter().flat_map(|setting| ["--override", setting]));
    // Variables that are meant for a real node would give all of these its addresses.
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with(VARIABLE_PREFIX) {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // Out of the terminal's group, so that Ctrl-C reaches only the parent, which stops the nodes.
    command.process_group(0);
    die_with_parent(&mut command);
    if let Some(cores) = &options.cores {
        confine(&mut command, cores)?;
    }
    Ok(command)
}

/// Has the kernel kill the child when the thread that spawns it ends, however that happens.
pub fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    let arrange = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have gone before the signal was asked for.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: between fork and exec the closure makes system calls only, and does not allocate.
    unsafe { command.pre_exec(arrange) };
}

fn confine(command: &mut Command, cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for &core in cores {
        ensure!(core < CpuSet::MAX_CPU, "there is no core {core}");
        set.set(core);
    }
    // SAFETY: between fork and exec the closure makes one system call, and does not allocate.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &set)?)) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_divided_or_else_dealt_in_turn() {
        let cores = [0, 1, 2, 3, 8, 9, 10];
        assert_eq!([0, 1, 2].map(|index| share(&cores, index, 3)), [[0, 1], [2, 3], [8, 9]]);
        assert_eq!([0, 1, 2].map(|index| share(&[4, 5], index, 3)), [[4], [5], [4]]);
    }
}
