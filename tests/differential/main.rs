//! Sends one seeded sequence of requests to Corelane and to Apache Kafka, and compares the replies.
//!
//! `SEED=7 cargo test --test differential` runs another sequence.

mod batches;
mod cases;
mod compare;
mod exceptions;
mod fields;
mod nodes;
#[path = "../cluster/security/requests.rs"]
mod requests;
mod side;
mod tree;

#[allow(dead_code)]
#[path = "../cluster/support"]
mod support {
    mod process;
    mod scratch;
    mod seccomp;
    mod wait;

    pub use process::{Process, corelane};
    pub use scratch::Scratch;
    pub use wait::{PATIENCE, wait_for, wait_until};
}

use std::time::SystemTime;
use std::{env, fs, thread};

use nodes::Node;
use side::{Plan, Side};
use support::Scratch;

#[test]
fn corelane_answers_as_kafka_does() {
    let seed = env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED must be a number"));
    let started_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let scratch = Scratch::new();
    let (mut kafka, mut corelane) = (Node::kafka(&scratch), Node::corelane(&scratch));
    corelane.wait_ready();
    kafka.wait_ready();

    let plan = Plan { seed, started_ms, versions: side::advertised(corelane.port()) };
    let [theirs, ours] = thread::scope(|scope| {
        let plan = &plan;
        [(kafka.ports(), true), (corelane.ports(), false)]
            .map(|(ports, is_kafka)| {
                scope.spawn(move || cases::run(Side::new(ports, is_kafka, plan)))
            })
            .map(|run| run.join().unwrap())
    });
    corelane.assert_running();
    drop((kafka, corelane));

    for (name, transcript) in [("kafka.transcript", &theirs), ("corelane.transcript", &ours)] {
        let text: String = transcript.exchanges.iter().map(ToString::to_string).collect();
        fs::write(scratch.join(name), text).unwrap();
    }
    let problems = compare::problems(&plan, &theirs, &ours);
    assert!(problems.is_empty(), "with SEED={seed}:\n\n{}\n", problems.join("\n"));
    println!("{} requests were compared with SEED={seed}", ours.exchanges.len());
}
