//! The tests that every runtime must pass, on the simulated one.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corelane::ids::NodeId;

use crate::runtimes::{Fixture, runtime_tests};
use crate::sim::{Clock, Executor, Hardware, MemoryDisk, Network, PORT, ROOT, Simulated, Tcp};

runtime_tests!(simulated, on_simulated);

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
