//! A cluster of real processes that a test can break and mend.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use corelane::config::allowed_cores;
use corelane::node::listeners::ReservedPort;
use rustix::process::Signal;

use super::proxy::{Flow, Pids, Proxy};
use super::{Process, Scratch, corelane, corelane_at, gate};

/// The id of the first separate controller. Brokers count from 1.
const FIRST_CONTROLLER: i32 = 100;

/// What cluster to start.
pub struct Layout {
    brokers: i32,
    separate_controllers: i32,
    proxied: bool,
    gated: bool,
    /// For one node, or for all.
    settings: Vec<(Option<i32>, String)>,
}

/// Nodes keep their ports and their data over restarts. `TEST_LOG_LEVEL=debug` makes them say more.
pub struct Cluster {
    nodes: BTreeMap<i32, Node>,
    pids: Pids,
    gated: bool,
    /// Last, so that the nodes are gone before their data is.
    pub scratch: Scratch,
}

struct Node {
    /// Every run so far, for its log. Only the last can be alive.
    runs: Vec<Process>,
    running: bool,
    settings: Vec<String>,
    client: Option<ReservedPort>,
    controller: Option<ReservedPort>,
    proxy: Option<Proxy>,
    is_mounted: bool,
    /// If it is not the one that was just built.
    binary: Option<PathBuf>,
}

impl Layout {
    /// Nodes 1 to `nodes`, each both broker and controller.
    pub fn combined(nodes: i32) -> Self {
        Self::separate(nodes, 0)
    }

    /// Brokers from 1 and controllers from 100.
    pub fn separate(brokers: i32, controllers: i32) -> Self {
        Self {
            brokers,
            separate_controllers: controllers,
            proxied: false,
            gated: false,
            settings: Vec::new(),
        }
    }

    /// Sets `key=value` on every node.
    pub fn with(mut self, setting: &str) -> Self {
        self.settings.push((None, setting.into()));
        self
    }

    /// Sets `key=value` on one node.
    pub fn with_on(mut self, node: i32, setting: &str) -> Self {
        self.settings.push((Some(node), setting.into()));
        self
    }

    /// Puts a proxy before each inter-broker listener, for [`Cluster::set_flow`].
    pub fn proxied(self) -> Self {
        Self { proxied: true, ..self }
    }

    /// Puts a gate before each node's disk, for [`Cluster::hold_syncs`].
    pub fn gated(self) -> Self {
        Self { gated: true, ..self }
    }

    /// Starts every node and waits until all serve.
    pub fn start(self) -> Cluster {
        let mut cluster = self.stopped();
        cluster.start_all();
        cluster
    }

    /// Lays the cluster out, and leaves starting its nodes to the test.
    pub fn stopped(self) -> Cluster {
        let scratch = Scratch::new();
        let pids = Pids::default();
        let reserve = |wanted: bool| wanted.then(|| ReservedPort::new().unwrap());
        let controllers = (FIRST_CONTROLLER..).take(self.separate_controllers as usize);
        let mut nodes = BTreeMap::new();
        for id in (1..=self.brokers).chain(controllers) {
            let is_broker = id < FIRST_CONTROLLER;
            let node = Node {
                runs: Vec::new(),
                running: false,
                is_mounted: false,
                settings: Vec::new(),
                client: reserve(is_broker),
                controller: reserve(!is_broker || self.separate_controllers == 0),
                proxy: reserve(is_broker && self.proxied).map(|port| Proxy::start(port, &pids)),
                binary: None,
            };
            nodes.insert(id, node);
        }
        let voter = |(id, node): (&i32, &Node)| {
            Some(format!("{id}@127.0.0.1:{}", node.controller.as_ref()?.port))
        };
        let voters = nodes.iter().filter_map(voter).collect::<Vec<_>>().join(",");
        for (&id, node) in &mut nodes {
            let own = self.settings.iter().filter(|(only, _)| only.is_none_or(|only| only == id));
            node.settings = node.base_settings(id, &voters);
            node.settings.extend(own.map(|(_, setting)| setting.clone()));
        }
        Cluster { nodes, pids, gated: self.gated, scratch }
    }
}

impl Node {
    fn base_settings(&self, id: i32, voters: &str) -> Vec<String> {
        let (mut roles, mut listeners, mut settings) = (Vec::new(), Vec::new(), Vec::new());
        if let Some(client) = &self.client {
            roles.push("broker");
            listeners.push(format!("PLAINTEXT://127.0.0.1:{}", client.port));
        }
        if let Some(controller) = &self.controller {
            roles.push("controller");
            listeners.push(format!("CONTROLLER://127.0.0.1:{}", controller.port));
        }
        if let Some(proxy) = &self.proxy {
            listeners.push(format!("PEER://127.0.0.1:{}", proxy.target.port));
            settings.push(format!("advertised.listeners=PEER://127.0.0.1:{}", proxy.port));
            settings.push("listener.security.protocol.map=PEER:PLAINTEXT".into());
            settings.push("inter.broker.listener.name=PEER".into());
        }
        // Two shards exercise the mail between them, and keep a large machine's run like any other.
        let cores: Vec<String> = allowed_cores().iter().take(2).map(usize::to_string).collect();
        settings.extend([
            format!("node.id={id}"),
            format!("process.roles={}", roles.join(",")),
            format!("listeners={}", listeners.join(",")),
            format!("controller.quorum.voters={voters}"),
            format!("log.dirs=node-{id}"),
            format!("shard.cores={}", cores.join(",")),
            // A debug build on a busy machine can be silent for longer than the default.
            "broker.session.timeout.ms=6000".into(),
            "replica.straggler.time.max.ms=600000".into(),
            // Most tests hold a plain connection to a leader, which must then stay the leader.
            "auto.leader.rebalance.enable=false".into(),
        ]);
        settings
    }
}

fn with_settings(mut command: Command, settings: &[String]) -> Command {
    command.args(settings.iter().flat_map(|setting| ["--override", setting]));
    command
}

fn serve(binary: Option<&Path>, settings: &[String]) -> Command {
    let level = env::var("TEST_LOG_LEVEL").unwrap_or("info".into());
    let args = ["serve", "--log-level", &level];
    with_settings(binary.map_or_else(|| corelane(&args), |it| corelane_at(it, &args)), settings)
}

/// Runs `command` in a namespace of its own, in which `disk` is mounted on `point`.
fn with_mount(command: &Command, disk: &Path, point: &Path) -> Command {
    let script = r#"mount --bind "$1" "$2" && shift 2 && exec "$@""#;
    let mut wrapped = Command::new("unshare");
    wrapped.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]).args([disk, point]);
    wrapped.arg(command.get_program()).args(command.get_args());
    wrapped
}

impl Cluster {
    pub fn brokers(&self) -> Vec<i32> {
        self.nodes.keys().copied().filter(|&id| id < FIRST_CONTROLLER).collect()
    }

    /// The brokers that are neither stopped nor paused.
    pub fn running_brokers(&self) -> Vec<i32> {
        self.brokers().into_iter().filter(|id| self.nodes[id].running).collect()
    }

    /// A broker's `host:port` for clients.
    pub fn address(&self, id: i32) -> String {
        format!("127.0.0.1:{}", self.nodes[&id].client.as_ref().expect("a broker").port)
    }

    /// A controller's `host:port` for other nodes.
    pub fn controller_address(&self, id: i32) -> String {
        format!("127.0.0.1:{}", self.nodes[&id].controller.as_ref().expect("a controller").port)
    }

    pub fn wait_for_log(&mut self, id: i32, text: &str) {
        super::wait_until(&format!("node {id} logs {text:?}"), || {
            self.process(id).stderr().contains(text)
        });
    }

    pub fn bootstrap_servers(&self) -> String {
        self.running_brokers().into_iter().map(|id| self.address(id)).collect::<Vec<_>>().join(",")
    }

    pub fn data_dir(&self, id: i32) -> PathBuf {
        self.scratch.join(format!("node-{id}"))
    }

    /// The node's latest run.
    pub fn process(&mut self, id: i32) -> &mut Process {
        self.node(id).runs.last_mut().expect("the node was started")
    }

    fn node(&mut self, id: i32) -> &mut Node {
        self.nodes.get_mut(&id).expect("the cluster has this node")
    }

    /// Sets `key=value` from the node's next start on.
    pub fn set(&mut self, id: i32, setting: &str) {
        self.node(id).settings.push(setting.into());
    }

    /// Runs another release from the node's next start on, or with `None` this one again.
    pub fn set_binary(&mut self, id: i32, binary: Option<&Path>) {
        self.node(id).binary = binary.map(Path::to_owned);
    }

    /// The directory that [`Self::set_mounted`] mounts on the node's data directory.
    pub fn disk(&self, id: i32) -> PathBuf {
        self.scratch.join(format!("disk-{id}"))
    }

    /// Counts from the node's next start on.
    pub fn set_mounted(&mut self, id: i32, is_mounted: bool) {
        [self.disk(id), self.data_dir(id)].iter().for_each(|it| fs::create_dir_all(it).unwrap());
        self.node(id).is_mounted = is_mounted;
    }

    /// Starts a command that takes the settings of a stopped node.
    pub fn spawn_offline(&self, id: i32, args: &[&str]) -> Process {
        Process::spawn(
            &self.scratch,
            "tool",
            with_settings(corelane(args), &self.nodes[&id].settings),
        )
    }

    /// Starts a node without waiting for it, as one must while there is no quorum.
    pub fn spawn(&mut self, id: i32) -> &mut Process {
        let previous = self.node(id).runs.last_mut();
        assert!(previous.is_none_or(|run| run.exit_status().is_some()), "node {id} is running");
        let Node { settings, binary, .. } = &self.nodes[&id];
        let mut command = if self.gated {
            gate::serve(settings, &self.gate(id))
        } else {
            serve(binary.as_deref(), settings)
        };
        if self.nodes[&id].is_mounted {
            command = with_mount(&command, &self.disk(id), &self.data_dir(id));
        }
        let run = Process::spawn(&self.scratch, &format!("node-{id}"), command);
        self.pids.lock().unwrap().insert(id, run.pid());
        self.node(id).runs.push(run);
        self.node(id).running = true;
        self.process(id)
    }

    /// Starts a node and waits until it serves.
    pub fn start(&mut self, id: i32) {
        self.spawn(id).wait_ready();
    }

    /// Starts every node that is down, and waits until they serve.
    pub fn start_all(&mut self) {
        let down = self.nodes_where(|alive| !alive);
        for &id in &down {
            self.spawn(id);
        }
        for id in down {
            self.process(id).wait_ready();
        }
    }

    fn nodes_where(&mut self, wanted: fn(bool) -> bool) -> Vec<i32> {
        let alive =
            |node: &mut Node| node.runs.last_mut().is_some_and(|r| r.exit_status().is_none());
        self.nodes.iter_mut().filter_map(|(&id, node)| wanted(alive(node)).then_some(id)).collect()
    }

    /// `kill -9`.
    pub fn kill(&mut self, id: i32) {
        self.kill_together(&[id]);
    }

    pub fn kill_all(&mut self) {
        let alive = self.nodes_where(|alive| alive);
        self.kill_together(&alive);
    }

    /// `kill -9`, leaving none of the nodes time to react to another's death.
    pub fn kill_together(&mut self, ids: &[i32]) {
        for &id in ids {
            self.process(id).signal(Signal::KILL);
        }
        for &id in ids {
            self.process(id).wait_exit();
            self.node(id).running = false;
        }
    }

    /// SIGTERM, which must end in a clean exit.
    pub fn stop(&mut self, id: i32) {
        self.process(id).signal(Signal::TERM);
        let status = self.process(id).wait_exit();
        assert!(status.success(), "node {id} did not stop cleanly: {status}");
        self.node(id).running = false;
    }

    /// SIGSTOP: the node falls silent, and its connections stay open.
    pub fn pause(&mut self, id: i32) {
        self.process(id).pause();
        self.node(id).running = false;
    }

    pub fn resume(&mut self, id: i32) {
        self.process(id).signal(Signal::CONT);
        self.node(id).running = true;
    }

    /// Shapes, in both directions, the present and future connections that `follower` makes to
    /// `leader`. Heartbeats and clients take other paths.
    pub fn set_flow(&self, follower: i32, leader: i32, flow: Flow) {
        self.proxy(leader).set(follower, flow);
    }

    /// How many bytes have passed between the two, in both directions.
    pub fn traffic(&self, follower: i32, leader: i32) -> usize {
        self.proxy(leader).traffic(follower)
    }

    fn proxy(&self, id: i32) -> &Proxy {
        self.nodes[&id].proxy.as_ref().expect("the layout is proxied")
    }
}

impl Drop for Cluster {
    /// A crash must fail the test, even one that the other nodes covered for.
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        for (id, node) in &mut self.nodes {
            for run in &mut node.runs {
                let crashed = run.exit_status().is_some_and(|status| {
                    status.signal().is_some_and(|signal| signal != libc::SIGKILL)
                });
                assert!(!crashed, "node {id} crashed");
            }
        }
    }
}
