//! Requests that Kafka carries out, however they are encoded or delivered.
