//! The tests that every runtime must pass, on the simulated one.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corelane::ids::NodeId;
use corelane::runtime::Runtime;
use futures_channel::oneshot;

use crate::runtimes::{Fixture, runtime_tests};
use crate::sim::{Clock, Executor, Hardware, MemoryDisk, Network, PORT, ROOT, Simulated, Tcp};

runtime_tests!(simulated, on_simulated);

#[test]
#[should_panic = "woken from outside its shard"]
fn a_channel_between_two_shards_fails_the_run() {
    let (executor, network) = (Rc::new(Executor::new(1)), Network::new(Rc::default(), 1));
    let (tcp, disk) = (Rc::new(Tcp::new(network.into(), 1)), MemoryDisk::new(1));
    let hardware = Hardware { node: NodeId(1), disk, executor: executor.clone(), tcp };
    let [waiting, sending] = [1, 2].map(|seed| Simulated::new(hardware.clone(), seed));
    let (sender, receiver) = oneshot::channel();
    waiting.spawn(Box::pin(async { receiver.await.unwrap() }));
    while executor.step() {}
    sending.spawn(Box::pin(async { sender.send(()).unwrap() }));
    while executor.step() {}
}

fn on_simulated(test: impl AsyncFnOnce(Fixture<Simulated>) + 'static) {
    let (node, clock) = (NodeId(1), Rc::<Clock>::default());
    let network = Rc::new(Network::new(clock.clone(), 1));
    network.latency_max.set(Duration::from_micros(100));
    let (tcp, disk) = (Rc::new(Tcp::new(network, 1)), MemoryDisk::new(1));
    tcp.window_bytes.set(100_000);
    let (executor, listener) = (Rc::new(Executor::new(1)), tcp.listen(node));
    let hardware = Hardware { node, disk: disk.clone(), executor: executor.clone(), tcp };
    let task = executor.spawn(async move {
        let (runtime, host) = (Simulated::new(hardware, 1), node.to_string());
        let (doorbell, directory) = (Arc::default(), ROOT.into());
        test(Fixture { runtime, doorbell, listener, host, port: PORT, directory }).await;
    });
    while !task.is_done() {
        if executor.step() | disk.step() {
            clock.advance(Duration::from_micros(10));
        } else {
            clock.advance_to(clock.next_alarm().expect("a wake-up was lost"));
        }
    }
    executor.kill();
}
