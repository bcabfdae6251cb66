//! One handler for each Kafka request.
