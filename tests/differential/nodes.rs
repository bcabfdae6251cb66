//! One node of each kind, with the same settings.

use std::fs;
use std::process::Command;

use corelane::config::allowed_cores;
use corelane::node::listeners::ReservedPort;

use crate::side::is_serving;
use crate::support::{Process, Scratch, corelane, wait_until};

const SHARED_SETTINGS: &str = "\
node.id=1
process.roles=broker,controller
controller.listener.names=CONTROLLER
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,GUEST:SASL_PLAINTEXT
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
listener.name.guest.sasl.enabled.mechanisms=PLAIN
listener.name.guest.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \
    required user_nobody=secret user_viewer=secret;
connection.failed.authentication.delay.ms=0
broker.rack=north
num.partitions=2
offsets.topic.num.partitions=3
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
share.coordinator.state.topic.num.partitions=1
group.initial.rebalance.delay.ms=0
";

pub struct Node {
    process: Process,
    /// For clients that may do everything, for those that log in, and for the controller.
    ports: [ReservedPort; 3],
}

impl Node {
    pub fn kafka(scratch: &Scratch) -> Self {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/kafka"));
        // The run is too short to repay the optimising compiler.
        command.arg("server").env("KAFKA_HEAP_OPTS", "-Xmx512M -XX:TieredStopAtLevel=1");
        // Its assignor must run within the heartbeat, or replies would depend on timing.
        let settings = "group.consumer.assignment.interval.ms=0\n\
                        group.consumer.assignor.offload.enable=false\n\
                        group.share.assignment.interval.ms=0\n\
                        group.share.assignor.offload.enable=false\n\
                        transaction.abort.timed.out.transaction.cleanup.interval.ms=100\n\
                        log.initial.task.delay.ms=3600000\n\
                        log.cleaner.dedupe.buffer.size=8388608";
        Self::start(scratch, "kafka", command, settings)
    }

    pub fn corelane(scratch: &Scratch) -> Self {
        // Two shards, so that requests are split and their replies put together again.
        let cores: Vec<_> = allowed_cores().iter().take(2).map(usize::to_string).collect();
        let settings = format!("shard.cores={}", cores.join(","));
        Self::start(scratch, "corelane", corelane(&["serve"]), &settings)
    }

    fn start(scratch: &Scratch, name: &str, mut command: Command, own_settings: &str) -> Self {
        let ports = [(); 3].map(|()| ReservedPort::new().unwrap());
        let [client, guest, controller] = ports.each_ref().map(|reserved| reserved.port);
        let settings = format!(
            "{SHARED_SETTINGS}{own_settings}\n\
             listeners=PLAINTEXT://127.0.0.1:{client},GUEST://127.0.0.1:{guest},\
             CONTROLLER://127.0.0.1:{controller}\n\
             controller.quorum.voters=1@127.0.0.1:{controller}\n\
             log.dirs={name}-data/a,{name}-data/b\n"
        );
        let file = scratch.join(format!("{name}.properties"));
        fs::write(&file, settings).unwrap();
        command.arg(file);
        Self { process: Process::spawn(scratch, name, command), ports }
    }

    pub fn port(&self) -> u16 {
        self.ports[0].port
    }

    pub fn ports(&self) -> [u16; 2] {
        [self.port(), self.ports[1].port]
    }

    pub fn assert_running(&mut self) {
        assert_eq!(self.process.exit_status(), None, "the node has ended");
    }

    pub fn wait_ready(&mut self) {
        wait_until("the node serves", || {
            self.assert_running();
            is_serving(self.port())
        });
    }
}
