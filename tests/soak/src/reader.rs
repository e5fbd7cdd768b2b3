//! A stand-in for an engine's stream: its kernels are copies.

use std::{ptr::NonNull, sync::Arc};

use anyhow::{Context, Result};
use expert_memory::{Lease, Loan};
use hostpin_hal::{Backend, CopyQueue, HostBuffer, RawCopy, Timeline};

pub struct Reader {
    pub queue: Arc<dyn CopyQueue>,
    /// The part of the buffer that no download has been given yet.
    free: HostBuffer,
    /// The targets of pending downloads, which stay untouched until `finish`.
    busy: Vec<HostBuffer>,
    found: Vec<u8>,
}

impl Reader {
    pub fn new(backend: &Arc<dyn Backend>, bytes: usize) -> Result<Self> {
        let free = HostBuffer::allocate(&(backend.clone() as _), bytes)?;
        Ok(Self { queue: backend.create_queue()?, free, busy: Vec::new(), found: Vec::new() })
    }

    pub fn timeline(&self) -> Arc<dyn Timeline> {
        self.queue.clone()
    }

    /// Enqueues reading back each expert of a fetch made on this timeline.
    pub fn read(&mut self, lease: &Lease) -> Result<()> {
        let mut copies = Vec::new();
        for view in lease.experts() {
            for (number, part) in view.expert().parts.iter().enumerate() {
                let mut target = self.free.split_front(part.bytes)?;
                let address =
                    view.part_address(number).context("a fetched expert is not in VRAM")?;
                copies.push(RawCopy::new(NonNull::from(&mut *target).cast(), address, part.bytes));
                self.busy.push(target);
            }
        }
        // SAFETY: the lease keeps the sources until this queue has passed its drop, and the
        // targets stay in `busy` until a wait.
        Ok(unsafe { self.queue.download(&copies) }?)
    }

    /// Waits, and returns what was read since the last time.
    pub fn finish(&mut self) -> Result<&[u8]> {
        self.queue.record()?.wait()?;
        self.found.clear();
        for bytes in &self.busy {
            self.found.extend_from_slice(bytes);
        }
        while let Some(mut before) = self.busy.pop() {
            std::mem::swap(&mut before, &mut self.free);
            self.free.join(before).ok().context("the pieces of one buffer do not join")?;
        }
        Ok(&self.found)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.finish().is_err() {
            std::mem::forget(std::mem::take(&mut self.busy));
        }
    }
}

/// Enqueues zeroing the memory of a loan that was made on `queue`.
pub fn overwrite(queue: &dyn CopyQueue, loan: &Loan) -> Result<()> {
    for range in loan.ranges() {
        // SAFETY: the range is ours until the queue has passed the loan's drop.
        unsafe { queue.zero(range.start, (range.end - range.start) as usize) }?;
    }
    Ok(())
}
