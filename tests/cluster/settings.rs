//! Kafka's settings files: each setting is obeyed or refused.
