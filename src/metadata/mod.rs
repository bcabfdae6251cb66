//! The cluster's image, changes to it, and requests to the controller.

mod acls;
mod balance;
mod delta;
mod feature_level;
mod grants;
mod history;
mod image;
mod membership;
mod quorum;
mod request;
mod topic_changes;
pub mod topic_names;

pub use acls::*;
pub use balance::*;
pub use delta::*;
pub use feature_level::*;
pub use grants::*;
pub use history::*;
pub use image::*;
pub use membership::*;
pub use quorum::*;
pub use request::*;
pub use topic_changes::*;
