//! Start-up and shutdown.

mod copies;
pub mod data_dir;
mod directory;
mod directory_record;
mod host_note;
mod identity;
pub mod listeners;
mod members;
mod opening;
mod place;
pub mod preflight;
pub mod recovery;
mod reserve_file;
mod run;
mod timeouts;

pub use run::{disk_contents, serve, serve_on};

/// A node that lost one thread would keep its partitions and serve none of them.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}
