//! The cluster's image, changes to it, and requests to the controller.

mod image;
mod request;

pub use image::*;
pub use request::*;
