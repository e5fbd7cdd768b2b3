//! The buffer of each slot and cell. Whoever the placement lets write one takes it out meanwhile.

use std::{mem, sync::Arc};

use hostpin_hal::{DeviceBuffer, Hold, HostBuffer, HostMemory, Scattered, Transfer};

use crate::store::placement::{CellId, SlotId};

#[derive(Default)]
pub(in crate::store) struct Handles {
    slots: Vec<Slot>,
    /// Each slot's address and its place in its bank: all that a hit needs, so kept dense.
    locations: Vec<(u64, Option<u32>)>,
    cells: Vec<Cell>,
}

#[derive(Default)]
struct Slot {
    buffer: Option<Transfer<DeviceBuffer>>,
    /// Passes when the expert has arrived.
    arrival: Option<Hold>,
    /// Dropped leases whose kernels may still be reading a ring slot. Each is in retirement too, so
    /// none is dropped here for the last time.
    readers: Vec<Hold>,
}

/// Where an expert's bytes are read from.
#[derive(Clone)]
pub(in crate::store) enum Home {
    Cell(Arc<HostBuffer>),
    /// Pinned pages of the file, which only a device may read, and whoever can write the file.
    InPlace(Arc<Scattered>),
    Source,
}

impl Home {
    pub fn cell(&self) -> Option<&Arc<HostBuffer>> {
        if let Self::Cell(cell) = self { Some(cell) } else { None }
    }

    /// Whether it is sent with no wait on the host.
    pub fn is_pinned_cell(&self) -> bool {
        self.cell().is_some_and(|cell| cell.memory() == HostMemory::Pinned)
    }
}

enum Cell {
    Whole(Arc<HostBuffer>),
    /// It is never written.
    Fixed(Home),
    /// Until the hold has passed.
    Writing(Transfer<HostBuffer>, Hold),
    Taken,
}

const EXCLUSIVE: &str = "the placement lets one copy at a time have a buffer";

impl Handles {
    pub fn add_slot(&mut self, id: SlotId, number: Option<u32>, memory: DeviceBuffer) {
        let len = self.slots.len().max(id.0 + 1);
        self.locations.resize(len, (0, None));
        self.locations[id] = (memory.address(), number);
        self.slots.resize_with(len, Slot::default);
        self.slots[id] = Slot { buffer: Some(Transfer::new(memory)), ..Slot::default() };
    }

    pub fn add_cell(&mut self, id: CellId, memory: HostBuffer) {
        self.insert(id, Cell::Whole(Arc::new(memory)));
    }

    pub fn add_fixed_cell(&mut self, id: CellId, home: Home) {
        self.insert(id, Cell::Fixed(home));
    }

    fn insert(&mut self, id: CellId, cell: Cell) {
        self.cells.resize_with(self.cells.len().max(id.0 + 1), || Cell::Taken);
        self.cells[id] = cell;
    }

    pub fn address(&self, slot: SlotId) -> u64 {
        self.locations[slot].0
    }

    /// The slot's place in its bank.
    pub fn number(&self, slot: SlotId) -> Option<u32> {
        self.locations[slot].1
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

    /// What a cell that is not being written stands for, or else the source.
    pub fn home(&self, cell: Option<CellId>) -> Home {
        match cell.map(|cell| &self.cells[cell]) {
            None => Home::Source,
            Some(Cell::Whole(memory)) => Home::Cell(memory.clone()),
            Some(Cell::Fixed(home)) => home.clone(),
            _ => unreachable!("the placement lets nobody read a cell that is being written"),
        }
    }

    /// Takes a cell that has no users, to write it.
    pub fn take_cell(&mut self, cell: CellId) -> Transfer<HostBuffer> {
        match mem::replace(&mut self.cells[cell], Cell::Taken) {
            Cell::Whole(memory) => Transfer::new(Arc::into_inner(memory).expect(EXCLUSIVE)),
            Cell::Writing(memory, _) => memory,
            Cell::Fixed(_) | Cell::Taken => unreachable!("{EXCLUSIVE}"),
        }
    }

    /// Takes a cell that has no users and is not being written.
    pub fn take_whole_cell(&mut self, cell: CellId) -> HostBuffer {
        self.take_cell(cell).finish().expect("a whole cell has no copy to wait for")
    }

    pub fn put_cell(&mut self, cell: CellId, memory: HostBuffer) {
        self.cells[cell] = Cell::Whole(Arc::new(memory));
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
        // Its copies all went on one queue, before `write` was made.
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
