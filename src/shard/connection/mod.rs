//! Connections: their sockets and buffers, who is on them, and the loop that serves a client.

mod access;
mod auth;
mod client;
mod handle;
mod handler;
mod limits;
mod quotas;
mod recv_buffer;
mod registry;
mod request_reader;
mod socket;

pub use access::AccessControl;
pub use auth::{AuthState, Authentication};
pub use client::{ClientTask, Resources};
pub use handle::{Close, Connection};
pub use handler::{Handler, Reply};
pub use limits::{ConnectionLimits, CreationRate, Slot, reserved_descriptors};
pub use quotas::ClientQuotas;
pub use recv_buffer::BufferPool;
pub use registry::Connections;
pub use socket::Socket;
