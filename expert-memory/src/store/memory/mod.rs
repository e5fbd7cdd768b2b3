//! The memory behind the placement's numbers. It outlives the load, and can grow and shrink.

mod cells;
mod classes;
mod handles;
mod vram;

pub(super) use self::{
    cells::{CellSupply, pin_cells},
    classes::Classes,
    handles::{Handles, Home},
    vram::{BankShape, CacheSlot, NewSlot, Vram},
};
