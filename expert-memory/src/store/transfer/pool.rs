//! The threads that run jobs, for fetches and for the miss handler alike.
//!
//! A batch lasts a few hundred microseconds, and a general pool spends a third of that on waking.
//! Here one call wakes all threads, the caller works too, and it waits only for jobs that were begun,
//! never for a thread that is still waking. A batch's jobs are begun in order. No lock here is held
//! while a job runs or across a driver call.

use std::{
    collections::BTreeMap,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use hostpin_hal::threads::Affinity;

use super::{
    disk::DiskQueue,
    job::{Failure, Job, MAX_THREADS},
    read_buffers::ReadBuffers,
};
use crate::{Config, Result, inventory::Inventory, store::worker::Worker};

/// How long the caller stays awake for the last jobs, where it has more than one helper.
const SPIN: Duration = Duration::from_micros(200);

pub(in crate::store) struct Pool {
    shared: Arc<Shared>,
    /// The threads for copies, the caller's among them. Each has a core.
    copy_threads: usize,
    /// Threads that wait for reads need no core each, so there are more of them.
    read_threads: usize,
    /// Started when a batch first has work for them.
    workers: Mutex<Vec<Worker>>,
    affinity: Affinity,
}

/// With the standard library's `Condvar`, because `parking_lot`'s wakes one thread at a time.
struct Shared {
    inventory: Arc<Inventory>,
    buffers: ReadBuffers,
    queue: Mutex<WorkQueue>,
    /// For the threads that have a core each, and for the others.
    posted: [Condvar; 2],
    finished: Condvar,
}

#[derive(Default)]
struct WorkQueue {
    /// By number, and so oldest first.
    batches: BTreeMap<u64, Batch>,
    next_number: u64,
    is_stopping: bool,
}

#[derive(Default)]
struct Batch {
    /// A job is missing while the disk queue has it, and while it runs.
    jobs: Vec<Option<Job>>,
    next: usize,
    on_disk: usize,
    running: usize,
    failure: Option<Failure>,
}

impl Pool {
    pub fn new(inventory: Arc<Inventory>, config: &Config) -> Self {
        let copy_threads = config.threads().min(MAX_THREADS);
        let read_threads = if config.threads.is_some() { copy_threads } else { MAX_THREADS };
        let (buffers, queue, posted, finished) = Default::default();
        let shared = Arc::new(Shared { inventory, buffers, queue, posted, finished });
        Self {
            shared,
            copy_threads,
            read_threads,
            workers: Mutex::default(),
            affinity: Affinity::current(),
        }
    }

    /// Runs `jobs` until one fails, and gives all of them back in order.
    pub fn run(&self, jobs: Vec<Job>, disk: &mut DiskQueue) -> (Vec<Job>, Result<(), Failure>) {
        self.collect(self.post(jobs, disk), disk)
    }

    /// Has the threads begin `jobs` as soon as they have begun all earlier ones. Returns the batch's
    /// number, which must be [collected](Self::collect) with the same `disk`.
    pub(super) fn post(&self, jobs: Vec<Job>, disk: &mut DiskQueue) -> u64 {
        let mut queue = self.shared.lock();
        queue.next_number += 1;
        let number = queue.next_number;
        drop(queue);
        let offer = |(position, job)| disk.offer((number, position), job, &self.shared.inventory);
        let jobs = Vec::from_iter(jobs.into_iter().enumerate().map(offer));
        let ready = jobs.iter().flatten().count();
        let (on_disk, reads) = (jobs.len() - ready, jobs.iter().flatten().any(Job::has_to_read));

        let mut queue = self.shared.lock();
        let needs_help = ready > usize::from(queue.batches.is_empty());
        queue.batches.insert(number, Batch { jobs, on_disk, ..Batch::default() });
        drop(queue);
        if on_disk > 0 {
            self.poll_disk(number, disk, false);
        }
        if needs_help {
            self.wake_all(reads);
        }
        number
    }

    /// Helps with a batch that was posted, and returns it as [`run`](Self::run) does.
    pub(super) fn collect(
        &self,
        number: u64,
        disk: &mut DiskQueue,
    ) -> (Vec<Job>, Result<(), Failure>) {
        let shared = &*self.shared;
        let mut queue = shared.work(shared.lock(), Some(number));
        while queue.batch(number).on_disk > 0 {
            drop(queue);
            self.poll_disk(number, disk, true);
            queue = shared.work(shared.lock(), Some(number));
        }
        let idle_since = Instant::now();
        while queue.batch(number).running > 0 {
            queue = if self.copy_threads > 2 && idle_since.elapsed() < SPIN {
                drop(queue);
                thread::yield_now();
                shared.lock()
            } else {
                unpoisoned(shared.finished.wait(queue))
            };
        }
        let Batch { jobs, failure, .. } = queue.batches.remove(&number).unwrap_or_default();
        (jobs.into_iter().flatten().collect(), failure.map_or(Ok(()), Err))
    }

    /// Ends the threads, which start again when they are needed.
    pub fn stop_threads(&self) {
        let mut workers = unpoisoned(self.workers.lock());
        self.shared.stop();
        workers.clear();
        self.shared.lock().is_stopping = false;
    }

    /// Queues the jobs that the disk has done with, and wakes a thread for each job of batch
    /// `number` that can begin, but for the caller's.
    fn poll_disk(&self, number: u64, disk: &mut DiskQueue, waits: bool) {
        let ready = disk.poll(waits, &self.shared.inventory, &self.shared.buffers);
        if ready.is_empty() {
            return;
        }
        let reads = ready.iter().any(|(_, job)| job.has_to_read());
        let mut queue = self.shared.lock();
        for ((number, position), job) in ready {
            let batch = queue.batch(number);
            batch.jobs[position] = Some(job);
            batch.on_disk -= 1;
        }
        let Batch { jobs, next, .. } = queue.batch(number);
        let can_begin = jobs.iter().skip(*next).take_while(|job| job.is_some()).count();
        drop(queue);
        if reads {
            return self.wake_all(true);
        }
        for helpers in 1..can_begin {
            self.shared.posted[0].notify_one();
            self.start_threads(self.copy_threads.min(helpers + 1));
        }
    }

    fn wake_all(&self, reads: bool) {
        self.shared.posted[0].notify_all();
        if reads {
            self.shared.posted[1].notify_all();
        }
        self.start_threads(if reads { self.read_threads } else { self.copy_threads });
    }

    /// Makes the pool so many threads, the caller's included. With fewer it is only slower.
    fn start_threads(&self, threads: usize) {
        let mut workers = unpoisoned(self.workers.lock());
        while workers.len() + 1 < threads {
            let (worker, shared) =
                (Worker::on(self.affinity, "hostpin-stage"), self.shared.clone());
            let only_reads = workers.len() + 1 >= self.copy_threads;
            if worker.start().is_err() {
                return;
            }
            worker.run(move |_| {
                let mut queue = shared.work(shared.lock(), None);
                while !queue.is_stopping {
                    queue = unpoisoned(shared.posted[usize::from(only_reads)].wait(queue));
                    queue = shared.work(queue, None);
                }
            });
            workers.push(worker);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, WorkQueue> {
        unpoisoned(self.queue.lock())
    }

    fn stop(&self) {
        self.lock().is_stopping = true;
        self.posted.iter().for_each(Condvar::notify_all);
    }

    /// Runs the jobs that can begin, of `only` one batch or of all, with the queue unlocked meanwhile.
    fn work<'a>(
        &'a self,
        mut queue: MutexGuard<'a, WorkQueue>,
        only: Option<u64>,
    ) -> MutexGuard<'a, WorkQueue> {
        while let Some((number, position, mut job)) = queue.take_job(only) {
            drop(queue);
            let outcome = job.run(&self.inventory, &self.buffers);
            queue = self.lock();
            let batch = queue.batch(number);
            batch.jobs[position] = Some(job);
            if let Err(failure) = outcome {
                batch.failure = Some(failure);
                batch.next = usize::MAX;
            }
            batch.running -= 1;
            if batch.running == 0 {
                self.finished.notify_all();
            }
        }
        queue
    }
}

impl WorkQueue {
    fn batch(&mut self, number: u64) -> &mut Batch {
        self.batches.get_mut(&number).expect("a batch stays until its jobs are back")
    }

    fn take_job(&mut self, only: Option<u64>) -> Option<(u64, usize, Job)> {
        let numbers = only.unwrap_or(0)..=only.unwrap_or(u64::MAX);
        self.batches.range_mut(numbers).find_map(|(&number, batch)| {
            let job = batch.jobs.get_mut(batch.next)?.take()?;
            batch.next += 1;
            batch.running += 1;
            Some((number, batch.next - 1, job))
        })
    }
}

/// Jobs run with the lock released, so no panic leaves the queue half changed.
fn unpoisoned<T>(result: Result<T, PoisonError<T>>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}
