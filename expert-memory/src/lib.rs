//! The expert memory of a Mixture-of-Experts inference engine.

#![forbid(unsafe_code)]

mod catalog;
mod error;
mod files;
mod input;
mod model;
mod profile;
mod source;
mod synthetic;
mod trace;

pub use catalog::{Catalog, Expert, ExpertId, Part};
pub use error::{Error, Result};
pub use hostpin_hal as hal;
pub use model::{Format, Location, Model};
pub use profile::Profile;
pub use source::ExpertSource;
pub use synthetic::SyntheticModel;
pub use trace::Trace;
