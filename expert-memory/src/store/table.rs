//! Where every expert is now, and how much it is used.
//!
//! The table holds only memory whose bytes are complete. A lease clones a handle out of it, and a
//! swap takes a handle out and waits for the clones to go.

use std::sync::Arc;

use hostpin_hal::{DeviceBuffer, HostBuffer};

use super::{Stats, choice::Heat};
use crate::Tier;

pub(super) struct Table {
    /// By expert.
    pub entries: Vec<Entry>,
    /// By cache slot: the expert that is in it or on its way there.
    pub occupants: Vec<usize>,
    pub heat: Heat,
    pub stats: Stats,
}

/// An expert with neither a slot nor a cell is read from the source.
#[derive(Default)]
pub(super) struct Entry {
    pub slot: Option<CacheSlot>,
    pub cell: Option<Arc<HostBuffer>>,
    /// Lookups since the load.
    pub uses: u64,
}

pub(super) struct CacheSlot {
    pub number: usize,
    pub memory: Arc<DeviceBuffer>,
}

/// A handle on an expert's bytes.
pub(super) enum Place {
    Device(Arc<DeviceBuffer>),
    Host(Arc<HostBuffer>),
    File,
}

impl Entry {
    pub fn place(&self) -> Place {
        match (&self.slot, &self.cell) {
            (Some(slot), _) => Place::Device(slot.memory.clone()),
            (None, Some(cell)) => Place::Host(cell.clone()),
            (None, None) => Place::File,
        }
    }

    pub fn tier(&self) -> Tier {
        if self.slot.is_some() { Tier::Vram } else { Tier::of(self.cell.as_deref()) }
    }
}

impl Table {
    /// Finds `experts` and counts a use of each.
    pub fn look_up(&mut self, experts: &[usize]) -> Vec<Place> {
        self.stats.lookups += experts.len() as u64;
        let look_up = |&expert: &usize| {
            let entry = &mut self.entries[expert];
            entry.uses += 1;
            self.heat.touch(expert);
            self.stats.hits += u64::from(entry.slot.is_some());
            entry.place()
        };
        experts.iter().map(look_up).collect()
    }
}
