//! Reading leased experts back from the device, and comparing them with their source.

use std::{ptr::NonNull, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use crc32fast::Hasher;
use expert_memory::{Expert, ExpertId, ExpertSource, ExpertView, Lease, Part, Tier};
use hostpin_hal::{Backend, CopyQueue, Hold, HostBuffer, RawCopy, threads};

/// Enough to keep every core comparing, and little enough not to change what a load can pin.
const BUFFER_BYTES: u64 = 32 << 20;
/// Fewer bytes than this are not worth starting a thread to compare them.
const BYTES_PER_THREAD: usize = 1 << 20;

pub struct Readback {
    source: Arc<dyn ExpertSource>,
    queue: Arc<dyn CopyQueue>,
    /// Shared with a hold while a download may be writing it.
    buffer: Arc<HostBuffer>,
}

/// One part of one expert, and its place in the buffer.
struct PartCopy<'a> {
    expert: ExpertId,
    number: usize,
    part: &'a Part,
    address: u64,
    offset: usize,
}

impl Readback {
    /// Reads through `queue` into a pinned buffer, or a pageable one if the driver refuses.
    pub fn new(
        backend: &Arc<dyn Backend>,
        queue: Arc<dyn CopyQueue>,
        source: Arc<dyn ExpertSource>,
    ) -> Result<Self> {
        let catalog = source.catalog();
        let usual = catalog.bytes().min(BUFFER_BYTES) as usize;
        let len = catalog.experts().iter().map(Expert::bytes).fold(usual, usize::max);
        let buffer = match HostBuffer::allocate(&(backend.clone() as _), len) {
            Err(error) if error.is_refusal() => HostBuffer::map(len, false)?,
            pinned => pinned?,
        };
        Ok(Self { source, queue, buffer: Arc::new(buffer) })
    }

    pub fn source(&self) -> Arc<dyn ExpertSource> {
        self.source.clone()
    }

    /// Checks a lease that was fetched on this queue, and returns the CRC-32 of what came back.
    pub fn check(&mut self, lease: &Lease) -> Result<Hasher> {
        let (mut crc, mut batch, mut used) = (Hasher::new(), Vec::new(), 0);
        for view in lease.experts() {
            if used + view.expert().bytes() > self.buffer.len() {
                crc.combine(&self.check_batch(&batch)?);
                (batch, used) = (Vec::new(), 0);
            }
            batch.extend(parts(view, used)?);
            used += view.expert().bytes();
        }
        crc.combine(&self.check_batch(&batch)?);
        Ok(crc)
    }

    fn check_batch(&mut self, parts: &[PartCopy]) -> Result<Hasher> {
        self.download(parts)?;
        let bytes: usize = parts.iter().map(|copy| copy.part.bytes).sum();
        let threads = threads::cores().min(bytes.div_ceil(BYTES_PER_THREAD));
        let mut crc = Hasher::new();
        for part_crc in threads::try_map(threads, parts, |copy| self.compare(copy))? {
            crc.combine(&part_crc);
        }
        Ok(crc)
    }

    fn download(&mut self, parts: &[PartCopy]) -> Result<()> {
        let buffer = Arc::get_mut(&mut self.buffer).context("an earlier read-back never ended")?;
        let (mut rest, mut copies) = (&mut buffer[..], Vec::new());
        for copy in parts {
            let host = rest.split_off_mut(..copy.part.bytes).context("the batch is too large")?;
            copies.push(RawCopy::new(NonNull::from(host).cast(), copy.address, copy.part.bytes));
        }
        if copies.is_empty() {
            return Ok(());
        }
        // SAFETY: no copy is empty. The caller's lease keeps the sources as they are, and ordered
        // this queue after their arrival. The destinations are disjoint, and the hold keeps them
        // alive and out of reach until its fence has passed, even after an error.
        let enqueued = unsafe { self.queue.download(&copies) };
        let landed = Hold::new(self.queue.clone(), vec![self.buffer.clone()]).wait();
        Ok(enqueued.and(landed)?)
    }

    fn compare(&self, copy: &PartCopy) -> Result<Hasher> {
        let PartCopy { expert, number, part, offset, .. } = *copy;
        let actual = &self.buffer[offset..][..part.bytes];
        let mut expected = vec![0; part.bytes];
        let read = self.source.read(expert, number, 0, &mut expected);
        read.with_context(|| format!("reading {expert}"))?;
        if actual != expected {
            let at = actual.iter().zip(&expected).take_while(|(a, b)| a == b).count();
            bail!(
                "{expert} is wrong on the device: byte {at} of {} is {:#04x}, and the file has {:#04x}",
                part.name,
                actual[at],
                expected[at],
            );
        }
        let mut crc = Hasher::new();
        crc.update(actual);
        Ok(crc)
    }
}

/// An expert's parts that have any bytes, packed into the buffer from `offset` on.
fn parts(view: ExpertView<'_>, mut offset: usize) -> Result<impl Iterator<Item = PartCopy<'_>>> {
    let Expert { id: expert, ref parts, .. } = *view.expert();
    ensure!(view.tier() == Tier::Vram, "{expert} is not on the device");
    let parts = parts.iter().enumerate().filter_map(move |(number, part)| {
        let copy = PartCopy { expert, number, part, address: view.part_address(number)?, offset };
        offset += part.bytes;
        Some(copy)
    });
    Ok(parts.filter(|copy| copy.part.bytes > 0))
}
