//! Getting experts to the device from wherever they are.
//!
//! Pinned experts go in one batch. The rest go in waves through a ring of pinned buffers: all
//! threads fill one buffer, in small jobs so that they end together, and it leaves as one batch
//! while they fill the next. A buffer is shared with its upload until that upload's fence has
//! passed, so it cannot be rewritten early.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    panic,
    sync::Arc,
    time::{Duration, Instant},
};

use hostpin_hal::{CopyOp, Hold, HostBuffer, HostMemory, Queue, os};
use parking_lot::Mutex;

use super::{
    copier::{Copier, Target, Upload},
    crew::{Crew, Job, MAX_THREADS, Outcome},
};
use crate::{
    Error, Result, Warning, WarningKind,
    inventory::{Inventory, Reading},
    pins::Pinner,
    store::stats::Meters,
};

const BUFFERS: usize = 4;
/// A buffer has one expert's worth for each thread, up to this much: 64 MiB for the whole ring.
const MAX_SHARE: usize = 1 << 20;
/// A ring is not shrunk below this to get it pinned.
const MIN_RING: usize = 128 << 10;
/// A request goes in two waves or more, so that filling and sending overlap, but a wave smaller
/// than this is not worth waking the threads again.
const MIN_WAVE: usize = 4 << 20;
const JOB: usize = 256 << 10;

/// One expert to send, from its cell or else from the source.
pub(super) struct Delivery<'a> {
    pub expert: usize,
    pub cell: Option<&'a Arc<HostBuffer>>,
    pub slot: &'a mut Target,
}

pub(in crate::store) struct Stager {
    inventory: Arc<Inventory>,
    meters: Arc<Meters>,
    staging: Mutex<Staging>,
    pub bytes: usize,
}

struct Staging {
    /// The one used longest ago is first.
    buffers: VecDeque<Buffer>,
    crew: Crew<Fill>,
}

struct Buffer {
    memory: Arc<HostBuffer>,
    upload: Option<Hold>,
}

/// Filling a slice of a buffer with an expert's bytes from `at` on.
struct Fill {
    inventory: Arc<Inventory>,
    reading: Reading,
    expert: usize,
    cell: Option<Arc<HostBuffer>>,
    at: usize,
    into: HostBuffer,
    took: Duration,
}

impl Job for Fill {
    fn run(&mut self) -> Result<()> {
        let Self { inventory, reading, expert, cell, at, into, took } = self;
        let (started, len) = (Instant::now(), into.len());
        match cell {
            Some(cell) => into.copy_from_slice(&cell[*at..][..len]),
            None => inventory.read(*expert, *at, into, *reading)?,
        }
        *took = started.elapsed();
        Ok(())
    }
}

/// A delivery, and the bytes of its expert that go in this wave.
type Piece<'a, 'b> = (&'a mut Delivery<'b>, Range<usize>);

impl Stager {
    /// Pins a ring, smaller if need be, and pageable only if even a small one is refused.
    pub fn new(
        pinner: &Pinner,
        inventory: &Arc<Inventory>,
        meters: &Arc<Meters>,
        threads: usize,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let threads = threads.min(MAX_THREADS);
        let share = inventory.largest().next_multiple_of(os::page_size()).min(MAX_SHARE);
        let wanted = BUFFERS * threads * share;
        let mut bytes = wanted;
        let mut ring = loop {
            match pinner.try_pin(bytes)? {
                Some(ring) => break ring,
                None if bytes > MIN_RING => bytes /= 2,
                None => {
                    warnings.push(Warning::raise(
                        WarningKind::StagingPageable,
                        "Not even a staging ring could be pinned, so the driver copies from \
                         pageable memory, several times slower."
                            .into(),
                        &pinner.policy.remedy,
                    ));
                    break pinner.map(wanted)?;
                }
            }
        };
        let bytes = ring.len();
        let buffer =
            |_| Ok(Buffer { memory: ring.split_front(bytes / BUFFERS)?.into(), upload: None });
        let buffers = (0..BUFFERS).map(buffer).collect::<Result<_>>()?;
        let staging = Mutex::new(Staging { buffers, crew: Crew::new(threads)? });
        Ok(Self { inventory: inventory.clone(), meters: meters.clone(), staging, bytes })
    }

    /// Returns once every copy is enqueued on `copier`, with a hold that passes when all are over.
    pub(super) fn deliver<'a>(
        &self,
        copier: &Copier,
        reading: Reading,
        deliveries: impl IntoIterator<Item = Delivery<'a>>,
    ) -> Result<Option<Hold>> {
        let (mut pinned, mut staged) = (Vec::new(), Vec::new());
        for delivery in deliveries {
            match delivery.cell {
                Some(from) if from.memory() == HostMemory::Pinned => {
                    pinned.push(Upload {
                        from,
                        part: 0..self.inventory.size(delivery.expert),
                        slot: delivery.slot,
                        offset: 0,
                    });
                }
                _ => staged.push(delivery),
            }
        }
        if !pinned.is_empty() {
            copier.upload(&mut pinned)?;
        }
        self.stage(copier, reading, &mut staged)?;
        let last = staged.last().map(|it| &it.slot).or(pinned.last().map(|it| &it.slot));
        Ok(last.and_then(|slot| slot.last_write().cloned()))
    }

    /// Copies each expert from one cell into another of its class, on all threads.
    pub(super) fn copy_cells(
        &self,
        copies: Vec<(usize, Arc<HostBuffer>, HostBuffer)>,
    ) -> Vec<HostBuffer> {
        let job = |(expert, from, into)| Fill {
            inventory: self.inventory.clone(),
            reading: Reading::Repeatedly,
            expert,
            cell: Some(from),
            at: 0,
            into,
            took: Duration::ZERO,
        };
        // Only a read of the source can fail.
        let (jobs, _) =
            self.run(&mut self.staging.lock().crew, copies.into_iter().map(job).collect());
        jobs.into_iter().map(|job| job.into).collect()
    }

    /// The link's speed in bytes a second, by uploads of up to `len` bytes to `slot`.
    pub fn measure_link(&self, queue: &Queue, slot: &mut Target, len: usize) -> Result<f64> {
        const COPIES: usize = 8;
        let staging = self.staging.lock();
        let from = &staging.buffers[0].memory;
        let len = len.min(from.len());
        let mut time = |copies: usize| -> Result<Duration> {
            let started = Instant::now();
            for _ in 0..copies {
                queue.upload([CopyOp::new(from, slot).only(0..len)])?;
            }
            slot.wait()?;
            Ok(started.elapsed().max(Duration::from_nanos(1)))
        };
        // The first wakes the link.
        time(1)?;
        Ok((COPIES * len) as f64 / time(COPIES)?.as_secs_f64())
    }

    /// Sends the experts, laid end to end, in waves of equal length.
    fn stage(&self, copier: &Copier, reading: Reading, mut rest: &mut [Delivery]) -> Result<()> {
        let total: usize = rest.iter().map(|it| self.inventory.size(it.expert)).sum();
        let waves = total.div_ceil(self.bytes / BUFFERS).max((total / MIN_WAVE).min(2));
        // The bytes of the first of `rest` that earlier waves took.
        let mut sent = 0;
        while !rest.is_empty() {
            let (mut room, mut pieces, mut finished) = (total.div_ceil(waves), Vec::new(), 0);
            for delivery in rest.iter_mut() {
                let size = self.inventory.size(delivery.expert);
                let part = sent..size.min(sent + room);
                room -= part.len();
                (sent, finished) =
                    if part.end == size { (0, finished + 1) } else { (part.end, finished) };
                pieces.push((delivery, part));
                if room == 0 {
                    break;
                }
            }
            self.send(copier, reading, pieces)?;
            rest = &mut rest[finished..];
        }
        Ok(())
    }

    fn send(&self, copier: &Copier, reading: Reading, pieces: Vec<Piece>) -> Result<()> {
        let Staging { buffers, crew } = &mut *self.staging.lock();
        buffers.rotate_left(1);
        let buffer = &mut buffers[BUFFERS - 1];
        buffer.upload.as_ref().map_or(Ok(()), Hold::wait)?;
        let memory =
            Arc::get_mut(&mut buffer.memory).ok_or(Error::Busy("a staging buffer is in flight"))?;

        let mut jobs = Vec::new();
        for (Delivery { expert, cell, .. }, part) in &pieces {
            let even = part.len().div_ceil(part.len().div_ceil(JOB));
            for at in part.clone().step_by(even) {
                let (inventory, into) =
                    (self.inventory.clone(), memory.split_front(even.min(part.end - at))?);
                jobs.push(Fill {
                    inventory,
                    reading,
                    expert: *expert,
                    cell: cell.cloned(),
                    at,
                    into,
                    took: Duration::ZERO,
                });
            }
        }
        let (jobs, outcome) = self.run(crew, jobs);
        for Fill { into, .. } in jobs.into_iter().rev() {
            let rest = mem::replace(memory, into);
            memory.join(rest).ok().expect("the slices of a buffer come back in order");
        }
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))?;

        let (from, mut end) = (&buffer.memory, 0);
        let mut batch = Vec::with_capacity(pieces.len());
        for (Delivery { slot, .. }, part) in pieces {
            batch.push(Upload { from, part: end..end + part.len(), slot, offset: part.start });
            end += part.len();
        }
        let enqueued = copier.upload(&mut batch);
        buffer.upload = batch[0].slot.last_write().cloned();
        enqueued.inspect(|()| self.meters.staged_bytes.add(end as u64))
    }

    fn run(&self, crew: &mut Crew<Fill>, jobs: Vec<Fill>) -> (Vec<Fill>, Outcome) {
        let started = Instant::now();
        let (jobs, outcome) = crew.run(jobs);
        let took = jobs.iter().map(|job| (job.took, job.cell.is_none()));
        self.meters.add_staging(started.elapsed(), took);
        (jobs, outcome)
    }
}
