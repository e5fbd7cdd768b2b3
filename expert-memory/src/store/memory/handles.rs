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
    fn place(&self) -> Place {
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
    pub fn places(&self, experts: &[usize]) -> Vec<Place> {
        experts.iter().map(|&expert| self.entries[expert].place()).collect()
    }

    /// Counts a use of each of `experts`, of which `hits` were in the cache.
    pub fn count(&mut self, experts: &[usize], hits: usize) {
        self.stats.lookups += experts.len() as u64;
        self.stats.hits += hits as u64;
        for &expert in experts {
            self.entries[expert].uses += 1;
            self.heat.touch(expert);
        }
    }
}
