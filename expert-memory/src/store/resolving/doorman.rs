//! The thread that answers the doorbell.
//!
//! It makes no driver call, and takes no lock that is held across one: the engine may hold a
//! driver's lock while it waits for the very kernel that rang. A kernel cannot wake a thread, so
//! this one polls during a step that may need it, and sleeps otherwise.

use std::{
    cell::RefCell,
    iter, mem,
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
    Config, Error, Result,
    inventory::{Inventory, Reading},
    store::{
        cache::{Cache, Table},
        moving::{Crew, Job, Outcome, READ, rejoin, split},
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

/// Fills one tray from a cell, or several with one read of the source.
struct Fill {
    post: Arc<Post>,
    failure: Failure,
    expert: usize,
    trays: Vec<Tray>,
    cell: Option<Arc<HostBuffer>>,
    /// Those bytes of the cell in which the expert stays, and whether they were read.
    landing: Option<HostBuffer>,
    has_landed: bool,
    took: Duration,
}

impl Doorman {
    pub fn start(cache: &Cache, doorbell: Doorbell, config: &Config) -> Result<Self> {
        let post = Arc::new(Post {
            doorbell,
            table: cache.table.clone(),
            inventory: cache.inventory.clone(),
            meters: cache.meters.clone(),
            is_on_duty: AtomicBool::new(false),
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
        let (mut table, failure) = (self.table.lock(), self.failure.lock().clone());
        let (mut jobs, mut cells, mut landings) = (Vec::new(), Vec::new(), Vec::new());
        let mut request = request.into_iter().peekable();
        while let Some(expert) = request.peek().map(Tray::expert) {
            let cell = table.placement.read_cell(expert);
            let landing = cell.is_none().then(|| table.placement.read_file(expert)).flatten();
            let mut memory = landing.map(|it| table.handles.take_whole_cell(it.cell));
            let (home, first_job) = (table.handles.home(cell), jobs.len());
            let most = if home.cell().is_some() { 0 } else { READ };
            while let Some(first) = request.next_if(|tray| tray.expert() == expert) {
                let (start, mut trays) = (first.offset(), vec![first]);
                let joins = |tray: &Tray| tray.expert() == expert && tray.end() - start <= most;
                trays.extend(iter::from_fn(|| request.next_if(joins)));
                let len = trays[trays.len() - 1].end() - start;
                jobs.push(Fill {
                    post: self.clone(),
                    failure: failure.clone(),
                    expert,
                    trays,
                    cell: home.cell().cloned(),
                    landing: memory.as_mut().map(|cell| split(cell, len)),
                    has_landed: false,
                    took: Duration::ZERO,
                });
            }
            cells.extend(cell);
            landings.extend(landing.zip(memory).map(|it| (it, first_job..jobs.len())));
        }
        drop(table);

        let (mut jobs, _) = crew.run(jobs);
        let took = jobs.iter().map(|job| (job.took, job.cell.is_none()));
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

impl Job for Fill {
    fn run(&mut self) -> Result<()> {
        thread_local!(static BUFFER: RefCell<Option<HostBuffer>> = const { RefCell::new(None) });
        let (started, trays) = (Instant::now(), mem::take(&mut self.trays));
        let (start, end) = (trays[0].offset(), trays[trays.len() - 1].end());
        if !trays[0].is_wanted() {
            return Ok(());
        }
        let outcome = match self.cell.clone() {
            Some(cell) => self.hand_over(trays, Some(&cell[start..end])),
            None => BUFFER.with_borrow_mut(|buffer| {
                let bytes = self.read(buffer, start, end - start);
                let outcome = self.hand_over(trays, bytes);
                if let Some((landing, bytes)) = self.landing.as_mut().zip(bytes) {
                    landing.copy_from_slice(bytes);
                    self.has_landed = true;
                }
                outcome
            }),
        };
        self.took = started.elapsed();
        outcome
    }

    fn waits(&self) -> bool {
        self.cell.is_none()
    }
}

impl Fill {
    /// Reads into this thread's `buffer`, since trays are too short for a disk and lie askew to it.
    fn read<'a>(
        &self,
        buffer: &'a mut Option<HostBuffer>,
        start: usize,
        len: usize,
    ) -> Option<&'a [u8]> {
        let (inventory, expert) = (&self.post.inventory, self.expert);
        let read = || -> Result<usize> {
            let buffer = match &mut *buffer {
                Some(buffer) => buffer,
                None => buffer.insert(HostBuffer::map(2 * READ, true)?),
            };
            let skew = inventory.skew(expert, start, buffer.as_ptr().addr());
            inventory.read(expert, start, &mut buffer[skew..][..len], Reading::Miss)?;
            Ok(skew)
        };
        match panic::catch_unwind(AssertUnwindSafe(read)) {
            Ok(Ok(skew)) => buffer.as_ref().map(|buffer| &buffer[skew..][..len]),
            failed => {
                self.failure.lock().get_or_insert(failed.map(|read| read.map(drop)));
                None
            }
        }
    }

    /// Without `bytes`, it tells the kernel that they will not come.
    fn hand_over(&self, trays: Vec<Tray>, mut bytes: Option<&[u8]>) -> Result<()> {
        let mut write = |into: &mut [u8]| {
            let next = bytes.as_mut().and_then(|bytes| bytes.split_off(..into.len()));
            into.copy_from_slice(next.ok_or(Error::Cancelled)?);
            self.post.meters.staged_bytes.add(into.len() as u64);
            Ok(())
        };
        trays.into_iter().try_for_each(|tray| tray.fill(&mut write))
    }
}
