//! Start-up and shutdown.

mod ballast;
pub mod data_dir;
mod directory;
mod identity;
pub mod listeners;
mod predecessor;
pub mod preflight;
mod run;

pub use run::{serve, serve_on};
