//! The thread that answers a kernel's doorbell with the experts that are not pinned.
//!
//! It makes no driver call, and takes no lock that is held across one: the engine may hold a
//! driver's lock while it waits for the very kernel that rang. A kernel cannot wake a thread, so
//! the handler polls during a step that may need it, and sleeps otherwise.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    thread,
    time::{Duration, Instant},
};

use hostpin_hal::resolve::{Doorbell, StagedMiss};
use parking_lot::Mutex;

use crate::{
    Result,
    inventory::Reading,
    store::{
        transfer::{Destination, DiskQueue, Engine, Failure, FailureSlot, Job, Source, read_bytes},
        worker::Worker,
    },
};

/// After this long without a request, the handler naps between polls.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(200);
/// A read that outlasts its step by this much is waited for no longer.
const STUCK: Duration = Duration::from_secs(1);

/// Dropping it waits for a read that is under way.
pub(super) struct MissHandler {
    worker: Worker,
    doorbell: Doorbell,
    /// Locked while a request is served.
    disk: Arc<Mutex<DiskQueue>>,
    /// The last step that needed the handler.
    step: Arc<Mutex<Arc<PolledStep>>>,
}

/// Each step has its own, so that a read which fails late is not blamed on a later step.
#[derive(Default)]
struct PolledStep {
    is_over: AtomicBool,
    has_requests: AtomicBool,
    failure: FailureSlot,
}

impl MissHandler {
    pub fn new(doorbell: Doorbell) -> Self {
        Self {
            worker: Worker::new("hostpin-misses"),
            doorbell,
            disk: Arc::default(),
            step: Arc::default(),
        }
    }

    /// Polls the doorbell until [`end_step`](Self::end_step).
    pub fn begin_step(&mut self, engine: &Arc<Engine>) -> Result<()> {
        self.worker.start()?;
        let (step, latest) = (Arc::<PolledStep>::default(), self.step.clone());
        *latest.lock() = step.clone();
        let (engine, doorbell, disk) = (engine.clone(), self.doorbell.clone(), self.disk.clone());
        self.worker.run(move |stop| {
            let mut last_request = Instant::now();
            while !step.is_over.load(Acquire) && !stop.load(Relaxed) {
                if let Some(misses) = doorbell.take_request() {
                    let disk = &mut disk.lock();
                    // The next step may have begun since the last look at `is_over`.
                    let step = latest.lock().clone();
                    step.has_requests.store(true, Release);
                    serve(misses, doorbell.buffer_bytes(), &engine, disk, &step.failure);
                    last_request = Instant::now();
                } else if last_request.elapsed() < SPIN {
                    thread::yield_now();
                } else {
                    thread::sleep(NAP);
                }
            }
        });
        Ok(())
    }

    /// Stops polling, and returns the source's failure. If the kernels `got_all` that they asked for,
    /// it waits for the last request's page-ins. Otherwise a read may be stuck.
    pub fn end_step(&mut self, got_all: bool) -> Option<Failure> {
        let step = self.step.lock().clone();
        if step.is_over.swap(true, Release) {
            return None;
        }
        if got_all && step.has_requests.load(Acquire) {
            drop(self.disk.lock());
        }
        step.failure.lock().take()
    }

    /// Waits for the request that is being served, if there is one and it is not stuck.
    pub fn settle(&self) {
        drop(self.disk.try_lock_for(STUCK));
    }

    /// Whether a read for an earlier step has still not returned.
    pub fn is_reading(&self) -> bool {
        self.disk.is_locked()
    }
}

/// Cuts `misses` into jobs, and has the pool write them to bounce buffers of `buffer_bytes`.
fn serve(
    misses: Vec<StagedMiss>,
    buffer_bytes: usize,
    engine: &Engine,
    disk: &mut DiskQueue,
    failure: &FailureSlot,
) {
    let (started, inventory) = (Instant::now(), &engine.inventory);
    let total = misses.iter().map(|miss| inventory.size(miss.expert())).sum();
    let (mut stagings, mut jobs) = (Vec::new(), Vec::new());
    for miss in &misses {
        let (expert, size) = (miss.expert(), inventory.size(miss.expert()));
        let mut staging = engine.state().begin_staging(expert);
        let source = Source { expert, cell: staging.memory.clone(), reading: Reading::Miss };
        let windows = match source.cell {
            Some(_) => {
                (0..size).step_by(buffer_bytes).map(|at| at..size.min(at + buffer_bytes)).collect()
            }
            None => inventory.reads(expert, 0..size, read_bytes(total)),
        };
        let first_job = jobs.len();
        for window in windows {
            let destination = Destination::Kernel(miss.clone(), failure.clone());
            let page_in = staging.page_in.as_mut().map(|(_, memory)| memory);
            jobs.push(Job::new(source.clone(), window, destination, page_in));
        }
        stagings.push((staging, first_job..jobs.len()));
    }

    // A job's failure is in `failure`.
    let (mut jobs, _) = engine.pool.run(jobs, disk);
    Job::count_wait(&jobs, started.elapsed(), &engine.meters);
    let mut finished = Vec::new();
    for (mut staging, its_jobs) in stagings {
        let its_jobs = &mut jobs[its_jobs];
        if let Some((_, cell)) = &mut staging.page_in {
            Job::return_page_in(its_jobs, staging.expert, cell);
        }
        finished.push((staging, its_jobs.iter().all(Job::is_done)));
    }
    // The jobs have shares of the cells, which may be rewritten once the state has them back.
    drop(jobs);
    let mut state = engine.state();
    for (staging, is_whole) in finished {
        state.end_staging(staging, is_whole);
    }
}
