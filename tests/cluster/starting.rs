//! `corelane serve`: what starts a node, and what stops the start.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use corelane::config::allowed_cores;
use corelane::node::listeners::ReservedPort;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::support::{
    Connection, Consumer, Layout, Process, Producer, Scratch, corelane, numbered, padded, seccomp,
};

const KAFKAS_FILE: &str = include_str!("../fixtures/kafka-server.properties");

/// `corelane serve` on a free port, with these overrides.
fn serve(overrides: &[&str]) -> Command {
    let mut command = corelane(&["serve", "--override", "listeners=PLAINTEXT://127.0.0.1:0"]);
    command.args(overrides.iter().flat_map(|setting| ["--override", setting]));
    command
}

fn started(scratch: &Scratch, command: Command) -> Process {
    let mut node = Process::spawn(scratch, "node", command);
    node.wait_ready();
    node
}

fn address(node: &mut Process, listener: &str) -> String {
    node.wait_for_line(&format!("listening on {listener}://"))
}

#[track_caller]
fn assert_refused(scratch: &Scratch, command: Command, words: &[&str]) {
    let error = Process::spawn(scratch, "refused", command).wait_refusal();
    assert!(words.iter().all(|word| error.contains(word)), "{words:?} in {error}");
}

fn assert_serves(address: &str) {
    let written = Producer::new(address, &[]).write("greetings", 0, &["hello"]);
    assert_eq!(Consumer::new(address, "greetings", 0, &[]).read_to_end(), written);
}

/// The cores to which some thread is pinned.
fn pinned_cores(node: &Process) -> BTreeSet<usize> {
    node.thread_fields("Cpus_allowed_list").iter().filter_map(|list| list.parse().ok()).collect()
}

#[test]
fn the_defaults_are_one_node_on_port_9092() {
    let output = corelane(&["serve", "--check"]).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let settings = String::from_utf8(output.stdout).unwrap();
    for line in [
        "listeners=PLAINTEXT://127.0.0.1:9092,CONTROLLER://127.0.0.1:9093",
        "process.roles=broker,controller",
        "log.dirs=./corelane-data",
    ] {
        assert!(settings.lines().any(|setting| setting == line), "{line} in {settings}");
    }
}

#[test]
fn a_node_serves_without_a_file_with_a_shard_on_each_core() {
    let scratch = Scratch::new();
    let mut node = started(&scratch, serve(&[]));
    assert_serves(&address(&mut node, "PLAINTEXT"));
    assert!(scratch.join("corelane-data/corelane.identity").is_file());
    assert_eq!(pinned_cores(&node), allowed_cores().into_iter().collect());
    node.signal(Signal::INT);
    assert!(node.wait_exit().success());
}

#[test]
fn shard_cores_chooses_the_cores() {
    let scratch = Scratch::new();
    let core = *allowed_cores().last().unwrap();
    let node = started(&scratch, serve(&[&format!("shard.cores={core}"), "node.id=7"]));
    assert_eq!(pinned_cores(&node), BTreeSet::from([core]));
}

#[test]
fn kafkas_own_file_starts_a_node_even_when_saved_on_windows() {
    let scratch = Scratch::new();
    let [client, controller] = [(); 2].map(|()| ReservedPort::new().unwrap());
    let file = KAFKAS_FILE
        .replace(":9092", &format!(":{}", client.port))
        .replace(":9093", &format!(":{}", controller.port))
        .replace("/tmp/kraft-combined-logs", "logs")
        .replace('\n', "  \r\n");
    fs::write(scratch.join("server.properties"), format!("\u{feff}{file}my.plug.in=1")).unwrap();
    let node = started(&scratch, corelane(&["serve", "server.properties"]));
    assert_serves(&format!("localhost:{}", client.port));
    assert!(scratch.join("logs").is_dir());
    for key in ["num.io.threads", "my.plug.in"] {
        assert_eq!(node.stderr().matches(key).count(), 1, "{key} in {}", node.stderr());
    }
}

#[test]
fn each_client_listener_is_advertised_as_itself() {
    let scratch = Scratch::new();
    let overrides = [
        "listeners=INSIDE://127.0.0.1:0,OUTSIDE://127.0.0.1:0",
        "advertised.listeners=OUTSIDE://localhost:0",
        "listener.security.protocol.map=INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,UNUSED:SSL",
        "broker.rack=left",
    ];
    let mut node = started(&scratch, serve(&overrides));
    for (listener, host) in [("INSIDE", "127.0.0.1"), ("OUTSIDE", "localhost")] {
        let mut connection = Connection::open(&address(&mut node, listener)).unwrap();
        let port = connection.stream.peer_addr().unwrap().port();
        let brokers = connection.metadata(&[]).brokers;
        let told: Vec<_> = brokers.iter().map(|b| (&*b.host, b.port, b.rack.as_deref())).collect();
        assert_eq!(told, [(host, port.into(), Some("left"))]);
    }
}

#[test]
fn brokers_and_a_separate_controller_form_a_cluster() {
    let mut cluster = Layout::separate(2, 1).proxied().start();
    cluster.create_topic("orders", 1, 2, &[]);
    let values = numbered("order", 0..10);
    cluster.producer(&[]).write("orders", 0, &values);
    cluster.stop(cluster.leader("orders", 0));
    assert_eq!(cluster.values("orders", 0), values);
}

#[test]
fn a_faulty_setting_stops_the_start_before_anything_is_created() {
    let scratch = Scratch::new();
    for (setting, cause) in [
        ("min.insync.replica=2", "did you mean min.insync.replicas?"),
        ("num.partitions=six", "num.partitions is \"six\""),
        ("listeners=PLAINTEXT://0.0.0.0:0", "advertised as 0.0.0.0"),
        ("listeners=SSL://127.0.0.1:0", "uses TLS and has no certificate"),
        ("node.id", "--override takes key=value"),
    ] {
        assert_refused(&scratch, serve(&[setting]), &[cause]);
    }
    assert_refused(&scratch, corelane(&["serve", "absent"]), &["cannot read", "\"absent\""]);
    assert!(!scratch.join("corelane-data").exists());
}

#[test]
fn a_port_in_use_stops_the_start() {
    let scratch = Scratch::new();
    let other_program = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut other_node = started(&scratch, serve(&["log.dirs=other"]));
    let taken =
        [other_program.local_addr().unwrap().to_string(), address(&mut other_node, "PLAINTEXT")];
    for address in taken {
        let listeners = format!("listeners=PLAINTEXT://{address}");
        assert_refused(&scratch, serve(&[&listeners]), &[&address, "port is in use"]);
    }
}

#[test]
fn a_directory_serves_one_process_and_one_node_id() {
    let scratch = Scratch::new();
    let mut first = started(&scratch, serve(&[]));
    assert_refused(&scratch, serve(&[]), &["corelane-data", "in use"]);
    assert_serves(&address(&mut first, "PLAINTEXT"));
    drop(first);
    assert_refused(&scratch, serve(&["node.id=2"]), &["belongs to node 1"]);
    let mut again = started(&scratch, serve(&[]));
    let records = Consumer::new(&address(&mut again, "PLAINTEXT"), "greetings", 0, &[]).read(1);
    assert_eq!(records[0].value, "hello");
}

#[test]
fn a_directory_of_another_cluster_stops_the_start() {
    let mut other = Layout::combined(1).start();
    other.stop(1);
    let mut cluster = Layout::separate(1, 1).stopped();
    cluster.start(100);
    cluster.set(1, &format!("log.dirs={}", other.data_dir(1).display()));
    let error = cluster.spawn(1).wait_refusal();
    assert!(error.contains("cluster"), "{error}");
}

#[test]
fn a_lone_node_that_has_lost_its_metadata_asks_for_it_and_starts_once_it_is_back() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.producer(&[]).write("orders", 0, &["kept"]);
    cluster.stop(1);
    let (quorum, backup) = (cluster.data_dir(1).join("quorum"), cluster.scratch.join("backup"));
    fs::rename(&quorum, &backup).unwrap();
    let error = cluster.spawn(1).wait_refusal();
    assert!(error.contains("restore") && error.contains("quorum\" from a backup"), "{error}");
    fs::remove_dir_all(&quorum).unwrap();
    fs::rename(&backup, &quorum).unwrap();
    cluster.start(1);
    assert_eq!(cluster.values("orders", 0), ["kept"]);
}

/// Every file and directory under `path`, with its last change and its contents.
fn snapshot(path: &Path) -> BTreeMap<PathBuf, (SystemTime, Option<Vec<u8>>)> {
    let own = (path.into(), (fs::metadata(path).unwrap().modified().unwrap(), fs::read(path).ok()));
    let children = fs::read_dir(path).into_iter().flatten();
    children.flat_map(|entry| snapshot(&entry.unwrap().path())).chain([own]).collect()
}

#[test]
fn kafkas_data_is_left_untouched() {
    let scratch = Scratch::new();
    let logs = scratch.join("kafka-logs");
    fs::create_dir_all(logs.join("orders-0")).unwrap();
    fs::write(logs.join("meta.properties"), "version=1\nnode.id=1\n").unwrap();
    fs::write(logs.join("orders-0/00000000000000000000.log"), "records").unwrap();
    let before = snapshot(&logs);
    assert_refused(&scratch, serve(&["log.dirs=kafka-logs"]), &["kafka-logs", "Kafka's own data"]);
    assert_eq!(snapshot(&logs), before);
}

/// `corelane serve` in a process that `restrict` has changed. It may only make system calls.
fn serve_restricted(restrict: impl FnMut() -> io::Result<()> + Send + Sync + 'static) -> Command {
    let mut command = serve(&[]);
    // SAFETY: system calls are all that the callers make between fork and exec.
    unsafe { command.pre_exec(restrict) };
    command
}

fn backend_in_metrics(node: &mut Process) -> String {
    node.signal(Signal::USR1);
    node.wait_for_line("corelane_io_backend_info{backend=\"").replace("\"} 1", "")
}

/// The lines of the log that name the runtime.
fn announcements(node: &Process) -> Vec<String> {
    node.stderr().lines().filter(|line| line.contains(" using ")).map(String::from).collect()
}

/// Where `restricted` refuses io_uring, a node serves without it and gives the reason in `words`,
/// unless it is told to insist.
#[track_caller]
fn assert_falls_back(restricted: impl Fn() -> Command, words: &[&str]) {
    let scratch = Scratch::new();
    let mut insisting = restricted();
    insisting.args(["--override", "io.backend=io_uring"]);
    assert_refused(&scratch, insisting, &[words, &["io.backend is io_uring"]].concat());
    assert!(!scratch.join("corelane-data").exists());

    let mut node = started(&scratch, restricted());
    assert_serves(&address(&mut node, "PLAINTEXT"));
    let [line] = &announcements(&node)[..] else { panic!("{}", node.stderr()) };
    assert!(line.contains("portable") && words.iter().all(|word| line.contains(word)), "{line}");
    assert_eq!(backend_in_metrics(&mut node), "portable");
    assert_eq!(pinned_cores(&node), allowed_cores().into_iter().collect());
    node.signal(Signal::TERM);
    assert!(node.wait_exit().success());
}

#[test]
fn an_old_kernel_gets_the_portable_runtime() {
    // Makes uname report Linux 2.6.
    const UNAME26: libc::c_ulong = 0x002_0000;
    let pretend = || {
        // SAFETY: the call takes no pointer.
        let result = unsafe { libc::personality(UNAME26) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    assert_falls_back(|| serve_restricted(pretend), &["Linux 2.6", "too old", "5.8 or later"]);
}

#[test]
fn a_seccomp_filter_on_any_of_io_urings_calls_gets_the_portable_runtime() {
    for call in seccomp::IO_URING_CALLS {
        let words = ["io_uring is blocked", "seccomp", "kernel.io_uring_disabled"];
        assert_falls_back(|| serve_restricted(move || seccomp::block(call)), &words);
    }
}

#[test]
fn a_low_hard_limit_on_locked_memory_gets_the_portable_runtime() {
    let low = Rlimit { current: Some(64 * 1024), maximum: Some(64 * 1024) };
    let restricted = || serve_restricted(move || Ok(setrlimit(Resource::Memlock, low)?));
    assert_falls_back(restricted, &["is 64 KiB", "ulimit -l 8192", "LimitMEMLOCK"]);
}

/// Otherwise a run of the tests could fall back unnoticed, and leave io_uring untested.
#[test]
fn auto_takes_io_uring_unless_the_tests_block_it() {
    let scratch = Scratch::new();
    let mut node = started(&scratch, serve(&[]));
    let expected = if seccomp::is_on_for_all() { "portable" } else { "io_uring" };
    assert_eq!(backend_in_metrics(&mut node), expected);
    assert_eq!(announcements(&node).len(), 1, "{}", node.stderr());
}

#[test]
fn each_runtime_goes_on_from_where_the_other_was_killed() {
    let scratch = Scratch::new();
    let mut written = Vec::new();
    for backend in ["auto", "portable", "auto"] {
        let mut node = started(&scratch, serve(&[&format!("io.backend={backend}")]));
        assert!(backend == "auto" || backend_in_metrics(&mut node) == backend);
        let address = address(&mut node, "PLAINTEXT");
        written.extend(Producer::new(&address, &[]).write("t", 0, &padded(backend, 0..40, 50_000)));
        assert_eq!(Consumer::new(&address, "t", 0, &[]).read_to_end(), written);
        node.signal(Signal::KILL);
        node.wait_exit();
    }
}

#[test]
fn tune_says_which_runtime_a_node_would_get() {
    let finding = |is_blocked: bool, setting: &str| {
        let scratch = Scratch::new();
        let mut command = corelane(&["tune", "--json", "--override", setting]);
        if is_blocked {
            seccomp::block_io_uring(&mut command);
        }
        let output = command.current_dir(scratch.path()).output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let mut items = report["items"].as_array().unwrap().iter();
        items.find(|item| item["name"] == "io-backend").unwrap()["findings"][0].clone()
    };
    let (allowed, blocked) = (finding(false, "io.backend=auto"), finding(true, "io.backend=auto"));
    assert_eq!([&allowed["state"], &allowed["current"]], ["ok", "io_uring"]);
    assert_eq!([&blocked["state"], &blocked["current"]], ["by_hand", "portable"]);
    assert!(blocked["advice"].as_str().unwrap().contains("seccomp"), "{blocked}");
    assert_eq!(finding(false, "io.backend=portable")["current"], "portable");
    assert_eq!(finding(true, "io.backend=io_uring")["current"], "none");
}

#[test]
fn a_low_hard_limit_on_open_files_stops_the_start_with_the_remedy() {
    let low = Rlimit { current: Some(32), maximum: Some(32) };
    let command = serve_restricted(move || Ok(setrlimit(Resource::Nofile, low)?));
    assert_refused(&Scratch::new(), command, &["(ulimit -n) is 32", "LimitNOFILE"]);
}

#[test]
fn recovery_works_within_the_lowest_limit_on_open_files() {
    let (scratch, partitions) = (Scratch::new(), 150);
    let start = || {
        let lowest = Rlimit { current: Some(111), maximum: Some(111) };
        let mut command = serve_restricted(move || Ok(setrlimit(Resource::Nofile, lowest)?));
        command.args(["--override", &format!("num.partitions={partitions}")]);
        command.args(["--override", &format!("shard.cores={}", allowed_cores()[0])]);
        started(&scratch, command)
    };
    let mut node = start();
    let producer = Producer::new(&address(&mut node, "PLAINTEXT"), &[]);
    // One by one, so that they are in the journal only, and more than one write's worth.
    let long = padded("long", 0..60, 10_000);
    let mut expected: Vec<_> = long.iter().flat_map(|one| producer.write("t", 0, &[one])).collect();
    (1..partitions).for_each(|partition| producer.send("t", Some(partition), None, "short"));
    assert!(producer.flush().iter().all(Result::is_ok));
    node.signal(Signal::KILL);
    node.wait_exit();

    let mut node = start();
    let address = address(&mut node, "PLAINTEXT");
    expected.extend(Producer::new(&address, &[]).write("t", 0, &["after"]));
    assert_eq!(Consumer::new(&address, "t", 0, &[]).read_to_end(), expected);
    assert_eq!(Consumer::new(&address, "t", partitions - 1, &[]).read_to_end().len(), 1);
}

#[test]
fn low_soft_limits_are_raised() {
    let scratch = Scratch::new();
    let command = serve_restricted(|| {
        for resource in [Resource::Memlock, Resource::Nofile] {
            setrlimit(resource, Rlimit { current: Some(256), ..getrlimit(resource) })?;
        }
        Ok(())
    });
    let node = started(&scratch, command);
    let limits = fs::read_to_string(format!("/proc/{}/limits", node.pid())).unwrap();
    for name in ["Max open files", "Max locked memory"] {
        let line = limits.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        let soft_and_hard: Vec<&str> = line.split_whitespace().collect();
        assert_eq!(soft_and_hard[0], soft_and_hard[1], "{name}");
    }
}
