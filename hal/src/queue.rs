//! Checked copies. All validation of a copy is here, for every backend.

use std::{mem, ops::Range, ptr::NonNull, sync::Arc};

use crate::{
    Backend, CopyQueue, DeviceBuffer, DeviceCopy, Error, Held, Hold, HostBuffer, RawCopy, Result,
    Scattered, Timeline, Transfer,
};

/// One copy of a batch, from a shared source into an exclusive destination.
pub struct CopyOp<'a, S, D> {
    source: &'a Arc<S>,
    target: &'a mut Transfer<D>,
    offset: usize,
    part: Option<Range<usize>>,
}

impl<'a, S, D> CopyOp<'a, S, D> {
    /// Copies all of `source` to the start of `target`.
    pub fn new(source: &'a Arc<S>, target: &'a mut Transfer<D>) -> Self {
        Self { source, target, offset: 0, part: None }
    }

    /// Writes at `offset` in the destination.
    pub fn at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Copies only this range of the source.
    pub fn only(self, part: Range<usize>) -> Self {
        Self { part: Some(part), ..self }
    }

    /// The range of the source, once it is known to fit both buffers.
    fn checked(&self, source_len: usize, target_len: usize) -> Result<Range<usize>> {
        let (offset, part) = (self.offset, self.part.clone().unwrap_or(0..source_len));
        let fits_target = offset.checked_add(part.len()).is_some_and(|end| end <= target_len);
        if part.start <= part.end && part.end <= source_len && fits_target {
            return Ok(part);
        }
        Err(Error::Invalid(format!(
            "a copy of bytes {part:?} of a buffer of {source_len} \
             to offset {offset} of a buffer of {target_len}"
        )))
    }
}

/// An in-order queue of copies on one backend.
///
/// Each call returns a [`Hold`] on its sources and leaves a clone in each destination. After an
/// error the destinations hold unspecified bytes, and every buffer can still be used.
#[derive(Clone)]
pub struct Queue {
    raw: Arc<dyn CopyQueue>,
    timeline: Arc<dyn Timeline>,
    backend: Arc<dyn Backend>,
}

impl Queue {
    /// Creates a queue on `backend`.
    pub fn new(backend: &Arc<dyn Backend>) -> Result<Self> {
        backend.create_queue().map(|raw| Self::of(raw, backend))
    }

    /// Creates a queue whose timeline also runs kernels.
    pub fn for_kernels(backend: &Arc<dyn Backend>) -> Result<Self> {
        backend.create_stream().map(|raw| Self::of(raw, backend))
    }

    fn of(raw: Arc<dyn CopyQueue>, backend: &Arc<dyn Backend>) -> Self {
        Self { timeline: raw.clone(), raw, backend: backend.clone() }
    }

    pub(crate) fn raw(&self) -> &dyn CopyQueue {
        &*self.raw
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// The queue as a timeline.
    pub fn timeline(&self) -> &Arc<dyn Timeline> {
        &self.timeline
    }

    /// Enqueues one batch of copies to the device.
    pub fn upload<'a>(
        &self,
        copies: impl IntoIterator<Item = CopyOp<'a, HostBuffer, DeviceBuffer>>,
    ) -> Result<Hold> {
        let describe = |copy: &CopyOp<HostBuffer, DeviceBuffer>, raw: &mut Vec<RawCopy>| {
            let device = self.ours(copy.target.in_flight())?;
            let part = copy.checked(copy.source.len(), device.len())?;
            // SAFETY: `checked` put the range inside the buffer.
            raw.extend(unsafe {
                let host = copy.source.start().add(part.start);
                raw_copies(host, device, copy.offset..copy.offset + part.len())
            });
            Ok(())
        };
        // SAFETY: `batch` passes checked ranges and keeps them as the trait requires.
        self.batch(copies, describe, |raw| unsafe { self.raw.upload(raw) })
    }

    /// Enqueues one batch of copies to the device, each of all the pieces of an image.
    pub fn gather<'a>(
        &self,
        copies: impl IntoIterator<Item = CopyOp<'a, Scattered, DeviceBuffer>>,
    ) -> Result<Hold> {
        let describe = |copy: &CopyOp<Scattered, DeviceBuffer>, raw: &mut Vec<RawCopy>| {
            let device = self.ours(copy.target.in_flight())?;
            if copy.checked(copy.source.size(), device.len())?.len() < copy.source.size() {
                return Err(Error::Invalid("a scattered image is copied whole".into()));
            }
            let mut offset = copy.offset;
            for (host, len) in copy.source.pieces() {
                // SAFETY: the piece has `len` bytes.
                raw.extend(unsafe { raw_copies(host, device, offset..offset + len) });
                offset += len;
            }
            Ok(())
        };
        // SAFETY: each piece lies in one chunk, which `batch` keeps pinned and shared, and together
        // they fit a buffer that it keeps exclusive.
        self.batch(copies, describe, |raw| unsafe { self.raw.upload(raw) })
    }

    /// Enqueues one batch of copies to the host.
    pub fn download<'a>(
        &self,
        copies: impl IntoIterator<Item = CopyOp<'a, DeviceBuffer, HostBuffer>>,
    ) -> Result<Hold> {
        let describe = |copy: &CopyOp<DeviceBuffer, HostBuffer>, raw: &mut Vec<RawCopy>| {
            let (device, host) = (self.ours(copy.source)?, copy.target.in_flight());
            let part = copy.checked(device.len(), host.size())?;
            // SAFETY: `checked` put the range inside the buffer.
            raw.extend(unsafe { raw_copies(host.start().add(copy.offset), device, part) });
            Ok(())
        };
        // SAFETY: `batch` passes checked ranges and keeps them as the trait requires.
        self.batch(copies, describe, |raw| unsafe { self.raw.download(raw) })
    }

    /// Enqueues one batch of copies to the host, each of the first bytes of a buffer that is itself
    /// a destination. They follow the copies into it so far, and later ones follow them.
    pub fn write_back<'a>(
        &self,
        copies: impl IntoIterator<
            Item = (&'a mut Transfer<DeviceBuffer>, &'a mut Transfer<HostBuffer>, usize),
        >,
    ) -> Result<Hold> {
        let copies = copies.into_iter().map(|(source, target, len)| (source, 0..len, target));
        self.write_back_ranges(copies, None)
    }

    /// Like [`write_back`](Self::write_back), for a range of each source. With `call_bytes`, the
    /// driver is called for so many bytes at a time, and the pauses between the calls leave room on
    /// the link for a kernel's reads.
    pub fn write_back_ranges<'a>(
        &self,
        copies: impl IntoIterator<
            Item = (&'a mut Transfer<DeviceBuffer>, Range<usize>, &'a mut Transfer<HostBuffer>),
        >,
        call_bytes: Option<usize>,
    ) -> Result<Hold> {
        let (mut raw, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for (source, bytes, target) in copies {
            let (device, host) = (self.ours(source.in_flight())?, target.in_flight());
            let (from, to) = (device.len(), host.size());
            if bytes.is_empty() || bytes.end > from || bytes.len() > to {
                let copy =
                    format!("a copy of bytes {bytes:?} of a buffer of {from} to one of {to}");
                return Err(Error::Invalid(copy));
            }
            let step = call_bytes.unwrap_or(bytes.len()).max(1);
            for start in bytes.clone().step_by(step) {
                let part = start..bytes.end.min(start + step);
                // SAFETY: the host's buffer has room for all of `bytes`.
                raw.extend(unsafe {
                    raw_copies(host.start().add(start - bytes.start), device, part)
                });
            }
            sources.push(source);
            targets.push(target);
        }
        self.submit_from(sources, targets, &raw, |raw| {
            let mut calls = raw.chunks(if call_bytes.is_some() { 1 } else { raw.len() });
            // SAFETY: the ranges are checked. Both ends get the hold, so neither is freed, lent or
            // written before it has passed.
            calls.try_for_each(|call| unsafe { self.raw.download(call) })
        })
    }

    /// Enqueues one batch of copies within the device. Each fills a target from the source's bytes
    /// at an offset, where both have memory. They are ordered as write-backs are.
    pub fn copy_within<'a>(
        &self,
        copies: impl IntoIterator<
            Item = (&'a mut Transfer<DeviceBuffer>, usize, &'a mut Transfer<DeviceBuffer>),
        >,
    ) -> Result<Hold> {
        let (mut raw, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for (source, offset, target) in copies {
            let (from, to) = (self.ours(source.in_flight())?, self.ours(target.in_flight())?);
            for (start, address, len) in to.ranges(0..to.len()) {
                let start = offset.saturating_add(start);
                let pieces = from.ranges(start..start.saturating_add(len));
                raw.extend(
                    pieces.map(|(at, from, len)| DeviceCopy::new(from, address + at as u64, len)),
                );
            }
            sources.push(source);
            targets.push(target);
        }
        // SAFETY: the ranges lie in distinct buffers, and both ends get the hold.
        let enqueue = |raw: &[DeviceCopy]| unsafe { self.raw.copy_within(raw) };
        self.submit_from(sources, targets, &raw, enqueue)
    }

    /// Enqueues zeroing all of `target`.
    pub fn zero(&self, target: &mut Transfer<DeviceBuffer>) -> Result<Hold> {
        let buffer = self.ours(target.in_flight())?;
        let ranges = Vec::from_iter(buffer.ranges(0..buffer.len()));
        // SAFETY: each range is in one buffer of this backend, which `submit` keeps exclusive.
        let zero = |(_, address, len)| unsafe { self.raw.zero(address, len) };
        self.submit(Vec::new(), &mut [target], || ranges.into_iter().try_for_each(zero))
    }

    /// Allocates `len` bytes, and waits until they are zeroed. Under WDDM no VRAM is taken until it
    /// is written.
    pub fn allocate_zeroed(&self, len: usize) -> Result<DeviceBuffer> {
        let mut buffer = Transfer::new(DeviceBuffer::allocate(&self.backend, len)?);
        self.zero(&mut buffer)?;
        buffer.finish()
    }

    /// `describe` appends the raw copies of one copy.
    fn batch<'a, S: Send + Sync + 'static, D: 'a>(
        &self,
        copies: impl IntoIterator<Item = CopyOp<'a, S, D>>,
        describe: impl Fn(&CopyOp<S, D>, &mut Vec<RawCopy>) -> Result<()>,
        enqueue: impl FnOnce(&[RawCopy]) -> Result<()>,
    ) -> Result<Hold> {
        let (mut raw, mut sources, mut targets) = (Vec::new(), Vec::<Held>::new(), Vec::new());
        for copy in copies {
            describe(&copy, &mut raw)?;
            sources.push(copy.source.clone());
            targets.push(copy.target);
        }
        self.submit(sources, &mut targets, || if raw.is_empty() { Ok(()) } else { enqueue(&raw) })
    }

    /// Like [`submit`](Self::submit), for `sources` that are destinations of other copies too.
    fn submit_from<D, C>(
        &self,
        sources: Vec<&mut Transfer<DeviceBuffer>>,
        mut targets: Vec<&mut Transfer<D>>,
        raw: &[C],
        enqueue: impl FnOnce(&[C]) -> Result<()>,
    ) -> Result<Hold> {
        sources.iter().try_for_each(|source| source.order_before(&self.timeline))?;
        let mut was_enqueued = false;
        let outcome = self.submit(Vec::new(), &mut targets, || {
            was_enqueued = !raw.is_empty();
            if was_enqueued { enqueue(raw) } else { Ok(()) }
        });
        if was_enqueued && let Some(hold) = targets[0].last_write() {
            for source in sources {
                source.push(hold.clone());
            }
        }
        outcome
    }

    /// Runs `enqueue` after all earlier writes to `targets`, and fences it even if it fails,
    /// because a failed batch may be partly enqueued.
    fn submit<D>(
        &self,
        sources: Vec<Held>,
        targets: &mut [&mut Transfer<D>],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<Hold> {
        for target in targets.iter() {
            target.order_before(&self.timeline)?;
        }
        let unfenced = AbortOnUnwind;
        let enqueued = enqueue();
        let hold = Hold::new(self.timeline.clone(), sources);
        for target in targets {
            target.push(hold.clone());
        }
        mem::forget(unfenced);
        enqueued.map(|()| hold)
    }

    fn ours<'b>(&self, buffer: &'b DeviceBuffer) -> Result<&'b DeviceBuffer> {
        if Arc::ptr_eq(buffer.backend(), &self.backend) {
            return Ok(buffer);
        }
        Err(Error::Invalid("a device buffer of another backend".into()))
    }
}

/// The copies between `bytes` of `device` and the host memory from `host` on.
///
/// # Safety
///
/// The host's buffer has as many bytes from `host` on.
unsafe fn raw_copies(
    host: NonNull<u8>,
    device: &DeviceBuffer,
    bytes: Range<usize>,
) -> impl Iterator<Item = RawCopy> {
    // SAFETY: each offset is less than the length of `bytes`.
    let host_at = move |offset| unsafe { host.add(offset) };
    device
        .ranges(bytes)
        .map(move |(offset, address, len)| RawCopy::new(host_at(offset), address, len))
}

/// A backend that panics between a copy and its fence would unwind into freeing live buffers.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}
