//! The thread that answers the doorbell.
//!
//! It makes no driver call, and takes no lock that is held across one: the engine may hold a
//! driver's lock while it waits for the very kernel that rang. A kernel cannot wake a thread, so
//! this one polls during a step that may need it, and sleeps otherwise.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use hostpin_hal::{
    self as hal, HostBuffer,
    resolve::{Doorbell, Tray},
};
use parking_lot::Mutex;

use crate::{
    Error, Result,
    inventory::{Inventory, Reading},
    store::{
        cache::{Cache, Table},
        moving::{Crew, Job, Outcome},
        placement::{Passed, Place},
        stats::Meters,
    },
};

/// After this long without a request, it naps between looks.
const ATTENTION: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(200);

/// Dropping it ends the thread, and waits for that, and so for a read that is under way.
pub(super) struct Doorman {
    post: Arc<Post>,
    thread: Option<JoinHandle<()>>,
}

struct Post {
    doorbell: Doorbell,
    table: Arc<Mutex<Table>>,
    inventory: Arc<Inventory>,
    meters: Arc<Meters>,
    is_on_duty: AtomicBool,
    is_dismissed: AtomicBool,
    /// Locked while a request is served.
    crew: Mutex<Crew<Fill>>,
    /// That of the latest step, so that a read which fails late is not blamed for another.
    failure: Mutex<Failure>,
}

/// The source's first error or panic in one step. It is there before the kernel is refused.
type Failure = Arc<Mutex<Option<Outcome>>>;

struct Fill {
    post: Arc<Post>,
    failure: Failure,
    tray: Option<Tray>,
    cell: Option<Arc<HostBuffer>>,
    took: Duration,
}

impl Doorman {
    pub fn start(cache: &Cache, doorbell: Doorbell, threads: usize) -> Result<Self> {
        let post = Arc::new(Post {
            doorbell,
            table: cache.table.clone(),
            inventory: cache.inventory.clone(),
            meters: cache.meters.clone(),
            is_on_duty: AtomicBool::new(false),
            is_dismissed: AtomicBool::new(false),
            crew: Mutex::new(Crew::new(threads)?),
            failure: Mutex::default(),
        });
        let its_post = post.clone();
        let thread = thread::Builder::new().name("hostpin-door".into()).spawn(|| its_post.keep());
        let thread = thread.map_err(|cause| hal::Error::Os { call: "starting a thread", cause })?;
        Ok(Self { post, thread: Some(thread) })
    }

    pub fn wake(&self) {
        *self.post.failure.lock() = Failure::default();
        self.post.is_on_duty.store(true, Release);
        self.thread.iter().for_each(|it| it.thread().unpark());
    }

    /// Lets the thread sleep, and returns the source's failure. If the kernels got all that they
    /// asked for, it `waits` for the last request to be put away; otherwise a read may be stuck.
    pub fn rest(&self, waits: bool) -> Option<Outcome> {
        if self.post.is_on_duty.swap(false, Release) && waits {
            drop(self.post.crew.try_lock_for(NAP * 10));
        }
        self.post.failure.lock().lock().take()
    }

    pub fn is_reading(&self) -> bool {
        self.post.crew.is_locked()
    }
}

impl Drop for Doorman {
    fn drop(&mut self) {
        self.post.is_dismissed.store(true, Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Post {
    fn keep(self: Arc<Self>) {
        let mut last_news = Instant::now();
        while !self.is_dismissed.load(Acquire) {
            if !self.is_on_duty.load(Acquire) {
                thread::park();
                last_news = Instant::now();
            } else if let Some(request) = self.doorbell.take_request() {
                self.serve(request);
                last_news = Instant::now();
            } else if last_news.elapsed() < ATTENTION {
                thread::yield_now();
            } else {
                thread::sleep(NAP);
            }
        }
    }

    fn serve(self: &Arc<Self>, request: Vec<Tray>) {
        let (started, mut crew) = (Instant::now(), self.crew.lock());
        let (mut table, mut cells, mut memory) = (self.table.lock(), Vec::new(), None);
        let failure = self.failure.lock().clone();
        let job = |tray: Tray| {
            if tray.offset() == 0 {
                let cell = table.placement.read_cell(tray.expert());
                memory = cell.map(|cell| table.handles.cell(cell));
                cells.extend(cell);
            }
            let (post, failure, cell) = (self.clone(), failure.clone(), memory.clone());
            Fill { post, failure, tray: Some(tray), cell, took: Duration::ZERO }
        };
        let jobs = request.into_iter().map(job).collect();
        drop((table, memory));

        let (jobs, _) = crew.run(jobs);
        let took = jobs.into_iter().map(|job| (job.took, job.cell.is_none()));
        self.meters.add_staging(started.elapsed(), took);
        let placement = &mut self.table.lock().placement;
        cells.into_iter().for_each(|cell| placement.pass(Passed::Left(Place::Cell(cell))));
    }
}

impl Job for Fill {
    fn run(&mut self) -> Result<()> {
        let Self { post, failure, tray, cell, took } = self;
        let Some(tray) = tray.take() else { return Ok(()) };
        let (expert, offset) = (tray.expert(), tray.offset());
        let write = |into: &mut [u8]| {
            let (started, len) = (Instant::now(), into.len());
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| match cell {
                Some(cell) => {
                    into.copy_from_slice(&cell[offset..][..len]);
                    Ok(())
                }
                None => post.inventory.read(expert, offset, into, Reading::Repeatedly),
            }));
            *took = started.elapsed();
            if !matches!(outcome, Ok(Ok(()))) {
                failure.lock().get_or_insert(outcome);
                return Err(Error::Cancelled);
            }
            post.meters.staged_bytes.add(len as u64);
            Ok(())
        };
        tray.fill(write)
    }
}
