//! The expert memory of a Mixture-of-Experts inference engine.

#![forbid(unsafe_code)]

mod catalog;
mod error;
mod profile;
mod source;

pub use catalog::{Catalog, Expert, ExpertId, Part};
pub use error::{Error, Result};
pub use hostpin_hal as hal;
pub use profile::Profile;
pub use source::ExpertSource;
