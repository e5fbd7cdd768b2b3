//! Memory for bytes that the disk cannot write straight to their place, because that place is not
//! aligned as the file is, or is the kernel's small bounce buffers.

use std::{mem, ops::Range, sync::Arc};

use hostpin_hal::{HostBuffer, os::DataFile};
use parking_lot::Mutex;

use crate::{Result, inventory::Inventory};

const BUFFER_BYTES: usize = 1 << 20;
/// The most that one read asks for, which fits a buffer at any alignment. A disk is a quarter faster
/// with such reads than with reads of 128 KiB, however many of those are in flight.
pub(super) const MAX_READ: usize = BUFFER_BYTES - DataFile::BLOCK;

/// The buffers that are free. There are as many in all as were ever lent at one time.
#[derive(Default)]
pub(super) struct ReadBuffers(Arc<Mutex<Vec<HostBuffer>>>);

/// Dropping it gives it back.
pub(super) struct ReadBuffer {
    free: Arc<Mutex<Vec<HostBuffer>>>,
    pub memory: HostBuffer,
    /// The part of `memory` that is aligned as the read is in the file.
    pub window: Range<usize>,
}

impl ReadBuffers {
    /// A buffer for the `window` on an expert's image.
    pub fn lend(
        &self,
        inventory: &Inventory,
        expert: usize,
        window: &Range<usize>,
    ) -> Result<ReadBuffer> {
        let free = self.0.lock().pop();
        let memory = free.map_or_else(|| self.grow(), Ok)?;
        let start = inventory.skew(expert, window.start, memory.as_ptr().addr());
        Ok(ReadBuffer { free: self.0.clone(), memory, window: start..start + window.len() })
    }

    pub fn lent(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    /// Grows by one huge page, in which a read is one segment for the disk's DMA.
    fn grow(&self) -> Result<HostBuffer> {
        let mut pair = HostBuffer::map(2 * BUFFER_BYTES, true)?;
        self.0.lock().push(split(&mut pair, BUFFER_BYTES));
        Ok(pair)
    }
}

impl Drop for ReadBuffer {
    fn drop(&mut self) {
        // The memory is missing if the disk may still be writing there.
        if self.memory.len() == BUFFER_BYTES {
            self.free.lock().push(split(&mut self.memory, BUFFER_BYTES));
        }
    }
}

/// The first `len` bytes of a buffer that has so many.
pub(super) fn split(buffer: &mut HostBuffer, len: usize) -> HostBuffer {
    buffer.split_front(len).expect("a buffer is cut into no more than it has")
}

/// Puts back all the `slices` that were split off the front of `rest`, given in that order.
pub(super) fn rejoin(rest: &mut HostBuffer, slices: impl DoubleEndedIterator<Item = HostBuffer>) {
    for slice in slices.rev() {
        let back = mem::replace(rest, slice);
        rest.join(back).ok().expect("the slices of a buffer come back in order");
    }
}
