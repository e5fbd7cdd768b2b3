//! The buffer of each slot and cell. A copy takes its destination out of here while it is enqueued.

use std::{mem, sync::Arc};

use hostpin_hal::{DeviceBuffer, Hold, HostBuffer, HostMemory, Scattered, Transfer};

use super::{NewSlot, SlotAddress};
use crate::store::placement::{CellId, SlotId};

#[derive(Default)]
pub(in crate::store) struct Buffers {
    slots: Vec<Slot>,
    /// By slot, but empty for a slot that banks share. A hit needs only this, so it is kept dense.
    addresses: Vec<Option<SlotAddress>>,
    cells: Vec<Cell>,
}

#[derive(Default)]
struct Slot {
    buffer: Option<Transfer<DeviceBuffer>>,
    /// By class, if banks share the slot.
    addresses: Vec<SlotAddress>,
    /// Passes when the expert has arrived.
    arrival: Option<Hold>,
    /// Dropped leases whose kernels may still be reading a ring slot. `Fences` has a clone of
    /// each, so none is dropped here for the last time.
    readers: Vec<Hold>,
}

/// Where an expert's bytes are read from.
#[derive(Clone)]
pub(in crate::store) enum HostCopy {
    Cell(Arc<HostBuffer>),
    /// Pinned pages of the file. Only a device may read them, and a write to the file changes them.
    InPlace(Arc<Scattered>),
    /// There is none, so the source is read.
    None,
}

impl HostCopy {
    pub fn cell(&self) -> Option<&Arc<HostBuffer>> {
        if let Self::Cell(cell) = self { Some(cell) } else { None }
    }

    /// Whether the device can read the expert with no staging.
    pub fn is_pinned(&self) -> bool {
        matches!(self, Self::InPlace(_)) || self.is_pinned_cell()
    }

    /// Whether the expert is sent with no wait on the host.
    pub fn is_pinned_cell(&self) -> bool {
        self.cell().is_some_and(|cell| cell.memory() == HostMemory::Pinned)
    }
}

enum Cell {
    Whole(HostCopy),
    /// A write-back is under way until the hold has passed.
    Writing(Transfer<HostBuffer>, Hold),
    Taken,
}

const EXCLUSIVE: &str = "the placement lets one copy at a time have a buffer";

impl Buffers {
    pub fn add_slot(&mut self, NewSlot { id, buffer, mut addresses, .. }: NewSlot) {
        let len = self.slots.len().max(id.0 + 1);
        self.addresses.resize(len, None);
        self.addresses[id] = if addresses.len() == 1 { addresses.pop() } else { None };
        self.slots.resize_with(len, Slot::default);
        self.slots[id] = Slot { buffer: Some(buffer), addresses, ..Slot::default() };
    }

    pub fn add_cell(&mut self, id: CellId, host_copy: HostCopy) {
        self.cells.resize_with(self.cells.len().max(id.0 + 1), || Cell::Taken);
        self.cells[id] = Cell::Whole(host_copy);
    }

    /// Where an expert of `class` lies in the slot.
    pub fn address(&self, slot: SlotId, class: usize) -> &SlotAddress {
        self.addresses[slot].as_ref().unwrap_or_else(|| &self.slots[slot].addresses[class])
    }

    /// A slot that no copy is being enqueued for.
    pub fn slot(&self, slot: SlotId) -> &Transfer<DeviceBuffer> {
        self.slots[slot].buffer.as_ref().expect(EXCLUSIVE)
    }

    pub fn take_slot(&mut self, slot: SlotId) -> Transfer<DeviceBuffer> {
        self.slots[slot].arrival = None;
        self.slots[slot].buffer.take().expect(EXCLUSIVE)
    }

    pub fn put_slot(&mut self, slot: SlotId, buffer: Transfer<DeviceBuffer>) {
        self.slots[slot].buffer = Some(buffer);
    }

    pub fn arrival(&self, slot: SlotId) -> Option<&Hold> {
        self.slots[slot].arrival.as_ref()
    }

    /// An upload is enqueued, after the slot's readers.
    pub fn set_arrival(&mut self, slot: SlotId, arrival: &Hold) {
        self.slots[slot].arrival = Some(arrival.clone());
        self.slots[slot].readers.clear();
    }

    pub fn readers(&self, slot: SlotId) -> &[Hold] {
        &self.slots[slot].readers
    }

    pub fn add_reader(&mut self, slot: SlotId, reader: &Hold) {
        self.slots[slot].readers.push(reader.clone());
    }

    /// Forgets a hold that has passed.
    pub fn forget(&mut self, slot: SlotId, passed: &Hold) {
        let slot = &mut self.slots[slot];
        slot.arrival.take_if(|arrival| arrival == passed);
        slot.readers.retain(|reader| reader != passed);
    }

    /// The bytes of a cell that is not being written.
    pub fn host_copy(&self, cell: Option<CellId>) -> &HostCopy {
        match cell.map(|cell| &self.cells[cell]) {
            None => &HostCopy::None,
            Some(Cell::Whole(host_copy)) => host_copy,
            _ => unreachable!("the placement lets nobody read a cell that is being written"),
        }
    }

    /// Takes a cell that has no users, to write it. The file's own pages are never taken.
    pub fn take_cell(&mut self, cell: CellId) -> Transfer<HostBuffer> {
        match mem::replace(&mut self.cells[cell], Cell::Taken) {
            Cell::Whole(HostCopy::Cell(it)) => Transfer::new(Arc::into_inner(it).expect(EXCLUSIVE)),
            Cell::Writing(memory, _) => memory,
            _ => unreachable!("{EXCLUSIVE}"),
        }
    }

    /// Takes a cell that has no users and is not being written.
    pub fn take_whole_cell(&mut self, cell: CellId) -> HostBuffer {
        self.take_cell(cell).finish().expect("a whole cell has no copy to wait for")
    }

    pub fn put_cell(&mut self, cell: CellId, memory: HostBuffer) {
        self.cells[cell] = Cell::Whole(HostCopy::Cell(Arc::new(memory)));
    }

    /// Puts back a cell that is complete once `write` has passed.
    pub fn put_writing_cell(&mut self, cell: CellId, memory: Transfer<HostBuffer>, write: &Hold) {
        self.cells[cell] = Cell::Writing(memory, write.clone());
    }

    pub fn write_of(&self, cell: CellId) -> Option<&Hold> {
        match &self.cells[cell] {
            Cell::Writing(_, write) => Some(write),
            _ => None,
        }
    }

    /// Makes a cell whole if its last write has passed, and says whether it did. Calls no driver.
    pub fn finish_cell(&mut self, cell: CellId) -> bool {
        let Cell::Writing(memory, write) = &mut self.cells[cell] else { return false };
        // The cell's copies all went on one queue, before `write` was made.
        let is_over = write.is_released()
            && memory.last_write().is_none_or(|last| last.poll_behind(write).unwrap_or(false))
            && memory.wait().is_ok();
        if is_over {
            let memory = self.take_whole_cell(cell);
            self.put_cell(cell, memory);
        }
        is_over
    }
}
