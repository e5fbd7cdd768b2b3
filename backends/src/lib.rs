//! Backends for hostpin.
