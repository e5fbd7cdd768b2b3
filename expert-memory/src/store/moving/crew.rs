//! Threads that sleep until there are bytes to move.
//!
//! A wave lasts a few hundred microseconds, and a general pool spends a third of that on waking.
//! Here one call wakes everyone, the caller works too, and it waits only for jobs that were begun,
//! never for a thread that is still waking. Jobs are begun in order, each once the
//! [disk](super::disk) has done with it.

use std::{
    collections::VecDeque,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use hostpin_hal as hal;

use super::{
    disk::Disk,
    job::{Job, Outcome},
    read::{Buffers, MAX_READ},
};
use crate::{Config, Result};

/// More threads than this add nothing to a link of 50 GB/s, and more long reads nothing to a disk.
pub(super) const MAX_THREADS: usize = 16;
/// The bytes of a job that only copies, and the least of one that reads.
pub(super) const JOB: usize = 256 << 10;
/// How long the caller stays awake for the last jobs, where it has more than one helper.
const PATIENCE: Duration = Duration::from_micros(200);

/// The most that one job reads for a request of `total` bytes. A disk is faster with long reads, but
/// a file in RAM is read at the speed of a core, so a small request is shared among all threads.
pub(in crate::store) fn read_size(total: usize) -> usize {
    total.div_ceil(MAX_THREADS).clamp(JOB, MAX_READ)
}

pub(in crate::store) struct Crew<J> {
    shared: Arc<Shared<J>>,
    /// It knows a job by the number of its run, and its position there.
    disk: Disk<(usize, usize), J>,
    patience: Duration,
    /// The threads beyond the cores, which start when the first has to wait for a read.
    unstarted: usize,
}

/// With the standard library's `Condvar`, because `parking_lot`'s wakes one thread at a time.
struct Shared<J> {
    board: Mutex<Board<J>>,
    /// For the threads that have a core each, and for the others.
    posted: [Condvar; 2],
    finished: Condvar,
    buffers: Buffers,
}

struct Board<J> {
    /// Oldest first.
    runs: VecDeque<Run<J>>,
    /// The number of the oldest.
    first: usize,
    dismissed: bool,
}

struct Run<J> {
    /// A job is missing while the disk has it, and while it runs.
    jobs: Vec<Option<J>>,
    next: usize,
    on_disk: usize,
    running: usize,
    outcome: Outcome,
}

impl<J: Job> Crew<J> {
    pub fn new(config: &Config) -> Result<Self> {
        let size = config.threads().min(MAX_THREADS);
        let board = Board { runs: VecDeque::new(), first: 0, dismissed: false };
        let (posted, finished, buffers) = Default::default();
        let shared = Arc::new(Shared { board: board.into(), posted, finished, buffers });
        let crew = Self {
            disk: Disk::new(shared.buffers.clone()),
            shared,
            patience: if size > 2 { PATIENCE } else { Duration::ZERO },
            unstarted: if config.threads.is_some() { 0 } else { MAX_THREADS - size },
        };
        // The caller is the first.
        (1..size).try_for_each(|_| crew.start_thread(0))?;
        Ok(crew)
    }

    /// Runs `jobs` until one fails, and gives all of them back in order.
    pub fn run(&mut self, jobs: Vec<J>) -> (Vec<J>, Outcome) {
        self.post(jobs);
        self.collect()
    }

    /// Has the threads begin `jobs` as soon as they have begun all earlier ones.
    pub fn post(&mut self, jobs: Vec<J>) {
        let number = self.shared.lock().next_number();
        let offer = |(position, job)| self.disk.offer((number, position), job);
        let mut jobs = Vec::from_iter(jobs.into_iter().enumerate().map(offer));
        let ready = jobs.iter().flatten().count();
        let (on_disk, reads) = (jobs.len() - ready, jobs.iter_mut().flatten().any(has_to_read));
        let mut board = self.shared.lock();
        let needs_help = ready > usize::from(board.runs.is_empty());
        board.runs.push_back(Run { jobs, next: 0, on_disk, running: 0, outcome: Ok(Ok(())) });
        drop(board);
        if on_disk > 0 {
            self.turn_disk(false);
        }
        if needs_help {
            self.wake_all(reads);
        }
    }

    /// Helps with the oldest run that was posted, and returns it as [`run`](Self::run) does.
    pub fn collect(&mut self) -> (Vec<J>, Outcome) {
        let shared = self.shared.clone();
        let mut board = shared.work(shared.lock(), 1);
        while board.runs[0].on_disk > 0 {
            drop(board);
            self.turn_disk(true);
            board = shared.work(shared.lock(), 1);
        }
        let idle_since = Instant::now();
        while board.runs[0].running > 0 {
            board = if idle_since.elapsed() < self.patience {
                drop(board);
                thread::yield_now();
                shared.lock()
            } else {
                unpoisoned(shared.finished.wait(board))
            };
        }
        board.first += 1;
        let run = board.runs.pop_front().expect("a run was posted");
        (run.jobs.into_iter().flatten().collect(), run.outcome)
    }

    /// Puts what the disk has done with on the board, and wakes a thread for each job of the oldest
    /// run that can begin, but for the caller's.
    fn turn_disk(&mut self, waits: bool) {
        let (done, mut reads) = (self.disk.turn(waits), false);
        if done.is_empty() {
            return;
        }
        let mut board = self.shared.lock();
        for ((number, position), mut job) in done {
            reads |= has_to_read(&mut job);
            let run = board.run(number);
            run.jobs[position] = Some(job);
            run.on_disk -= 1;
        }
        let Run { jobs, next, .. } = &board.runs[0];
        let ready = jobs.iter().skip(*next).take_while(|job| job.is_some()).count();
        drop(board);
        match reads {
            true => self.wake_all(true),
            false => (1..ready).for_each(|_| self.shared.posted[0].notify_one()),
        }
    }

    /// Threads that are going to wait for `reads` need no core each, so then there are more.
    fn wake_all(&mut self, reads: bool) {
        self.shared.posted[..=usize::from(reads)].iter().for_each(Condvar::notify_all);
        // With fewer threads the disk is only slower.
        while reads && self.unstarted > 0 && self.start_thread(1).is_ok() {
            self.unstarted -= 1;
        }
    }

    fn start_thread(&self, kind: usize) -> Result<()> {
        let shared = self.shared.clone();
        let spawned = thread::Builder::new().name("hostpin-stage".into()).spawn(move || {
            let mut board = shared.work(shared.lock(), usize::MAX);
            while !board.dismissed {
                board = shared.work(unpoisoned(shared.posted[kind].wait(board)), usize::MAX);
            }
        });
        spawned.map_err(|cause| hal::Error::Os {
            call: "starting a thread that copies experts",
            cause,
        })?;
        Ok(())
    }
}

impl<J> Drop for Crew<J> {
    /// Joins nobody: the threads own nothing.
    fn drop(&mut self) {
        unpoisoned(self.shared.board.lock()).dismissed = true;
        self.shared.posted.iter().for_each(Condvar::notify_all);
    }
}

impl<J: Job> Shared<J> {
    fn lock(&self) -> MutexGuard<'_, Board<J>> {
        unpoisoned(self.board.lock())
    }

    /// Takes the jobs of the oldest `runs` until none is left, with the board unlocked while each
    /// runs.
    fn work<'a>(
        &'a self,
        mut board: MutexGuard<'a, Board<J>>,
        runs: usize,
    ) -> MutexGuard<'a, Board<J>> {
        loop {
            let first = board.first;
            let taken = (first..).zip(&mut board.runs).take(runs).find_map(|(number, run)| {
                let job = run.jobs.get_mut(run.next)?.take()?;
                (run.next, run.running) = (run.next + 1, run.running + 1);
                Some((number, run.next - 1, job))
            });
            let Some((number, position, mut job)) = taken else { return board };
            drop(board);
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| job.run(&self.buffers)));
            board = self.lock();
            let run = board.run(number);
            run.jobs[position] = Some(job);
            if !matches!(outcome, Ok(Ok(()))) {
                (run.outcome, run.next) = (outcome, usize::MAX);
            }
            run.running -= 1;
            if run.running == 0 {
                self.finished.notify_one();
            }
        }
    }
}

impl<J> Board<J> {
    fn next_number(&self) -> usize {
        self.first + self.runs.len()
    }

    fn run(&mut self, number: usize) -> &mut Run<J> {
        &mut self.runs[number - self.first]
    }
}

fn has_to_read(job: &mut impl Job) -> bool {
    job.miss().is_some_and(|(read, _)| read.arrival.is_none())
}

/// Jobs run with the lock released, so no panic leaves the board half changed.
fn unpoisoned<T>(result: Result<T, PoisonError<T>>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}
