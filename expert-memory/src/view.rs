//! Where one expert is.

use std::ops::Range;

use hostpin_hal::{HostBuffer, HostMemory};
use serde::Serialize;

use crate::{Expert, inventory::Inventory};

/// The kinds of memory that can hold an expert, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// The device's memory.
    Vram,
    /// RAM that the driver copies by DMA.
    Pinned,
    /// RAM that is kept out of swap, but is pageable to a driver.
    Locked,
    /// Ordinary RAM.
    Pageable,
    /// Only the source has it.
    File,
}

impl Tier {
    pub(crate) fn of(cell: Option<&HostBuffer>) -> Self {
        match cell.map(HostBuffer::memory) {
            Some(HostMemory::Pinned) => Self::Pinned,
            Some(HostMemory::Locked) => Self::Locked,
            Some(_) => Self::Pageable,
            None => Self::File,
        }
    }
}

/// One expert where it is now. Addresses are valid for as long as what the view was taken from.
#[derive(Clone, Copy)]
pub struct ExpertView<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) index: usize,
    pub(crate) device: Option<u64>,
    /// Where each part is, if the parts lie in several arrays of a bank.
    pub(crate) device_parts: Option<&'a [u64]>,
    pub(crate) host: Option<&'a HostBuffer>,
}

impl<'a> ExpertView<'a> {
    /// The expert's id, and its parts' names, types and shapes.
    pub fn expert(&self) -> &'a Expert {
        self.inventory.expert(self.index)
    }

    /// The memory that holds it. After a fetch that is always [`Tier::Vram`].
    pub fn tier(&self) -> Tier {
        if self.device.is_some() { Tier::Vram } else { Tier::of(self.host) }
    }

    /// Its length in memory, padding included.
    pub fn size(&self) -> usize {
        self.inventory.size(self.index)
    }

    /// Where each part lies, counted from the expert's first byte. Each starts on a multiple of
    /// 256 bytes, and the gaps are zero.
    pub fn part_ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<'a> {
        self.inventory.parts(self.index)
    }

    /// Its address in VRAM. With a [`BankLayout`](crate::BankLayout) other than the default only
    /// each [part](Self::part_address) has one.
    pub fn device_address(&self) -> Option<u64> {
        self.device.filter(|_| self.device_parts.is_none())
    }

    /// The address in VRAM of part number `part`.
    pub fn part_address(&self, part: usize) -> Option<u64> {
        match self.device_parts {
            Some(addresses) => addresses.get(part).copied(),
            None => Some(self.device? + self.part_ranges().nth(part)?.start as u64),
        }
    }

    /// Its bytes, if it is in RAM.
    pub fn host_bytes(&self) -> Option<&'a [u8]> {
        self.host.map(|cell| &cell[..self.size()])
    }

    /// The address at which a kernel can read a pinned expert in place.
    pub fn device_alias(&self) -> Option<u64> {
        self.host?.device_alias()
    }
}
