//! Kafka's wire format: framing, bounded decoding and record batches.

pub mod batch;
mod compression;
pub mod records;
mod varint;
