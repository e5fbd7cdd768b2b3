//! Sending a fetch's unpinned experts through pinned staging buffers.
//!
//! A request goes in *waves* of one buffer each. All threads fill a wave, in small jobs so that they
//! end together, and it is uploaded while they fill the next. A disk must never run dry, so waves
//! from the file are posted as far ahead as there are buffers. A buffer is shared with its upload
//! until that upload's fence has passed, so it cannot be rewritten early.

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Instant};

use hostpin_hal::{CopyOp, Hold, HostBuffer, HostMemory, Queue, os};

use super::{
    disk::DiskQueue,
    engine::Engine,
    job::{COPY_BYTES, Destination, Failure, Job, MAX_THREADS, Source, read_bytes},
    read_buffers::{rejoin, split},
};
use crate::{
    Config, Result, Warning, WarningKind,
    inventory::{Inventory, Reading},
    pins::Pinner,
    store::state::Upload,
};

const BUFFERS: usize = 4;
/// A buffer has one expert's worth for each thread, up to this much: 64 MiB for all buffers.
const MAX_THREAD_BYTES: usize = 1 << 20;
/// The buffers are not shrunk below this to get them pinned.
const MIN_BYTES: usize = 128 << 10;
/// A request goes in several waves, so that filling and sending overlap, but a wave smaller than
/// this is not worth waking the threads again.
const MIN_WAVE: usize = 4 << 20;

pub(super) struct Staging {
    /// The buffers that no wave has. The one used longest ago is first.
    free: VecDeque<Buffer>,
    disk: DiskQueue,
}

struct Buffer {
    memory: Arc<HostBuffer>,
    upload: Option<Hold>,
}

/// A buffer that the threads are filling.
struct Wave {
    buffer: Buffer,
    batch: u64,
    /// The position of the first upload that has bytes in the wave.
    first_upload: usize,
    /// For that upload and the next ones: a window on the image, and where it starts in the buffer.
    windows: Vec<(Range<usize>, usize)>,
}

/// One request on its way through the buffers.
struct Request<'a, L> {
    engine: &'a Engine,
    uploads: Vec<&'a mut Upload<L>>,
    reading: Reading,
    wave_bytes: usize,
    job_bytes: usize,
    /// The next wave begins at this `offset` in the image of this upload.
    next_upload: usize,
    offset: usize,
}

impl Staging {
    /// Pins the buffers, smaller ones if need be. They are pageable only if small ones are refused.
    pub fn new(
        pinner: &Pinner,
        inventory: &Inventory,
        config: &Config,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let per_thread =
            inventory.largest().next_multiple_of(os::page_size()).min(MAX_THREAD_BYTES);
        let wanted = BUFFERS * config.threads().min(MAX_THREADS) * per_thread;
        let mut bytes = wanted;
        let mut memory = loop {
            match pinner.try_pin(bytes)? {
                Some(memory) => break memory,
                None if bytes > MIN_BYTES => bytes /= 2,
                None => {
                    let message = "The driver would not pin even a small copy buffer, so experts \
                                   reach the GPU several times slower.";
                    let (kind, remedy) = (WarningKind::StagingPageable, &pinner.policy.remedy);
                    warnings.push(Warning::raise(kind, message.into(), remedy));
                    break pinner.map(wanted)?;
                }
            }
        };
        let each = memory.len() / BUFFERS;
        let buffer = |_| Buffer { memory: Arc::new(split(&mut memory, each)), upload: None };
        Ok(Self { free: (0..BUFFERS).map(buffer).collect(), disk: DiskQueue::default() })
    }

    pub fn bytes(&self) -> usize {
        BUFFERS * self.any_buffer().len()
    }

    pub fn any_buffer(&self) -> &Arc<HostBuffer> {
        &self.free[0].memory
    }

    /// Enqueues all of a request's copies, and returns a hold that passes when they are over.
    pub fn send<'a, L>(
        &mut self,
        engine: &'a Engine,
        uploads: Vec<&'a mut Upload<L>>,
        queue: &Queue,
        reading: Reading,
    ) -> Result<Option<Hold>, Failure> {
        let total: usize = uploads.iter().map(|it| engine.inventory.size(it.expert)).sum();
        let reads_misses = uploads.iter().any(|upload| source(upload, reading).is_read_of_miss());
        let (job_bytes, max_posted) =
            if reads_misses { (read_bytes(total), BUFFERS) } else { (COPY_BYTES, 1) };
        let to_overlap = (total / MIN_WAVE).min(max_posted.max(2));
        let waves = total.div_ceil(self.any_buffer().len()).max(to_overlap);
        let wave_bytes = total.div_ceil(waves);
        let mut request =
            Request { engine, uploads, reading, wave_bytes, job_bytes, next_upload: 0, offset: 0 };

        let (mut posted, mut finished) = (VecDeque::new(), Vec::new());
        let mut outcome = Ok(None);
        loop {
            let has_more = request.next_upload < request.uploads.len();
            if has_more && outcome.is_ok() && posted.len() < max_posted {
                match self.post(&mut request) {
                    Ok(wave) => posted.push_back(wave),
                    Err(error) => outcome = Err(error.into()),
                }
                continue;
            }
            // After a failure too, every wave that was posted must give its slices back.
            let Some(mut wave) = posted.pop_front() else { break };
            let filled = self.collect(&request, &mut wave, &mut finished);
            outcome =
                outcome.and(filled).and_then(|()| Ok(Some(wave.upload(&mut request, queue)?)));
            self.free.push_back(wave.buffer);
        }
        for upload in request.uploads {
            if let Some(cell) = &mut upload.page_in {
                Job::return_page_in(&mut finished, upload.expert, cell);
            }
        }
        outcome
    }

    /// Cuts the next wave into jobs, and gives those to the pool.
    fn post<L>(&mut self, request: &mut Request<L>) -> Result<Wave> {
        let Engine { inventory, pool, .. } = request.engine;
        self.free.rotate_left(1);
        self.free.back().and_then(|it| it.upload.as_ref()).map_or(Ok(()), Hold::wait)?;
        let mut buffer =
            self.free.pop_back().expect("no more waves are posted than there are buffers");
        let memory = Arc::get_mut(&mut buffer.memory).expect("the buffer's last upload is over");

        let (capacity, first_upload) = (memory.len(), request.next_upload);
        let (mut windows, mut jobs, mut left) = (Vec::new(), Vec::new(), request.wave_bytes);
        while left > 0
            && let Some(upload) = request.uploads.get_mut(request.next_upload)
        {
            let source = source(upload, request.reading);
            let (expert, size) = (source.expert, inventory.size(source.expert));
            let wanted = (size - request.offset).min(left).min(memory.len());
            // A long read is placed so that the disk can write it straight into the buffer.
            let mut skew = match source.is_read_of_miss() && wanted >= COPY_BYTES / 4 {
                true => inventory.skew(expert, request.offset, memory.as_ptr().addr()),
                false => 0,
            };
            let window = request.offset..request.offset + wanted.min(memory.len() - skew);
            windows.push((window.clone(), capacity - memory.len() + skew));
            // The device fills a pinned cell from the slot.
            let mut page_in =
                upload.page_in.as_mut().filter(|it| it.memory() != HostMemory::Pinned);
            for part in inventory.reads(expert, window.clone(), request.job_bytes) {
                let destination = Destination::Buffer(split(memory, skew + part.len()));
                jobs.push(Job::new(source.clone(), part, destination, page_in.as_deref_mut()));
                skew = 0;
            }
            left = (left - window.len()).min(memory.len());
            request.offset = window.end % size;
            request.next_upload += usize::from(window.end == size);
        }
        Ok(Wave { buffer, batch: pool.post(jobs, &mut self.disk), first_upload, windows })
    }

    /// Waits for a wave's jobs, makes its buffer whole again, and adds the jobs to `finished`.
    fn collect<L>(
        &mut self,
        request: &Request<L>,
        wave: &mut Wave,
        finished: &mut Vec<Job>,
    ) -> Result<(), Failure> {
        let started = Instant::now();
        let (mut jobs, outcome) = request.engine.pool.collect(wave.batch, &mut self.disk);
        if request.reading != Reading::Ahead {
            Job::count_wait(&jobs, started.elapsed(), &request.engine.meters);
        }
        let memory =
            Arc::get_mut(&mut wave.buffer.memory).expect("no copy has the buffer meanwhile");
        rejoin(memory, jobs.iter_mut().filter_map(Job::take_buffer));
        finished.extend(jobs);
        outcome
    }
}

impl Wave {
    /// Enqueues the copies of a wave that is filled.
    fn upload<L>(&mut self, request: &mut Request<L>, queue: &Queue) -> Result<Hold> {
        let uploads = &mut request.uploads[self.first_upload..];
        let copies = self.windows.iter().zip(&mut *uploads).map(|((window, start), upload)| {
            let copy = CopyOp::new(&self.buffer.memory, &mut upload.slot);
            copy.only(*start..start + window.len()).at(upload.offset + window.start)
        });
        let enqueued = queue.upload(copies);
        self.buffer.upload = request.engine.fences.keep_last_write(&uploads[0].slot);
        Ok(enqueued?)
    }
}

fn source<L>(upload: &Upload<L>, reading: Reading) -> Source {
    Source { expert: upload.expert, cell: upload.source.cell().cloned(), reading }
}
