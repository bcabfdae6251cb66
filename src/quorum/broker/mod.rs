//! The broker role: it registers with the active controller, follows the metadata, and passes on
//! its shards' requests.

pub mod channel;
pub mod lifecycle;
pub mod liveness;
