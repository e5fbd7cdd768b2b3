//! The expert memory of a Mixture-of-Experts inference engine.

#![forbid(unsafe_code)]

mod catalog;
mod complement;
mod config;
mod error;
mod files;
mod input;
mod inventory;
mod ladder;
mod model;
mod profile;
mod progress;
mod report;
mod source;
mod store;
mod synthetic;
mod trace;
mod view;
mod warning;

pub use catalog::{Catalog, Expert, ExpertId, Part};
pub use complement::Complement;
pub use config::{Config, SwapPolicy};
pub use error::{Error, Result};
pub use hostpin_hal as hal;
pub use model::{Format, Location, Model};
pub use profile::Profile;
pub use progress::Progress;
pub use report::{RamReport, Refusal, Report, Stop, Tally, Tiers, VramReport};
pub use source::ExpertSource;
pub use store::{Lease, Loan, Stats, Store};
pub use synthetic::SyntheticModel;
pub use trace::Trace;
pub use view::{ExpertView, Tier};
pub use warning::{Warning, WarningKind};
