//! Sending experts that are not pinned through the stager's buffers.
//!
//! All threads fill one buffer, in small jobs so that they end together, and it leaves as one batch
//! while they fill the next. A disk must never run dry, so its waves are posted as far ahead as
//! there are buffers. A buffer is shared with its upload until that upload's fence has passed, so
//! it cannot be rewritten early.

use std::{
    collections::VecDeque,
    iter,
    ops::Range,
    panic,
    sync::Arc,
    time::{Duration, Instant},
};

use hostpin_hal::{Hold, HostBuffer};

use super::{
    copier::{Copier, Target, Upload},
    crew::{Crew, JOB, read_size},
    fill::Fill,
    job::Outcome,
    read::Read,
    split::{rejoin, split},
};
use crate::{
    Error, Result,
    inventory::{Inventory, Reading},
    store::{memory::Home, stats::Meters},
};

pub(super) const BUFFERS: usize = 4;
/// A request goes in several waves, so that filling and sending overlap, but a wave smaller than
/// this is not worth waking the threads again.
const MIN_WAVE: usize = 4 << 20;

/// One expert to send.
pub(super) struct Delivery<'a> {
    pub expert: usize,
    pub home: &'a Home,
    /// A cell for the CPU to fill on the way.
    pub landing: Option<&'a mut HostBuffer>,
    pub slot: &'a mut Target,
}

pub(super) struct Staging {
    /// Those that no wave has. The one used longest ago is first.
    pub buffers: VecDeque<Buffer>,
    pub crew: Crew<Fill>,
}

pub(super) struct Buffer {
    pub memory: Arc<HostBuffer>,
    pub upload: Option<Hold>,
}

/// A buffer that the threads are filling.
struct Wave {
    buffer: Buffer,
    pieces: Vec<Piece>,
}

/// The bytes of one delivery that go in a wave.
struct Piece {
    delivery: usize,
    window: Range<usize>,
    /// Where they are in the buffer.
    at: usize,
    jobs: usize,
}

/// One request on its way through the buffers.
pub(super) struct Waves<'a, 'b> {
    pub staging: &'a mut Staging,
    pub inventory: &'a Arc<Inventory>,
    pub meters: &'a Meters,
    pub copier: &'a Copier,
    pub reading: Reading,
    pub deliveries: &'a mut [Delivery<'b>],
}

/// How a request is cut.
#[derive(Clone, Copy)]
struct Cut {
    wave: usize,
    job: usize,
    /// Waves that are posted at one time.
    ahead: usize,
}

impl Waves<'_, '_> {
    /// Returns a hold that passes when all have arrived.
    pub fn send(mut self) -> Result<Option<Hold>> {
        let cut = self.cut();
        let mut landed = Vec::from_iter(iter::repeat_with(Vec::new).take(self.deliveries.len()));
        let (mut posted, mut outcome, mut last) = (VecDeque::new(), Ok(Ok(())), None);
        // The next delivery, and the bytes of it that earlier waves took.
        let mut next = (0, 0);
        loop {
            let is_sound = matches!(outcome, Ok(Ok(())));
            if is_sound && posted.len() < cut.ahead && next.0 < self.deliveries.len() {
                outcome = Ok(self.post(cut, &mut next).map(|wave| posted.push_back(wave)));
                continue;
            }
            let Some(mut wave) = posted.pop_front() else { break };
            let filled = self.collect(&mut wave, &mut landed);
            match filled {
                Ok(Ok(())) if is_sound => {
                    outcome = Ok(self.upload(&mut wave).map(|hold| last = Some(hold)));
                }
                failed if is_sound => outcome = failed,
                _ => {}
            }
            self.staging.buffers.push_back(wave.buffer);
        }
        for (delivery, slices) in self.deliveries.iter_mut().zip(landed) {
            if let Some(cell) = &mut delivery.landing {
                rejoin(cell, slices.into_iter());
            }
        }
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic)).map(|()| last)
    }

    fn cut(&self) -> Cut {
        let total: usize = self.deliveries.iter().map(|it| self.inventory.size(it.expert)).sum();
        let reads_misses = self.reading != Reading::Load
            && self.deliveries.iter().any(|it| it.home.cell().is_none());
        let (job, ahead) = match reads_misses {
            true => (read_size(total), BUFFERS),
            false => (JOB, 1),
        };
        let room = self.staging.buffers[0].memory.len();
        let waves = total.div_ceil(room).max((total / MIN_WAVE).min(ahead.max(2)));
        Cut { wave: total.div_ceil(waves), job, ahead }
    }

    fn post(&mut self, cut: Cut, (delivery, sent): &mut (usize, usize)) -> Result<Wave> {
        let Staging { buffers, crew } = &mut *self.staging;
        buffers.rotate_left(1);
        let buffer = buffers.back_mut().expect("no more waves are posted than there are buffers");
        buffer.upload.as_ref().map_or(Ok(()), Hold::wait)?;
        let memory =
            Arc::get_mut(&mut buffer.memory).ok_or(Error::Busy("a staging buffer is in flight"))?;

        let (mut left, capacity) = (cut.wave, memory.len());
        let (mut pieces, mut jobs) = (Vec::new(), Vec::new());
        while left > 0
            && let Some(Delivery { expert, home, landing, .. }) = self.deliveries.get_mut(*delivery)
        {
            let (size, room) = (self.inventory.size(*expert), memory.len());
            let wanted = (size - *sent).min(left).min(room);
            let is_long_miss = self.reading != Reading::Load && wanted >= JOB / 4;
            let mut skew = match home.cell() {
                None if is_long_miss => self.inventory.skew(*expert, *sent, memory.as_ptr().addr()),
                _ => 0,
            };
            let window = *sent..*sent + wanted.min(room - skew);
            let (at, first_job) = (capacity - room + skew, jobs.len());
            for window in self.inventory.reads(*expert, window.clone(), cut.job) {
                jobs.push(Fill {
                    cell: home.cell().cloned(),
                    into: split(memory, skew + window.len()),
                    landing: landing.as_mut().map(|cell| split(cell, window.len())),
                    read: Read::new(self.inventory, *expert, window, self.reading),
                    took: Duration::ZERO,
                });
                skew = 0;
            }
            left = (left - window.len()).min(memory.len());
            let (end, jobs) = (window.end, jobs.len() - first_job);
            pieces.push(Piece { delivery: *delivery, window, at, jobs });
            (*delivery, *sent) = if end == size { (*delivery + 1, 0) } else { (*delivery, end) };
        }
        crew.post(jobs);
        Ok(Wave { buffer: buffers.pop_back().expect("it was just used"), pieces })
    }

    /// Makes the wave's buffer whole again, and adds its slices of landing cells to `landed`.
    fn collect(&mut self, wave: &mut Wave, landed: &mut [Vec<HostBuffer>]) -> Outcome {
        let started = Instant::now();
        let (mut jobs, outcome) = self.staging.crew.collect();
        if self.reading != Reading::Ahead {
            let took = jobs.iter().map(|job| (job.took, job.cell.is_none()));
            self.meters.add_staging(started.elapsed(), took);
        }
        let owners = wave.pieces.iter().flat_map(|it| iter::repeat_n(it.delivery, it.jobs));
        owners.zip(&mut jobs).for_each(|(owner, job)| landed[owner].extend(job.landing.take()));
        let memory = Arc::get_mut(&mut wave.buffer.memory).expect("no copy has it meanwhile");
        rejoin(memory, jobs.into_iter().map(|job| job.into));
        outcome
    }

    fn upload(&mut self, Wave { buffer, pieces }: &mut Wave) -> Result<Hold> {
        let (from, deliveries) = (&buffer.memory, &mut self.deliveries[pieces[0].delivery..]);
        let mut batch = Vec::with_capacity(pieces.len());
        for (Piece { window, at, .. }, Delivery { slot, .. }) in pieces.iter().zip(deliveries) {
            batch.push(Upload { from, part: *at..at + window.len(), slot, offset: window.start });
        }
        let enqueued = self.copier.upload(&mut batch);
        buffer.upload = batch[0].slot.last_write().cloned();
        let bytes = pieces.iter().map(|piece| piece.window.len() as u64).sum();
        enqueued.inspect(|_| self.meters.staged_bytes.add(bytes))
    }
}
