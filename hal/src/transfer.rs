//! A buffer that copies may be writing.

use std::{collections::VecDeque, mem::ManuallyDrop, sync::Arc};

use crate::{DeviceBuffer, DevicePool, Hold, Result, Shape, Timeline};

/// The destination of copies, out of reach until they are over.
///
/// A [`Queue`](crate::Queue) writes only into a `Transfer`, and the buffer comes back only after a
/// wait, so a buffer in flight cannot be read:
///
/// ```compile_fail,E0382
/// # use hostpin_hal::*;
/// # fn misuse(queue: &Queue, source: &std::sync::Arc<DeviceBuffer>, buffer: HostBuffer) -> Result<u8> {
/// let mut transfer = Transfer::new(buffer);
/// queue.download([CopyOp::new(source, &mut transfer)])?;
/// Ok(buffer[0])
/// # }
/// ```
///
/// Nor can a view from before the copy be kept:
///
/// ```compile_fail,E0499
/// # use hostpin_hal::*;
/// # fn misuse(queue: &Queue, source: &std::sync::Arc<DeviceBuffer>, buffer: HostBuffer) -> Result<u8> {
/// let mut transfer = Transfer::new(buffer);
/// let bytes = transfer.wait()?;
/// queue.download([CopyOp::new(source, &mut transfer)])?;
/// Ok(bytes[0])
/// # }
/// ```
///
/// And a source is shared, so it cannot be written:
///
/// ```compile_fail,E0596
/// # use hostpin_hal::*;
/// # fn misuse(queue: &Queue, buffer: HostBuffer, slot: &mut Transfer<DeviceBuffer>) -> Result<()> {
/// let mut source = std::sync::Arc::new(buffer);
/// queue.upload([CopyOp::new(&source, slot)])?;
/// source.fill(0);
/// # Ok(()) }
/// ```
///
/// This is the way that compiles:
///
/// ```
/// # use hostpin_hal::*;
/// # fn read(queue: &Queue, source: &std::sync::Arc<DeviceBuffer>, buffer: HostBuffer) -> Result<u8> {
/// let mut transfer = Transfer::new(buffer);
/// queue.download([CopyOp::new(source, &mut transfer)])?;
/// Ok(transfer.wait()?[0])
/// # }
/// ```
///
/// Dropping a transfer waits. If that fails, the buffer is leaked.
pub struct Transfer<B> {
    /// Missing only while the transfer is being taken apart. Only a successful wait lets it go, so
    /// every other way out, a panic too, leaks it.
    buffer: Option<ManuallyDrop<B>>,
    /// Oldest first. Each is ordered after the one before it.
    writes: VecDeque<Hold>,
}

impl<B> Transfer<B> {
    /// Makes `buffer` a destination.
    pub fn new(buffer: B) -> Self {
        Self { buffer: Some(ManuallyDrop::new(buffer)), writes: VecDeque::new() }
    }

    /// Whether every copy is over. Never waits for the device.
    pub fn poll(&mut self) -> Result<bool> {
        while let Some(write) = self.writes.front() {
            if !write.poll()? {
                return Ok(false);
            }
            self.writes.pop_front();
        }
        Ok(true)
    }

    /// Waits for every copy, and lends the buffer.
    pub fn wait(&mut self) -> Result<&mut B> {
        // Newest first: one sleep covers them all.
        let mut later: Option<Hold> = None;
        while let Some(write) = self.writes.back() {
            match later.as_ref().filter(|later| write.is_on(later.timeline())) {
                Some(later) if write.poll_behind(later)? => {}
                _ => write.wait()?,
            }
            later = self.writes.pop_back();
        }
        Ok(self.buffer.as_deref_mut().expect(PRESENT))
    }

    /// Waits for every copy, and returns the buffer.
    pub fn finish(mut self) -> Result<B> {
        self.wait()?;
        Ok(ManuallyDrop::into_inner(self.buffer.take().expect(PRESENT)))
    }

    /// The hold of the last copy, which is ordered after all the others.
    pub fn last_write(&self) -> Option<&Hold> {
        self.writes.back()
    }

    /// Makes later work on `timeline` wait for every copy, without blocking the host.
    pub fn order_before(&self, timeline: &Arc<dyn Timeline>) -> Result<()> {
        self.last_write().map_or(Ok(()), |write| write.order_before(timeline))
    }

    /// The buffer, for its address and length alone.
    pub(crate) fn in_flight(&self) -> &B {
        self.buffer.as_deref().expect(PRESENT)
    }

    pub(crate) fn push(&mut self, write: Hold) {
        while self.writes.front().is_some_and(Hold::is_released) {
            self.writes.pop_front();
        }
        self.writes.push_back(write);
    }
}

impl Transfer<DeviceBuffer> {
    /// Where the buffer is, for work that is [ordered](Self::order_before) after the copies.
    pub fn address(&self) -> u64 {
        self.in_flight().address()
    }
}

/// A pool whose memory is cut anew while copies are still writing it.
impl Transfer<DevicePool> {
    /// Empties `buffers` into the pool, and makes `timeline` wait for their copies so that the host
    /// need not. After an error both are as they were.
    pub fn put(
        &mut self,
        buffers: &mut Vec<Transfer<DeviceBuffer>>,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        if buffers.is_empty() {
            return Ok(());
        }
        self.poll()?;
        let writes = buffers.iter().filter_map(Transfer::last_write).chain(self.last_write());
        let mut writes = Vec::from_iter(writes);
        writes.dedup();
        writes.iter().try_for_each(|write| write.order_before(timeline))?;
        // The new hold has the earlier ones, of which the last clone would wait when dropped.
        let mut earlier = Vec::new();
        for mut transfer in buffers.drain(..) {
            earlier.extend(transfer.writes.drain(..));
            let buffer = ManuallyDrop::into_inner(transfer.buffer.take().expect(PRESENT));
            self.buffer.as_deref_mut().expect(PRESENT).put(buffer);
        }
        self.push(Hold::new(timeline.clone(), vec![Arc::new(earlier)]));
        Ok(())
    }

    /// Takes the buffer of this `shape`, whose copies will follow all earlier ones to the pool's memory.
    pub fn take(&mut self, shape: &Shape) -> Result<Transfer<DeviceBuffer>> {
        let mut taken = Transfer::new(self.buffer.as_deref_mut().expect(PRESENT).take(shape)?);
        taken.writes.extend(self.last_write().cloned());
        Ok(taken)
    }
}

const PRESENT: &str = "a transfer has its buffer until it is consumed";

impl<B> Drop for Transfer<B> {
    fn drop(&mut self) {
        // One failed wait says little about the work behind it, so ask twice before leaking.
        if self.writes.is_empty() || self.wait().is_ok() || self.wait().is_ok() {
            drop(self.buffer.take().map(ManuallyDrop::into_inner));
        }
    }
}
