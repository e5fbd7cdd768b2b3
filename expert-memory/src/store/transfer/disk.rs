//! Making many jobs' reads from one thread, all at once, by io_uring.
//!
//! Threads that are woken to read a layer's misses leave the disk idle for a quarter of the time.
//! So a job whose bytes are on the disk comes here first, and goes to the threads when the bytes
//! have arrived. A job that cannot be served here goes to the threads as it came, and reads by itself.

use std::{cell::OnceCell, collections::VecDeque, time::Instant};

use hostpin_hal::os::{Finished, ReadQueue};

use super::{job::Job, read_buffers::ReadBuffers};
use crate::inventory::{ColdBytes, Inventory};

/// The most reads in flight, and the most read buffers that those and their jobs hold.
const DEPTH: usize = 32;

/// The number of a job's batch, and the job's position there.
pub(super) type JobId = (u64, usize);

/// Each thread that posts jobs to the pool has a queue of its own.
#[derive(Default)]
pub(in crate::store) struct DiskQueue {
    /// Opened at the first miss. There is none where the system forbids it.
    ring: OnceCell<Option<ReadQueue<Read>>>,
    waiting: VecDeque<(JobId, Job, ColdBytes)>,
    in_flight: usize,
}

struct Read {
    id: JobId,
    job: Job,
    len: usize,
    started: Instant,
}

/// The message and the remedy of a warning, if this system has io_uring and denies it to the store.
pub(in crate::store) fn forbidden_io_uring(
    inventory: &Inventory,
) -> Option<(String, &'static str)> {
    inventory.source().model().filter(|model| model.reads_directly())?;
    let error = ReadQueue::<()>::new(1).err().filter(|error| error.raw_os_error().is_some())?;
    let message = format!(
        "Threads read the experts that are on disk, which is about a quarter slower, because the \
         system refuses io_uring: {error}."
    );
    Some((
        message,
        "Allow io_uring in the container's seccomp profile and in kernel.io_uring_disabled.",
    ))
}

impl DiskQueue {
    /// Keeps `job` if it has to wait for the disk, and gives it back otherwise.
    pub(super) fn offer(&mut self, id: JobId, job: Job, inventory: &Inventory) -> Option<Job> {
        let may_have_ring = self.ring.get().is_none_or(Option::is_some);
        let cold = may_have_ring.then(|| job.cold_bytes(inventory)).flatten();
        match cold.filter(|_| self.ring.get_or_init(|| ReadQueue::new(DEPTH).ok()).is_some()) {
            Some(cold) => self.waiting.push_back((id, job, cold)),
            None => return Some(job),
        }
        None
    }

    /// Starts the reads that there is room for, and returns the jobs that can go on. If the call
    /// `waits` and the queue has any job, it returns at least one.
    pub(super) fn poll(
        &mut self,
        waits: bool,
        inventory: &Inventory,
        buffers: &ReadBuffers,
    ) -> Vec<(JobId, Job)> {
        let Some(Some(ring)) = self.ring.get_mut() else { return Vec::new() };
        let mut ready = Vec::new();
        while ring.room() > 0
            && buffers.lent() < DEPTH
            && let Some((id, mut job, cold)) = self.waiting.pop_front()
        {
            let Ok((memory, start)) = job.begin_direct_read(&cold, inventory, buffers) else {
                ready.push((id, job));
                continue;
            };
            let read = Read { id, job, len: cold.len, started: Instant::now() };
            ring.push(cold.file, cold.offset, memory, start..start + cold.len, read);
            self.in_flight += 1;
        }
        if self.in_flight == 0 {
            // The system has refused the ring, or jobs that will never run have the buffers.
            ready.extend(self.waiting.drain(..).map(|(id, job, _)| (id, job)));
        }
        for Finished { tag, into, is_whole, .. } in ring.turn(waits && ready.is_empty()) {
            let Read { id, mut job, len, started } = tag;
            job.end_direct_read(into, is_whole.then_some(len), started.elapsed());
            ready.push((id, job));
            self.in_flight -= 1;
        }
        if self.in_flight == 0 && ring.room() == 0 && self.waiting.is_empty() {
            self.ring = OnceCell::from(None);
        }
        ready
    }
}
