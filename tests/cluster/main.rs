//! Tests of the built binary: real processes, real sockets and a real Kafka client.
//!
//! They share one test binary, so that it is linked once and can limit how many clusters run.

mod local;
mod starting;
#[allow(dead_code, unused_imports, reason = "a toolbox, of which tests use what they need")]
mod support;
