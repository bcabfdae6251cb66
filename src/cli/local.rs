//! `corelane local`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

pub use super::local_cluster::{LocalCluster, LocalOptions};

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes to run, each both broker and controller
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=32))]
    nodes: u16,
    /// Node 1's port; the other nodes' follow, then the controllers'. 0 takes free ports
    #[arg(long, default_value_t = 9092)]
    port: u16,
    /// Where the nodes keep their data, which stays for the next run
    #[arg(long, value_name = "DIR", default_value = "./corelane-local")]
    data_dir: PathBuf,
    /// Set one key on every node; may be repeated
    #[arg(long = "override", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "warn")]
    log_level: Level,
}

pub fn run(args: Args) -> Result<()> {
    let mut cluster = LocalCluster::start(&LocalOptions {
        first_port: args.port,
        overrides: args.overrides,
        log_level: args.log_level,
        ..LocalOptions::new(args.nodes, args.data_dir)
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(supervise(&mut cluster))?;
    cluster.stop()
}

/// Returns when the user asks to stop. A node that dies is reported, and the others carry on.
async fn supervise(cluster: &mut LocalCluster) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child_changed = signal(SignalKind::child())?;
    announce(cluster)?;
    loop {
        for (id, status) in cluster.reap() {
            let _ = writeln!(io::stdout(), "node {id} has stopped ({status})");
        }
        if !cluster.is_running() {
            bail!("every node has stopped");
        }
        tokio::select! {
            _ = interrupt.recv() => return Ok(()),
            _ = terminate.recv() => return Ok(()),
            _ = child_changed.recv() => {}
        }
    }
}

fn announce(cluster: &LocalCluster) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for node in cluster.nodes() {
        writeln!(out, "node {} listening on {} (pid {})", node.id, node.address, node.pid)?;
    }
    writeln!(out, "bootstrap servers: {}", cluster.bootstrap_servers())?;
    writeln!(out, "ready; Ctrl-C stops the cluster")
}
