//! Checked copies. All validation of a copy is here, for every backend.

use std::{mem, ops::Range, sync::Arc};

use crate::{
    Backend, CopyQueue, DeviceBuffer, Error, Held, Hold, HostBuffer, RawCopy, Result, Scattered,
    Timeline, Transfer,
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
        let describe = |copy: &CopyOp<HostBuffer, DeviceBuffer>| {
            let device = self.ours(copy.target.in_flight())?;
            let part = copy.checked(copy.source.len(), device.len())?;
            // SAFETY: `checked` put the range inside the buffer.
            let start = unsafe { copy.source.start().add(part.start) };
            Ok(RawCopy::new(start, device.address() + copy.offset as u64, part.len()))
        };
        // SAFETY: `batch` passes checked ranges and keeps them as the trait requires.
        self.batch(copies, describe, |raw| unsafe { self.raw.upload(raw) })
    }

    /// Enqueues one batch of copies to the device, each of all the pieces of an image to the start
    /// of a buffer.
    pub fn gather<'a>(
        &self,
        copies: impl IntoIterator<Item = (&'a Arc<Scattered>, &'a mut Transfer<DeviceBuffer>)>,
    ) -> Result<Hold> {
        let (mut raw, mut sources, mut targets) = (Vec::new(), Vec::<Held>::new(), Vec::new());
        for (source, target) in copies {
            let device = self.ours(target.in_flight())?;
            let (len, room, mut to) = (source.size(), device.len(), device.address());
            if len > room {
                return Err(Error::Invalid(format!("a copy of {len} bytes to a buffer of {room}")));
            }
            for (start, len) in source.pieces() {
                raw.push(RawCopy::new(start, to, len));
                to += len as u64;
            }
            sources.push(source.clone());
            targets.push(target);
        }
        self.submit(sources, &mut targets, || match raw.is_empty() {
            true => Ok(()),
            // SAFETY: each piece lies in one chunk, which the hold keeps pinned and shared, and
            // together they fit a buffer that `submit` keeps exclusive.
            false => unsafe { self.raw.upload(&raw) },
        })
    }

    /// Enqueues one batch of copies to the host.
    pub fn download<'a>(
        &self,
        copies: impl IntoIterator<Item = CopyOp<'a, DeviceBuffer, HostBuffer>>,
    ) -> Result<Hold> {
        let describe = |copy: &CopyOp<DeviceBuffer, HostBuffer>| {
            let (device, host) = (self.ours(copy.source)?, copy.target.in_flight());
            let part = copy.checked(device.len(), host.size())?;
            // SAFETY: `checked` put the offset inside the buffer.
            let start = unsafe { host.start().add(copy.offset) };
            Ok(RawCopy::new(start, device.address() + part.start as u64, part.len()))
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
        self.write_back_in_pieces(copies, None)
    }

    /// Like [`write_back`](Self::write_back), with a call of the driver for each `piece` of so many
    /// bytes. The pauses between those leave room on the link for a kernel's reads.
    pub fn write_back_in_pieces<'a>(
        &self,
        copies: impl IntoIterator<
            Item = (&'a mut Transfer<DeviceBuffer>, &'a mut Transfer<HostBuffer>, usize),
        >,
        piece: Option<usize>,
    ) -> Result<Hold> {
        let (mut raw, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for (source, target, len) in copies {
            let (device, host) = (self.ours(source.in_flight())?, target.in_flight());
            let (from, to) = (device.len(), host.size());
            if len == 0 || len > from.min(to) {
                let copy = format!("a copy of {len} bytes from a buffer of {from} to one of {to}");
                return Err(Error::Invalid(copy));
            }
            let piece = piece.unwrap_or(len).max(1);
            raw.extend((0..len).step_by(piece).map(|at| {
                // SAFETY: the offset is inside the buffer.
                let start = unsafe { host.start().add(at) };
                RawCopy::new(start, device.address() + at as u64, piece.min(len - at))
            }));
            source.order_before(&self.timeline)?;
            sources.push(source);
            targets.push(target);
        }
        let mut was_enqueued = false;
        let outcome = self.submit(Vec::new(), &mut targets, || {
            was_enqueued = !raw.is_empty();
            let mut calls = raw.chunks(if piece.is_some() { 1 } else { raw.len().max(1) });
            // SAFETY: the ranges are checked. Both ends get the hold, so neither is freed, lent or
            // written before it has passed.
            calls.try_for_each(|call| unsafe { self.raw.download(call) })
        });
        if was_enqueued && let Some(hold) = targets[0].last_write() {
            sources.into_iter().for_each(|source| source.push(hold.clone()));
        }
        outcome
    }

    /// Enqueues zeroing all of `target`.
    pub fn zero(&self, target: &mut Transfer<DeviceBuffer>) -> Result<Hold> {
        let buffer = self.ours(target.in_flight())?;
        let (address, len) = (buffer.address(), buffer.len());
        self.submit(Vec::new(), &mut [target], || match len {
            0 => Ok(()),
            // SAFETY: the range is one buffer of this backend, which `submit` keeps exclusive.
            _ => unsafe { self.raw.zero(address, len) },
        })
    }

    fn batch<'a, S: Send + Sync + 'static, D: 'a>(
        &self,
        copies: impl IntoIterator<Item = CopyOp<'a, S, D>>,
        describe: impl Fn(&CopyOp<S, D>) -> Result<RawCopy>,
        enqueue: impl FnOnce(&[RawCopy]) -> Result<()>,
    ) -> Result<Hold> {
        let (mut raw, mut sources, mut targets) = (Vec::new(), Vec::<Held>::new(), Vec::new());
        for copy in copies {
            let described = describe(&copy)?;
            if described.len > 0 {
                raw.push(described);
                sources.push(copy.source.clone());
                targets.push(copy.target);
            }
        }
        self.submit(sources, &mut targets, || if raw.is_empty() { Ok(()) } else { enqueue(&raw) })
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

/// A backend that panics between a copy and its fence would unwind into freeing live buffers.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}
