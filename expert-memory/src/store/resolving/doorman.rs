//! The thread that answers the doorbell.
//!
//! It makes no driver call, and takes no lock that is held across one: the engine may hold a
//! driver's lock while it waits for the very kernel that rang. A kernel cannot wake a thread, so
//! this one polls during a step that may need it, and sleeps otherwise.

use std::{
    iter,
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
    self as hal,
    resolve::{Doorbell, Tray},
};
use parking_lot::Mutex;

use super::trays::{Failure, Fill, Order};
use crate::{
    Config, Result,
    inventory::Inventory,
    store::{
        cache::{Cache, Table},
        moving::{Crew, Outcome, read_size, rejoin},
        placement::{Passed, Place},
        stats::Meters,
    },
};

/// After this long without a request, it naps between looks.
const ATTENTION: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(200);
/// A read that outlasts its step by this much is waited for no longer.
const STUCK: Duration = Duration::from_secs(1);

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
    /// Since it was woken. If not, a request that it still serves is an earlier step's.
    was_asked: AtomicBool,
    is_dismissed: AtomicBool,
    /// Locked while a request is served.
    crew: Mutex<Crew<Fill>>,
    /// That of the latest step, so that a read which fails late is not blamed for another.
    failure: Mutex<Failure>,
}

impl Doorman {
    pub fn start(cache: &Cache, doorbell: Doorbell, config: &Config) -> Result<Self> {
        let post = Arc::new(Post {
            doorbell,
            table: cache.table.clone(),
            inventory: cache.inventory.clone(),
            meters: cache.meters.clone(),
            is_on_duty: AtomicBool::new(false),
            was_asked: AtomicBool::new(false),
            is_dismissed: AtomicBool::new(false),
            crew: Mutex::new(Crew::new(config)?),
            failure: Mutex::default(),
        });
        let its_post = post.clone();
        let thread = thread::Builder::new().name("hostpin-door".into()).spawn(|| its_post.keep());
        let thread = thread.map_err(|cause| hal::Error::Os { call: "starting a thread", cause })?;
        Ok(Self { post, thread: Some(thread) })
    }

    pub fn wake(&self) {
        *self.post.failure.lock() = Failure::default();
        self.post.was_asked.store(false, Release);
        self.post.is_on_duty.store(true, Release);
        self.thread.iter().for_each(|it| it.thread().unpark());
    }

    /// Lets the thread sleep, and returns the source's failure. If the kernels got all that they
    /// asked for, it `waits` for the last request to be put away; otherwise a read may be stuck.
    pub fn rest(&self, waits: bool) -> Option<Outcome> {
        if self.post.is_on_duty.swap(false, Release) && waits && self.post.was_asked.load(Acquire) {
            drop(self.post.crew.lock());
        }
        self.post.failure.lock().lock().take()
    }

    /// Waits until the request that it serves, if any, is put away, unless that is stuck.
    pub fn settle(&self) {
        drop(self.post.crew.try_lock_for(STUCK));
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

    fn serve(&self, request: Vec<Tray>) {
        let (started, mut crew) = (Instant::now(), self.crew.lock());
        self.was_asked.store(true, Release);
        let (mut table, failure) = (self.table.lock(), self.failure.lock().clone());
        let (mut jobs, mut cells, mut landings) = (Vec::new(), Vec::new(), Vec::new());
        let read_size = read_size(request.iter().map(|tray| tray.end() - tray.offset()).sum());
        let mut request = request.into_iter().peekable();
        while let Some(expert) = request.peek().map(Tray::expert) {
            let cell = table.placement.read_cell(expert);
            let landing = cell.is_none().then(|| table.placement.read_file(expert)).flatten();
            let mut memory = landing.map(|it| table.handles.take_whole_cell(it.cell));
            let trays = iter::from_fn(|| request.next_if(|tray| tray.expert() == expert));
            let order = Order {
                inventory: self.inventory.clone(),
                meters: self.meters.clone(),
                failure: failure.clone(),
                expert,
                cell: table.handles.home(cell).cell().cloned(),
                read_size,
            };
            let first_job = jobs.len();
            jobs.extend(order.jobs(trays, memory.as_mut()));
            cells.extend(cell);
            landings.extend(landing.zip(memory).map(|it| (it, first_job..jobs.len())));
        }
        drop(table);

        let (mut jobs, _) = crew.run(jobs);
        let took = jobs.iter().map(|job| (job.took, job.reads_source()));
        self.meters.add_staging(started.elapsed(), took);
        let mut table = self.table.lock();
        for ((landing, mut memory), its_jobs) in landings {
            let jobs = &mut jobs[its_jobs];
            rejoin(&mut memory, jobs.iter_mut().filter_map(|job| job.landing.take()));
            table.handles.put_cell(landing.cell, memory);
            table.placement.landed(landing, jobs.iter().all(|job| job.has_landed));
        }
        drop(jobs);
        cells.into_iter().for_each(|cell| table.placement.pass(Passed::Left(Place::Cell(cell))));
    }
}
