//! A node whose syncs a test can hold back.
//!
//! The product has no such switch, so the test binary runs itself as the node, on a wrapped disk.
//! While the gate's file exists, a sync is carried out but its completion is not reported.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{env, fs};

use bytes::Bytes;
use corelane::config::NodeConfig;
use corelane::log::{Disk, File, Io, Mode};

use super::{Cluster, wait_until};

const GATE: &str = "CORELANE_TEST_GATE";
const SETTINGS: &str = "CORELANE_TEST_SETTINGS";

pub fn serve(settings: &[String], gate: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "support::gate::gated_node", "--ignored", "--nocapture"]);
    command.env(GATE, gate).env(SETTINGS, settings.join("\n")).stdin(Stdio::null());
    command
}

#[test]
#[ignore = "the entry point of a node that other tests start"]
fn gated_node() {
    let Ok(settings) = env::var(SETTINGS) else { return };
    let pairs: Vec<_> = settings.lines().map(|line| line.split_once('=').unwrap()).collect();
    let config = NodeConfig::from_pairs(&pairs).unwrap();
    corelane::node::abort_on_panic();
    corelane::node::serve_on(config, |disk| Rc::new(GatedDisk(disk))).unwrap();
}

/// Exists once a sync has waited at the gate.
fn marker(gate: &Path) -> PathBuf {
    gate.with_extension("held")
}

impl Cluster {
    pub(super) fn gate(&self, node: i32) -> PathBuf {
        self.scratch.join(format!("gate-{node}"))
    }

    pub fn hold_syncs(&self, node: i32) {
        let _ = fs::remove_file(marker(&self.gate(node)));
        fs::write(self.gate(node), "").unwrap();
    }

    #[track_caller]
    pub fn wait_for_held_sync(&self, node: i32) {
        wait_until("a sync is held back", || marker(&self.gate(node)).exists());
    }

    pub fn release_syncs(&self, node: i32) {
        fs::remove_file(self.gate(node)).unwrap();
    }
}

fn behind_gate(sync: Io<()>) -> Io<()> {
    Box::pin(async move {
        sync.await?;
        let gate = PathBuf::from(env::var_os(GATE).unwrap());
        while gate.exists() {
            fs::write(marker(&gate), "")?;
            corelane::runtime::native_sleep_until(Instant::now() + Duration::from_millis(10)).await;
        }
        Ok(())
    })
}

struct GatedDisk(Rc<dyn Disk>);

impl Disk for GatedDisk {
    fn open(&self, path: &Path, mode: Mode) -> Io<Rc<dyn File>> {
        let opening = self.0.open(path, mode);
        Box::pin(
            async move { Ok(Rc::new(GatedFile { file: opening.await?, mode }) as Rc<dyn File>) },
        )
    }

    fn create_dir(&self, path: &Path) -> Io<()> {
        self.0.create_dir(path)
    }

    fn list(&self, path: &Path) -> Io<Vec<(String, u64)>> {
        self.0.list(path)
    }

    fn remove(&self, path: &Path) -> Io<()> {
        self.0.remove(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        self.0.rename(from, to)
    }

    fn sync_dir(&self, path: &Path) -> Io<()> {
        self.0.sync_dir(path)
    }
}

struct GatedFile {
    file: Rc<dyn File>,
    mode: Mode,
}

impl File for GatedFile {
    fn write(self: Rc<Self>, position: u64, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Io<()> {
        let write = self.file.clone().write(position, len, fill);
        if self.mode == Mode::WriteThrough { behind_gate(write) } else { write }
    }

    fn write_parts(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        let write = self.file.clone().write_parts(position, parts);
        if self.mode == Mode::WriteThrough { behind_gate(write) } else { write }
    }

    fn allocate(self: Rc<Self>, bytes: Range<u64>) -> Io<()> {
        self.file.clone().allocate(bytes)
    }

    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        self.file.clone().read(position, len)
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        behind_gate(self.file.clone().sync())
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        self.file.clone().set_len(len)
    }
}
