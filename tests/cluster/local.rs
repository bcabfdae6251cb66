//! `corelane local`.

use std::fs;
use std::net::TcpListener;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Connection, Consumer, Process, Producer, Scratch, corelane, wait_until};

/// Starts a cluster on free ports, and returns each node's address and process id as printed.
fn local(scratch: &Scratch, nodes: usize, args: &[&str]) -> (Process, Vec<(String, i32)>) {
    let mut command = corelane(&["local", "--port", "0", "--nodes", &nodes.to_string()]);
    command.args(["--override", "broker.session.timeout.ms=6000"]).args(args);
    let mut parent = Process::spawn(scratch, "local", command);
    parent.wait_ready();
    let node = |id| {
        let line = parent.wait_for_line(&format!("node {id} listening on "));
        let (address, pid) = line.trim_end_matches(')').split_once(" (pid ").unwrap();
        (address.to_owned(), pid.parse().unwrap())
    };
    let nodes = (1..=nodes).map(node).collect();
    (parent, nodes)
}

/// An orphan that nobody has reaped yet counts as gone.
fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| !status.contains("zombie"))
}

#[test]
fn three_nodes_outlive_one_of_them_and_stop_on_ctrl_c() {
    let scratch = Scratch::new();
    let (mut parent, nodes) = local(&scratch, 3, &["--override", "num.partitions=2"]);
    let servers = parent.wait_for_line("bootstrap servers: ");
    let producer = Producer::new(&servers, &["enable.idempotence=true"]);
    let mut written = producer.write("orders", 1, &["before"]);
    let mut first = Connection::open(&nodes[0].0).unwrap();
    wait_until("the topic has three replicas", || {
        first.partitions("orders").get(1).is_some_and(|partition| partition.isr == [1, 2, 3])
    });

    kill_process(Pid::from_raw(nodes[1].1).unwrap(), Signal::KILL).unwrap();
    parent.wait_for_line("node 2 has stopped");
    written.extend(producer.write("orders", 1, &["after"]));
    assert_eq!(Consumer::new(&servers, "orders", 1, &[]).read(2), written);

    parent.signal(Signal::INT);
    assert!(parent.wait_exit().success());
    assert!(nodes.iter().all(|&(_, pid)| !is_alive(pid)));
}

#[test]
fn data_stays_for_the_next_run() {
    let scratch = Scratch::new();
    let (mut parent, nodes) = local(&scratch, 3, &["--data-dir", "my data"]);
    let written = Producer::new(&nodes[0].0, &[]).write("orders", 0, &["kept"]);
    parent.signal(Signal::TERM);
    assert!(parent.wait_exit().success());
    assert!(scratch.join("my data/node-3").is_dir());

    let (_parent, nodes) = local(&scratch, 3, &["--data-dir", "my data"]);
    assert_eq!(Consumer::new(&nodes[0].0, "orders", 0, &[]).read(1), written);
}

#[test]
fn the_nodes_die_with_their_parent() {
    let scratch = Scratch::new();
    let (mut parent, nodes) = local(&scratch, 2, &[]);
    assert!(nodes.iter().all(|&(_, pid)| is_alive(pid)));
    parent.signal(Signal::KILL);
    wait_until("the nodes are gone", || nodes.iter().all(|&(_, pid)| !is_alive(pid)));
}

#[test]
fn a_node_that_cannot_start_ends_the_command_with_its_reason() {
    let scratch = Scratch::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let mut parent =
        Process::spawn(&scratch, "local", corelane(&["local", "--nodes", "1", "--port", &port]));
    assert!(parent.wait_refusal().contains("node 1 stopped while starting"));
    assert!(parent.stderr().contains("port is in use"), "{}", parent.stderr());
}

#[test]
fn faulty_overrides_are_refused_before_any_node_starts() {
    let scratch = Scratch::new();
    for (setting, cause) in
        [("node.id=5", "sets node.id itself"), ("num.partition=2", "did you mean")]
    {
        let command = corelane(&["local", "--port", "0", "--override", setting]);
        let error = Process::spawn(&scratch, "local", command).wait_refusal();
        assert!(error.contains(cause), "{error}");
    }
    assert!(!scratch.join("corelane-local").exists());
}
