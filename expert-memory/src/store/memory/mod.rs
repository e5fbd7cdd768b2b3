//! The memory behind the placement's numbers. It outlives the load, and can grow and shrink.

mod allocator;
mod buffers;
mod cells;
mod classes;
mod layout;
mod range_pages;
pub(super) mod regions;
mod rings;
mod vram;

pub use self::layout::BankPart;
pub(super) use self::{
    allocator::{Allocator, BankShape, Paging, SlotAddress},
    buffers::{Buffers, HostCopy},
    cells::{CellSupply, pin_cells},
    classes::Classes,
    layout::{PartPlace, SlotLayout},
    range_pages::{Footprint, RangePages, RangeSize},
    vram::{NewSlot, SLACK, Vram, cache_room, deficit, room, room_on},
};
