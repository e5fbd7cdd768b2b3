//! Turning expert ids into slots on the device, where a graph can do it without the host.
//!
//! A [`Table`] says where each expert is, and which slots a miss may have. It goes to the device
//! when a step is opened, and comes back as a [`Log`] when that is closed. In between the kernel
//! chooses a slot for each miss by the table's scores and thresholds. For a miss that is not pinned, the kernel rings the
//! [`Doorbell`] and waits, for about a second at most, while the host passes it the bytes.
//!
//! An engine needs only [`Routing`] of all this. The rest is for a store.

mod doorbell;
mod layout;
mod log;
mod routing;
pub(crate) mod self_test;
mod table;
mod targets;

pub use doorbell::{Doorbell, StagedMiss};
pub use layout::Layer;
pub use log::{Fault, Log, Lookups, Taken};
pub use routing::{IdWidth, Routing};
pub use table::Table;
pub use targets::Slot;

/// The most distinct misses of one call, however long the ring is.
pub const MAX_MISSES: usize = crate::kernel::abi::MAX_MISSES;
