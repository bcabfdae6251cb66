//! Starts the real shards of one broker on [`Simulated`] runtimes.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corelane::config::NodeConfig;
use corelane::log::Recovered;
use corelane::metadata::{ControllerLink, Endpoint, OnAnswer, Request};
use corelane::runtime::Runtime;
use corelane::security::Security;
use corelane::shard::{Mailbox, MemoryPlan, Setup};
use send_wrapper::SendWrapper;

use super::machine::ROOT;
use super::runtime::PORT;
use super::{Hardware, Listener, Simulated};

pub type Shard = corelane::shard::Shard<Simulated>;

/// What a shard needs of the control thread, which the tests play.
pub trait ControlThread: 'static {
    fn submit(&self, shard: usize, request: Request, timeout: Duration, on_answer: OnAnswer);

    /// The version of the latest image that the process has.
    fn image_version(&self) -> u64;
}

struct ShardLink {
    shard: usize,
    control: SendWrapper<Rc<dyn ControlThread>>,
}

impl ControllerLink for ShardLink {
    fn submit(&self, request: Request, timeout: Duration, on_answer: OnAnswer) {
        self.control.submit(self.shard, request, timeout, on_answer);
    }

    fn report_progress(&self, _: usize) {}

    fn report_lost_connection(&self) {}

    fn settled_version(&self) -> Option<u64> {
        Some(self.control.image_version())
    }

    fn has_majority(&self) -> bool {
        true
    }
}

/// Where other brokers reach this one.
pub fn endpoint(config: &NodeConfig) -> Endpoint {
    let listener = config.inter_broker_listener.clone();
    Endpoint { listener, host: config.node_id.to_string(), port: PORT }
}

/// Returns the shards, and a count of those that have not made their last checkpoint yet.
pub fn start_shards(
    (hardware, listener): (&Hardware, Listener),
    (config, plan): (Arc<NodeConfig>, MemoryPlan),
    recovered: Vec<Recovered>,
    control: Rc<dyn ControlThread>,
    seed: u64,
) -> (Vec<Rc<Shard>>, Rc<Cell<usize>>) {
    // Fetch sessions take their ids from the thread's generator.
    fastrand::seed(seed);
    let mailboxes: Arc<[Arc<Mailbox<_>>]> = recovered.iter().map(|_| Arc::default()).collect();
    let security = Security::load(&config).unwrap();
    let mut listeners = vec![(config.inter_broker_listener.clone(), listener)];
    let running = Rc::new(Cell::new(recovered.len()));
    let start = |(index, recovered)| {
        let control = SendWrapper::new(control.clone());
        let setup = Setup {
            index,
            config: config.clone(),
            security: security.clone(),
            plan,
            recovered,
            mailboxes: mailboxes.clone(),
            controller: Arc::new(ShardLink { shard: index, control }),
            handler: corelane::api::handler,
        };
        let runtime = Simulated::new(hardware.clone(), fastrand::u64(..));
        let shard = corelane::shard::start(runtime.clone(), setup, std::mem::take(&mut listeners));
        let (run, running) = (shard.clone().run(), running.clone());
        let disks = shard.storage.disks().clone();
        runtime.spawn(Box::pin(async move {
            // The host ends a process that has lost the last of several disks, even if the others
            // are not listed in this run.
            if let Err(error) = run.await {
                assert!(disks.roots().any(|root| disks.path(root) != Path::new(ROOT)), "{error}");
            }
            running.update(|count| count - 1);
        }));
        shard
    };
    (recovered.into_iter().enumerate().map(start).collect(), running)
}
