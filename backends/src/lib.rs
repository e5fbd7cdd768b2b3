//! Backends for hostpin.

pub mod host;
pub mod sim;
