//! Threads that sleep until there are bytes to move.
//!
//! A wave lasts a few hundred microseconds, and a general pool spends a third of that on waking.
//! Here one call wakes everyone, the caller works too, and it waits only for jobs that were begun,
//! never for a thread that is still waking.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use hostpin_hal as hal;

use crate::Result;

/// More threads than this add nothing to a link of 50 GB/s.
pub(super) const MAX_THREADS: usize = 16;
/// How long the caller stays awake for the last jobs, where it has more than one helper.
const PATIENCE: Duration = Duration::from_micros(200);

pub(in crate::store) trait Job: Send + 'static {
    fn run(&mut self) -> Result<()>;
}

/// What became of a run: a panic, an error, or neither.
pub(in crate::store) type Outcome = thread::Result<Result<()>>;

pub(in crate::store) struct Crew<J> {
    shared: Arc<Shared<J>>,
    patience: Duration,
}

/// With the standard library's `Condvar`, because `parking_lot`'s wakes one thread at a time.
struct Shared<J> {
    board: Mutex<Board<J>>,
    posted: Condvar,
    finished: Condvar,
}

struct Board<J> {
    /// A job is missing while it runs.
    jobs: Vec<Option<J>>,
    next: usize,
    running: usize,
    outcome: Outcome,
    dismissed: bool,
}

impl<J: Job> Crew<J> {
    /// `size` counts the caller.
    pub fn new(size: usize) -> Result<Self> {
        let board =
            Board { jobs: Vec::new(), next: 0, running: 0, outcome: Ok(Ok(())), dismissed: false };
        let shared =
            Shared { board: board.into(), posted: Condvar::new(), finished: Condvar::new() };
        let patience = if size > 2 { PATIENCE } else { Duration::ZERO };
        let crew = Self { shared: Arc::new(shared), patience };
        for _ in 1..size.min(MAX_THREADS) {
            let shared = crew.shared.clone();
            let spawned = thread::Builder::new().name("hostpin-stage".into()).spawn(move || {
                let mut board = shared.work(shared.lock());
                while !board.dismissed {
                    board = shared.work(unpoisoned(shared.posted.wait(board)));
                }
            });
            spawned.map_err(|cause| hal::Error::Os { call: "starting a stager thread", cause })?;
        }
        Ok(crew)
    }

    /// Runs `jobs` until one fails, and gives all of them back in order.
    pub fn run(&mut self, jobs: Vec<J>) -> (Vec<J>, Outcome) {
        let (shared, needs_help) = (&*self.shared, jobs.len() > 1);
        let mut board = shared.lock();
        (board.jobs, board.next) = (jobs.into_iter().map(Some).collect(), 0);
        drop(board);
        if needs_help {
            shared.posted.notify_all();
        }
        let mut board = shared.work(shared.lock());
        let idle_since = Instant::now();
        while board.running > 0 {
            board = if idle_since.elapsed() < self.patience {
                drop(board);
                thread::yield_now();
                shared.lock()
            } else {
                unpoisoned(shared.finished.wait(board))
            };
        }
        (board.jobs.drain(..).flatten().collect(), mem::replace(&mut board.outcome, Ok(Ok(()))))
    }
}

impl<J> Drop for Crew<J> {
    /// Joins nobody: the threads own nothing.
    fn drop(&mut self) {
        unpoisoned(self.shared.board.lock()).dismissed = true;
        self.shared.posted.notify_all();
    }
}

impl<J: Job> Shared<J> {
    fn lock(&self) -> MutexGuard<'_, Board<J>> {
        unpoisoned(self.board.lock())
    }

    /// Takes jobs until none is left, with the board unlocked while each runs.
    fn work<'a>(&'a self, mut board: MutexGuard<'a, Board<J>>) -> MutexGuard<'a, Board<J>> {
        loop {
            let number = board.next;
            let Some(mut job) = board.jobs.get_mut(number).and_then(Option::take) else {
                return board;
            };
            (board.next, board.running) = (number + 1, board.running + 1);
            drop(board);
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| job.run()));
            board = self.lock();
            board.jobs[number] = Some(job);
            if !matches!(outcome, Ok(Ok(()))) {
                (board.outcome, board.next) = (outcome, usize::MAX);
            }
            board.running -= 1;
            if board.running == 0 {
                self.finished.notify_one();
            }
        }
    }
}

/// Jobs run with the lock released, so no panic leaves the board half changed.
fn unpoisoned<T>(result: Result<T, PoisonError<T>>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}
