//! Start-up and shutdown.

mod ballast;
mod copies;
pub mod data_dir;
mod directory;
mod host_note;
mod identity;
pub mod listeners;
mod predecessor;
pub mod preflight;
mod record;
pub mod recovery;
mod run;

pub use run::{serve, serve_on};
