//! The one job of the thread pool: putting some bytes of an expert where a device can read them.

use std::{
    any::Any,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::{Duration, Instant},
};

use hostpin_hal::{HostBuffer, resolve::StagedMiss};
use parking_lot::Mutex;

use super::read_buffers::{MAX_READ, ReadBuffer, ReadBuffers, rejoin, split};
use crate::{
    Error, Result,
    inventory::{ColdBytes, Inventory, Reading},
    store::stats::Meters,
};

/// More threads than this add nothing to a link of 50 GB/s, and more long reads nothing to a disk.
pub(super) const MAX_THREADS: usize = 16;
/// The bytes of a job that only copies, and the least of a job that reads.
pub(super) const COPY_BYTES: usize = 256 << 10;

/// The most that one job reads for a request of `total` bytes. A disk is faster with long reads, but
/// a file in RAM is read at the speed of a core, so a small request is shared among all threads.
pub(in crate::store) fn read_bytes(total: usize) -> usize {
    total.div_ceil(MAX_THREADS).clamp(COPY_BYTES, MAX_READ)
}

/// Where the bytes of an expert's jobs come from.
#[derive(Clone)]
pub(in crate::store) struct Source {
    pub expert: usize,
    pub cell: Option<Arc<HostBuffer>>,
    /// Without a `cell` to copy from, the job reads the model in this way.
    pub reading: Reading,
}

pub(in crate::store) struct Job {
    source: Source,
    /// The bytes of the expert's image that the job moves.
    window: Range<usize>,
    destination: Destination,
    /// The same window on the cell that the expert is paged in to.
    page_in: Option<HostBuffer>,
    read_buffer: Option<ReadBuffer>,
    /// How many bytes the disk queue has read. The rest of the window is padding.
    bytes_read: Option<usize>,
    is_done: bool,
    took: Duration,
}

pub(in crate::store) enum Destination {
    /// The end of this buffer. Its start may be skipped, to align it with the file.
    Buffer(HostBuffer),
    /// The bounce buffers of a kernel that waits.
    Kernel(StagedMiss, FailureSlot),
}

/// Why bytes were not delivered. An engine's source may panic, and on any thread.
pub(in crate::store) enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

/// The first failure of one step's jobs. It is there before the kernel is told to stop waiting.
pub(in crate::store) type FailureSlot = Arc<Mutex<Option<Failure>>>;

impl Failure {
    pub fn catch<T>(call: impl FnOnce() -> Result<T>) -> Result<T, Self> {
        Ok(panic::catch_unwind(AssertUnwindSafe(call)).map_err(Self::Panic)??)
    }

    /// Returns the error, or goes on with the panic on this thread.
    pub fn resume(self) -> Error {
        match self {
            Self::Error(error) => error,
            Self::Panic(payload) => panic::resume_unwind(payload),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl Source {
    pub(super) fn is_read_of_miss(&self) -> bool {
        self.cell.is_none() && self.reading != Reading::Load
    }
}

impl Job {
    /// The job takes its slice from the front of a `page_in` cell.
    pub fn new(
        source: Source,
        window: Range<usize>,
        destination: Destination,
        page_in: Option<&mut HostBuffer>,
    ) -> Self {
        Self {
            page_in: page_in.map(|cell| split(cell, window.len())),
            source,
            window,
            destination,
            read_buffer: None,
            bytes_read: None,
            is_done: false,
            took: Duration::ZERO,
        }
    }

    /// Gives an expert's `page_in` cell its slices back.
    pub fn return_page_in(jobs: &mut [Self], expert: usize, page_in: &mut HostBuffer) {
        let its_jobs = jobs.iter_mut().filter(|job| job.source.expert == expert);
        rejoin(page_in, its_jobs.filter_map(|job| job.page_in.take()));
    }

    /// Divides the time that a caller has `waited` for `jobs` between RAM and the disk.
    pub fn count_wait(jobs: &[Self], waited: Duration, meters: &Meters) {
        let all: Duration = jobs.iter().map(|job| job.took).sum();
        let reads = jobs.iter().filter(|job| job.source.cell.is_none());
        let reads: Duration = reads.map(|job| job.took).sum();
        let reading = waited.mul_f64(reads.div_duration_f64(all.max(Duration::from_nanos(1))));
        meters.disk_time.add_time(reading);
        meters.staging_time.add_time(waited.saturating_sub(reading));
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Takes the destination, if that is a buffer.
    pub(super) fn take_buffer(&mut self) -> Option<HostBuffer> {
        let Destination::Buffer(buffer) = &mut self.destination else { return None };
        Some(split(buffer, buffer.len()))
    }

    /// Whether the job's thread is going to wait for a read of a miss.
    pub(super) fn has_to_read(&self) -> bool {
        self.source.is_read_of_miss() && self.bytes_read.is_none() && self.is_wanted()
    }

    /// Where the job's bytes lie, if one direct read from the disk would get them.
    pub(super) fn cold_bytes(&self, inventory: &Inventory) -> Option<ColdBytes> {
        let may_be_cold = self.has_to_read() && self.window.len() <= MAX_READ;
        may_be_cold.then(|| inventory.cold_bytes(self.source.expert, self.window.clone())).flatten()
    }

    /// Gives up the memory for a direct read of `cold`, and says where in it the bytes go.
    pub(super) fn begin_direct_read(
        &mut self,
        cold: &ColdBytes,
        inventory: &Inventory,
        buffers: &ReadBuffers,
    ) -> Result<(HostBuffer, usize)> {
        if let Destination::Buffer(buffer) = &mut self.destination {
            let start = buffer.len() - self.window.len();
            if cold.file.reaches(cold.offset, &buffer[start..]) {
                return Ok((split(buffer, buffer.len()), start));
            }
        }
        let lent = buffers.lend(inventory, self.source.expert, &self.window)?;
        let ReadBuffer { memory, window, .. } = self.read_buffer.insert(lent);
        Ok((split(memory, memory.len()), window.start))
    }

    /// Takes that memory back. If the read has failed, the job reads by itself.
    pub(super) fn end_direct_read(
        &mut self,
        memory: HostBuffer,
        len: Option<usize>,
        took: Duration,
    ) {
        match (&mut self.read_buffer, &mut self.destination) {
            (Some(lent), _) => lent.memory = memory,
            (None, Destination::Buffer(buffer)) => *buffer = memory,
            (None, Destination::Kernel(..)) => unreachable!("a kernel's bytes get a read buffer"),
        }
        self.bytes_read = len;
        self.took = took;
    }

    /// A failure for a kernel is not returned: it stops that kernel, and so the other jobs.
    pub(super) fn run(
        &mut self,
        inventory: &Inventory,
        buffers: &ReadBuffers,
    ) -> Result<(), Failure> {
        if !self.is_wanted() {
            return Ok(());
        }
        let started = Instant::now();
        let outcome = Failure::catch(|| self.deliver(inventory, buffers));
        self.took += started.elapsed();
        self.is_done = outcome.is_ok();
        match (outcome, &self.destination) {
            (Err(failure), Destination::Kernel(miss, slot)) => {
                slot.lock().get_or_insert(failure);
                miss.refuse();
                Ok(())
            }
            (outcome, _) => outcome,
        }
    }

    fn deliver(&mut self, inventory: &Inventory, buffers: &ReadBuffers) -> Result<()> {
        let Self { source, window, destination, page_in, bytes_read, .. } = self;
        let mut read_buffer = self.read_buffer.take();
        let is_for_kernel = matches!(destination, Destination::Kernel(..));
        if is_for_kernel && source.cell.is_none() && read_buffer.is_none() {
            read_buffer = Some(buffers.lend(inventory, source.expert, window)?);
        }
        let read = |into: &mut [u8]| match *bytes_read {
            None => inventory.read(source.expert, window.start, into, source.reading),
            Some(len) => {
                into[len..].fill(0);
                inventory.check_cold_bytes(source.expert, window.clone(), &into[..len])
            }
        };
        let bytes = match (&mut read_buffer, &source.cell) {
            (Some(ReadBuffer { memory, window, .. }), _) => {
                read(&mut memory[window.clone()])?;
                Some(&memory[window.clone()])
            }
            (None, cell) => cell.as_ref().map(|cell| &cell[window.clone()]),
        };
        let delivered = match destination {
            Destination::Kernel(miss, _) => {
                let bytes = bytes.expect("a kernel's bytes have a cell or a read buffer");
                miss.write(window.start, bytes);
                bytes
            }
            Destination::Buffer(buffer) => {
                let start = buffer.len() - window.len();
                match bytes {
                    Some(bytes) => buffer[start..].copy_from_slice(bytes),
                    None => read(&mut buffer[start..])?,
                }
                &buffer[start..]
            }
        };
        if let Some(page_in) = page_in {
            page_in.copy_from_slice(delivered);
        }
        Ok(())
    }

    fn is_wanted(&self) -> bool {
        !matches!(&self.destination, Destination::Kernel(miss, _) if !miss.is_wanted())
    }
}
