//! Kafka's wire format: framing, bounded decoding and record batches.
//!
//! Produce and Fetch have their own codecs, which never copy records. Every other request goes
//! through `kafka-protocol`, behind [`decode`].

pub mod batch;
mod compression;
pub mod consumer_protocol;
pub mod correction;
mod error_codes;
pub mod fetch;
mod frame;
mod guard;
pub mod lag;
pub mod lanes;
mod layouts;
pub mod marker;
pub mod member_epoch;
pub mod mirror;
mod output;
pub mod produce;
pub(crate) mod reader;
pub mod records;
pub mod rewrite;
mod routing;
pub mod share_fetch;
pub mod share_state;
pub mod traffic;
pub mod validate;
pub(crate) mod varint;
mod writer;

pub use error_codes::{ErrorCodes, error_name};
pub use frame::{RequestHeader, encode};
pub use guard::{Checked, decode};
pub use output::Output;
pub use reader::{DecodeError, ELEMENTS_MAX};
pub use routing::{LeaderHint, NodeEndpoint, TOPIC_IDS_FROM, TopicKey};
