//! The wire format against `kafka-protocol` and against hostile bytes.
//!
//! These tests have a binary of their own because they measure allocations.

mod allocations;
mod batches;
mod fetch;
mod mutations;
mod produce;
mod support;
mod validation;
