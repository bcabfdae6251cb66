//! Connections: their sockets and buffers, who is on them, and the loop that serves a client.

mod access;
mod auth;
mod client;
mod handle;
mod handler;
mod limits;
mod pipeline;
mod placement;
mod quotas;
mod recv_buffer;
mod registry;
mod request_reader;
mod socket;

pub use access::AccessControl;
pub use auth::{AuthState, Authentication};
pub use client::{ClientTask, Departure, Resources};
pub use handle::{ClientState, Close, Connection};
pub use handler::{Handler, Handling, ReadTime, Reply};
pub use limits::{ConnectionLimits, CreationRate, Slot, reserved_descriptors};
pub use placement::{Dealer, Placement};
pub use quotas::ClientQuotas;
pub use recv_buffer::BufferPool;
pub use registry::Connections;
pub use socket::Socket;
