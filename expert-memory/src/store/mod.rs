//! The experts in RAM, plus a cache on the device that adapts to the routing.
//!
//! Each module depends only on those below it.
//!
//! | Module | Its job |
//! |---|---|
//! | `group` | one model over several devices |
//! | `api` | [`Store`] |
//! | `loading` | builds a store, in an order that survives a driver's refusals |
//! | `handles`, `monitor` | leases, loans, banks, ranges and steps; following free VRAM |
//! | `shared` | what those keep alive, and the checks around every call |
//! | `steps`, `layers` | serve `resolve`, and whole layers |
//! | `cache` | serves `lease`, `fetch` and `prefetch` |
//! | `upkeep` | swaps, loans, resizing and the VRAM of ranges |
//! | `transfer` | enqueues the experts' copies and tracks the fences; all above share its `Engine` |
//! | `state` | the placement and its buffers, under one lock |
//! | `memory` | takes slots and cells from the driver |
//! | `placement` | decides where every expert is; a pure state machine |
//! | `stats`, `updates`, `worker` | counts, changes to the report, and threads |
//!
//! A miss of `fetch`: `cache` has `state` claim a slot, `transfer::engine` enqueues the upload,
//! through `transfer::staging` unless the expert is pinned, and `transfer::fences` tells `state`
//! when the expert has arrived.
//!
//! A miss of `resolve`: `steps::on_device` gives the kernel its table, the kernel copies a pinned
//! expert by itself and rings `steps::miss_handler` for any other, and `state` applies the log.
//!
//! Locks nest in the order of the table: `steps`, `upkeep`, `transfer`, `state`.

mod api;
mod cache;
mod group;
mod handles;
mod layers;
mod loading;
mod memory;
mod monitor;
mod placement;
mod shared;
mod state;
mod stats;
mod steps;
mod transfer;
mod updates;
mod upkeep;
mod worker;

pub use self::{
    api::Store,
    group::{DeviceReport, GroupReport, Member, StoreGroup},
    handles::{Bank, ElasticRange, LayerStream, Lease, Loan, Step},
    layers::LayerRequest,
    memory::BankPart,
    stats::{Stats, Waits},
};
