//! The cluster's image, changes to it, and requests to the controller.

mod delta;
mod image;
mod membership;
mod request;
pub mod topic_names;

pub use delta::*;
pub use image::*;
pub use membership::*;
pub use request::*;
