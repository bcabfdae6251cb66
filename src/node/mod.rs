//! Start-up and shutdown.

mod copies;
pub mod data_dir;
mod directory;
mod directory_record;
mod host_note;
mod identity;
pub mod listeners;
mod predecessor;
pub mod preflight;
pub mod recovery;
mod reserve_file;
mod run;

pub use run::{serve, serve_on};
