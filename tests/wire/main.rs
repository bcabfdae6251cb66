//! The wire format against `kafka-protocol`.
//!
//! These tests have a binary of their own because they measure allocations.

mod allocations;
mod batches;
mod fetch;
mod frames;
mod produce;
mod support;
mod validation;
