//! A stand-in for an inference engine whose routing stays on the device.
//!
//! `hostpin replay --captured`, `hostpin bench` and the tests of [`Store::resolve`] all use it. In
//! place of multiplying by an expert, its kernel sums up the expert's bytes, which shows whether
//! the slot held the right ones.
//!
//! | Module | Job |
//! |---|---|
//! | `slots` | where a bank's experts lie, and the sum that each must have |
//! | `program` | the calls of one token, enqueued one by one or as a graph |
//! | `decoder` | the program that resolves and sums every layer of a store, and its check |
//!
//! [`Store::resolve`]: expert_memory::Store::resolve

mod decoder;
mod program;
mod slots;

pub use decoder::{CheckError, Decoder, Lookup, Options, Sums};
pub use program::{PADDING, Program};
pub use slots::{SlotArray, slot_arrays};
