//! Kafka's wire format: framing, bounded decoding and record batches.
