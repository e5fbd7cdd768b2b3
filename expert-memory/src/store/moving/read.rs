//! A read of the source for a miss, made by the [disk queue](super::disk) or by the job's thread.

use std::{ops::Range, sync::Arc, time::Duration};

use hostpin_hal::{HostBuffer, os::DataFile};
use parking_lot::Mutex;

use super::split::split;
use crate::{
    Result,
    inventory::{Inventory, Reading},
};

const BUFFER_BYTES: usize = 1 << 20;
/// The most that one read asks for, which fits a buffer at any skew. A disk is a quarter faster
/// with these than with reads of 128 KiB, however many of those are in flight.
pub(super) const MAX_READ: usize = BUFFER_BYTES - DataFile::BLOCK;

/// A `window` on an expert's image.
pub(in crate::store) struct Read {
    pub inventory: Arc<Inventory>,
    pub expert: usize,
    pub window: Range<usize>,
    pub reading: Reading,
    /// What the disk queue has brought, if anything.
    pub(super) arrival: Option<Arrival>,
    /// How long the disk queue had it.
    pub in_flight: Duration,
}

pub(super) struct Arrival {
    /// The rest of the window is padding.
    pub len: usize,
    /// Without one, the bytes went straight to their place.
    pub buffer: Option<Buffer>,
}

/// Memory for bytes that the disk cannot write to their place. It grows to the most that were ever
/// lent at one time.
#[derive(Clone, Default)]
pub(in crate::store) struct Buffers(Arc<Mutex<Shelf>>);

#[derive(Default)]
struct Shelf {
    free: Vec<HostBuffer>,
    lent: usize,
}

/// Dropping it gives it back.
pub(super) struct Buffer {
    home: Buffers,
    pub memory: HostBuffer,
    /// The part that lies in its blocks as the read does in the file's.
    pub window: Range<usize>,
}

impl Read {
    pub fn new(
        inventory: &Arc<Inventory>,
        expert: usize,
        window: Range<usize>,
        reading: Reading,
    ) -> Self {
        let (inventory, in_flight) = (inventory.clone(), Duration::ZERO);
        Self { inventory, expert, window, reading, arrival: None, in_flight }
    }

    /// Leaves the bytes in `into`.
    pub fn fill(&mut self, into: &mut [u8]) -> Result<()> {
        match self.arrival.take() {
            None => self.inventory.read(self.expert, self.window.start, into, self.reading),
            Some(Arrival { len, buffer }) => {
                buffer.iter().for_each(|it| into[..len].copy_from_slice(&it.as_ref()[..len]));
                into[len..].fill(0);
                self.inventory.check_cold_bytes(self.expert, self.window.clone(), &into[..len])
            }
        }
    }

    /// The bytes, for a job that has no place for all of them.
    pub fn borrow(&mut self, buffers: &Buffers) -> Result<impl AsRef<[u8]> + use<>> {
        let brought = self.arrival.as_mut().and_then(|arrival| arrival.buffer.take());
        let mut buffer = brought.map_or_else(|| buffers.lend(self), Ok)?;
        self.fill(&mut buffer.memory[buffer.window.clone()]).map(|()| buffer)
    }
}

impl Buffers {
    pub(super) fn lend(&self, read: &Read) -> Result<Buffer> {
        let free = self.0.lock().free.pop();
        let memory = free.map_or_else(|| self.grow(), Ok)?;
        self.0.lock().lent += 1;
        let skew = read.inventory.skew(read.expert, read.window.start, memory.as_ptr().addr());
        Ok(Buffer { home: self.clone(), memory, window: skew..skew + read.window.len() })
    }

    pub(super) fn lent(&self) -> usize {
        self.0.lock().lent
    }

    /// By one huge page, in which a read is one segment for the disk's DMA.
    fn grow(&self) -> Result<HostBuffer> {
        let mut pair = HostBuffer::map(2 * BUFFER_BYTES, true)?;
        self.0.lock().free.push(split(&mut pair, BUFFER_BYTES));
        Ok(pair)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.memory[self.window.clone()]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut shelf = self.home.0.lock();
        shelf.lent -= 1;
        // It is empty if the disk may still be writing there.
        if self.memory.len() == BUFFER_BYTES {
            shelf.free.push(split(&mut self.memory, BUFFER_BYTES));
        }
    }
}
