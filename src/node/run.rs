//! A node's life: recover, start the control thread and the shards, wait, and stop in order.

use std::io::{self, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::data_dir::DataDir;
use super::directory_record::Record;
use super::reserve_file::ReserveFile;
use super::{listeners, preflight};
use crate::config::{NodeConfig, host_and_port};
use crate::log::{self, DataDirectory, Disks, Recovered};
use crate::metadata::DiskContents;
use crate::monitoring::{Monitor, Phase};
use crate::quorum::{self, BrokerSetup, Control, DirectoryState};
use crate::runtime::{self, Native, ShardThread, WrapDisk};
use crate::security::Security;
use crate::shard::{self, Mailbox};

/// How long a stopping node waits for its leaderships to move.
const LEAVE_DEADLINE: Duration = Duration::from_secs(5);
/// How long it then waits for its clients to turn to the new leaders.
const LINGER_MAX: Duration = Duration::from_secs(1);

/// What the other threads tell the main one. Each sends only a few, which bounds the queue.
enum Event {
    Control(quorum::Event),
    ShardEnded(io::Result<()>),
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(config: NodeConfig) -> Result<()> {
    serve_on(config, |disk| disk)
}

/// As [`serve`], with every shard's disk wrapped.
pub fn serve_on(mut config: NodeConfig, wrap_disk: WrapDisk) -> Result<()> {
    preflight::check(&config)?;
    let security = Security::load(&config)?;
    let shards = Shards::start(&mut config, wrap_disk)?;
    let data_dir = Arc::new(DataDir::open(&mut config)?);
    preflight::make_data_private(&data_dir.disks);
    let reserve_files = ReserveFile::all(&config, &data_dir.disks);
    reserve_files.iter().for_each(ReserveFile::make_room_to_start);
    data_dir.note_start()?;
    let has_fixed_address = config.voters.iter().all(|voter| voter.port != 0);
    let sockets = listeners::bind(&mut config)?;
    sockets.warn_of_open_listeners(&config);
    let config = Arc::new(config);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let http = config.http_listener.as_ref().map(listeners::listen_for_http).transpose()?;
    if let Some(socket) = &http {
        listeners::warn_of_open_http(socket, &config);
        say(&format!("monitoring on http://{}\n", socket.local_addr()?));
    }
    let watch = Monitor::start(config.clone(), security.clone(), http)?;

    let (sender, events) = unbounded_channel();
    let (record, state) = Record::open(config.clone(), data_dir.clone(), has_fixed_address);
    let mut node = Node::start(
        &config,
        &security,
        (&data_dir, record, state),
        sockets,
        shards,
        watch,
        sender,
    )?;
    reserve_files.into_iter().try_for_each(ReserveFile::start_resizing)?;
    let outcome = runtime.block_on(node.run(&config, events));
    // A metrics task may be waiting for a frozen broker, so do not wait for tasks.
    runtime.shutdown_background();
    outcome?;
    // A full disk must not turn a clean stop into a failure.
    if let Err(error) = data_dir.note_clean_stop() {
        tracing::warn!("{error:#}");
    }
    Ok(())
}

/// The shards' threads and mailboxes, before recovery.
struct Shards {
    threads: Vec<ShardThread>,
    mailboxes: Arc<[Arc<Mailbox<Native>>]>,
    wrap_disk: WrapDisk,
}

impl Shards {
    /// Sets `config.io_backend` to the one that they run on.
    fn start(config: &mut NodeConfig, wrap_disk: WrapDisk) -> Result<Self> {
        if !config.is_broker {
            return Ok(Self { threads: Vec::new(), mailboxes: Arc::new([]), wrap_disk });
        }
        let mailboxes: Arc<[Arc<Mailbox<Native>>]> =
            config.shard_cores.iter().map(|_| Arc::default()).collect();
        let doorbells: Vec<_> = mailboxes.iter().map(|mailbox| mailbox.doorbell.clone()).collect();
        let (backend, threads) = ShardThread::start_all(config, &doorbells)?;
        config.io_backend = Some(backend);
        Ok(Self { threads, mailboxes, wrap_disk })
    }
}

struct Node {
    control: Control,
    mailboxes: Arc<[Arc<Mailbox<Native>>]>,
    /// The shards that still get images. All must stop at the same image, or a topic that was
    /// recreated could wait for a directory that another shard never removes.
    recipients: Arc<Mutex<Vec<Arc<Mailbox<Native>>>>>,
    watch: Arc<Monitor>,
}

impl Node {
    fn start(
        config: &Arc<NodeConfig>,
        security: &Arc<Security>,
        (data_dir, record, state): (&DataDir, Record, DirectoryState),
        sockets: listeners::Bound,
        Shards { threads, mailboxes, wrap_disk }: Shards,
        watch: Arc<Monitor>,
        events: UnboundedSender<Event>,
    ) -> Result<Self> {
        let disks = &data_dir.disks;
        let recovered =
            if config.is_broker { recover(config, disks, wrap_disk)? } else { Vec::new() };
        data_dir.note_recovery()?;
        let (controller_sockets, client_sockets): (Vec<_>, Vec<_>) =
            sockets.listen()?.into_iter().partition(|(listener, _)| listener.is_controller);

        let recipients = Arc::new(Mutex::new(mailboxes.to_vec()));
        let (readers, watcher) = (recipients.clone(), watch.clone());
        let broker = config.is_broker.then(|| BrokerSetup {
            suspect_partitions: recovered.iter().flat_map(|shard| shard.suspects()).collect(),
            disks: disk_contents(disks, &recovered),
            failed_disks: disks.offline_ids(),
            lost_disks: data_dir.lost_directories(),
            images: Box::new(move |image, epoch| {
                for mailbox in readers.lock().expect("its holders do not panic").iter() {
                    let image = image.clone();
                    mailbox.post(move |shard| shard.apply_image(image, epoch));
                }
                watcher.on_image(&image);
            }),
        });
        let sender = events.clone();
        let setup = quorum::Setup {
            config: config.clone(),
            security: security.clone(),
            directory: data_dir.directory_id(),
            cluster: data_dir.cluster_id(),
            state,
            record: Arc::new(record),
            controller_listeners: controller_sockets
                .into_iter()
                .map(|(_, socket)| socket)
                .collect(),
            broker,
        };
        let control =
            quorum::start(setup, Box::new(move |event| drop(sender.send(Event::Control(event)))))?;

        let mut listeners: Vec<_> =
            client_sockets.into_iter().map(|(listener, socket)| (listener.name, socket)).collect();
        for (index, (recovered, thread)) in recovered.into_iter().zip(threads).enumerate() {
            let setup = shard::Setup {
                index,
                config: config.clone(),
                security: security.clone(),
                plan: shard::MemoryPlan::new(config.shard_memory_bytes),
                recovered,
                mailboxes: mailboxes.clone(),
                controller: control.link(),
                handler: crate::api::handler,
            };
            let (sender, listeners) = (events.clone(), std::mem::take(&mut listeners));
            thread.run(wrap_disk, async move |runtime| {
                drop(sender.send(Event::ShardEnded(run_shard(runtime, setup, listeners).await)));
                // Other threads may still post mail, and wait for the answer.
                std::future::pending().await
            });
        }
        watch.on_shards_started(mailboxes.clone(), control.link());
        Ok(Self { control, mailboxes, recipients, watch })
    }

    async fn run(
        &mut self,
        config: &NodeConfig,
        mut events: UnboundedReceiver<Event>,
    ) -> Result<()> {
        let mut stops =
            StopSignals(signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut metrics_wanted = signal(SignalKind::user_defined1())?;
        for listener in &config.listeners {
            let host = if listener.bind_host.is_empty() { "0.0.0.0" } else { &listener.bind_host };
            say(&format!(
                "listening on {}://{}\n",
                listener.name,
                host_and_port(host, listener.bind_port)
            ));
        }
        loop {
            tokio::select! {
                () = stops.next() => break,
                _ = metrics_wanted.recv() => self.print_metrics(),
                Some(event) = events.recv() => match event {
                    Event::Control(quorum::Event::Ready) => {
                        self.watch.enter(Phase::Serving);
                        say("ready\n");
                    }
                    Event::Control(quorum::Event::Fatal(error)) => return Err(error),
                    Event::ShardEnded(result) => result.context(DISK_FAILED)?,
                },
            }
        }

        tracing::info!("stopping");
        self.watch.enter(Phase::Stopping);
        if config.controlled_shutdown {
            self.control.leave(LEAVE_DEADLINE);
            self.linger().await;
        }
        self.recipients.lock().expect("its holders do not panic").clear();
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(|shard| shard.stop()));
        let mut running = self.mailboxes.len();
        while running > 0 {
            tokio::select! {
                () = stops.next() => bail!("stopped before the last checkpoint; the next start replays the journal"),
                Some(event) = events.recv() => if let Event::ShardEnded(result) = event {
                    result.context(DISK_FAILED)?;
                    running -= 1;
                },
            }
        }
        Ok(())
    }

    async fn linger(&self) {
        let (lingers, mut all_done) = unbounded_channel::<()>();
        for mailbox in self.mailboxes.iter() {
            let lingers = lingers.clone();
            mailbox.post(|shard| {
                let owned = shard.clone();
                shard.spawn(async move {
                    owned.until_clients_are_quiet().await;
                    drop(lingers);
                });
            });
        }
        drop(lingers);
        let _ = tokio::time::timeout(LINGER_MAX, all_done.recv()).await;
    }

    fn print_metrics(&self) {
        let watch = self.watch.clone();
        tokio::spawn(async move {
            match watch.metrics().await {
                Ok(text) => say(&text),
                Err(error) => tracing::warn!("there are no metrics to print: {error}"),
            }
        });
    }
}

/// Replays the journals, and returns what each shard starts from.
fn recover(config: &NodeConfig, disks: &Arc<Disks>, wrap_disk: WrapDisk) -> Result<Vec<Recovered>> {
    let (shard_count, boot_id) = (config.shard_cores.len(), boot_id()?);
    let run = uuid::Uuid::new_v4().as_u64_pair().1;
    runtime::recover(async |disk| {
        let now_ms = runtime::wall_clock_ms();
        Ok(log::recover(&*wrap_disk(disk), disks, shard_count, run, &boot_id, now_ms).await?)
    })
}

/// What a broker tells the controller of its directories that are online.
pub fn disk_contents(disks: &Disks, recovered: &[Recovered]) -> Vec<DiskContents> {
    let contents = |root| {
        let &DataDirectory { id, applied_version, .. } = disks.directory(root);
        let partitions = recovered.iter().flat_map(|shard| shard.partitions_in(root)).collect();
        DiskContents { id, applied_version, partitions }
    };
    disks.online_roots().map(contents).collect()
}

async fn run_shard(
    runtime: Native,
    setup: shard::Setup<Native>,
    sockets: Vec<(String, TcpListener)>,
) -> io::Result<()> {
    let listen = |(name, socket)| Ok((name, runtime.listen(socket)?));
    let listeners = sockets.into_iter().map(listen).collect::<io::Result<_>>()?;
    shard::start(runtime, setup, listeners).run().await
}

const DISK_FAILED: &str =
    "the disk failed, so the node stops rather than risk records; repair it, then start again";

struct StopSignals(Signal, Signal);

impl StopSignals {
    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

/// Prints to standard output and ignores errors, so that a closed pipe does not stop the node.
fn say(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}

fn boot_id() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    std::fs::read_to_string(path).with_context(|| format!("cannot read {path}; is /proc mounted?"))
}
