//! The store's one kind of thread.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
};

use hostpin_hal::{self as hal, os::Process, threads::Affinity};
use parking_lot::Mutex;

use crate::Result;

/// The flag tells a long or optional task that its worker is being dropped.
type Task = Box<dyn FnOnce(&AtomicBool) + Send>;

/// A thread that runs tasks in order, and starts when it is first needed. Dropping the worker sets
/// the tasks' flag, wakes the thread from `park`, and waits for the remaining tasks.
pub(super) struct Worker {
    name: &'static str,
    thread: Mutex<Option<(Sender<Task>, JoinHandle<()>)>>,
    stop: Arc<AtomicBool>,
    affinity: Affinity,
    process: Process,
}

impl Worker {
    /// A worker on the cores of the calling thread, which is the one that loads the store.
    pub fn new(name: &'static str) -> Self {
        Self::on(Affinity::current(), name)
    }

    pub fn on(affinity: Affinity, name: &'static str) -> Self {
        let (thread, stop) = Default::default();
        Self { name, thread, stop, affinity, process: Process::current() }
    }

    /// Starts the thread unless it runs. Call it first if a task cannot run on the caller's thread.
    pub fn start(&self) -> Result<Sender<Task>> {
        let mut thread = self.thread.lock();
        if let Some((tasks, _)) = &*thread {
            return Ok(tasks.clone());
        }
        let (tasks, queue) = mpsc::channel::<Task>();
        let (stop, affinity) = (self.stop.clone(), self.affinity);
        let spawned = thread::Builder::new().name(self.name.into()).spawn(move || {
            affinity.apply();
            for task in queue {
                task(&stop);
            }
        });
        let handle =
            spawned.map_err(|cause| hal::Error::Os { call: "starting a thread", cause })?;
        *thread = Some((tasks.clone(), handle));
        Ok(tasks)
    }

    /// Queues `task`. If the system gives no thread, the task runs on the caller's.
    pub fn run(&self, task: impl FnOnce(&AtomicBool) + Send + 'static) {
        match self.start() {
            Ok(tasks) => tasks.send(Box::new(task)).expect("only a driver's panic ends the thread"),
            Err(_) => task(&self.stop),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some((tasks, handle)) = self.thread.get_mut().take() else { return };
        if !self.process.is_current() {
            return mem::forget((tasks, handle));
        }
        self.stop.store(true, Relaxed);
        drop(tasks);
        handle.thread().unpark();
        // The destructor of an engine's timeline may drop the store on the worker's own thread.
        if handle.thread().id() != thread::current().id() {
            let _ = handle.join();
        }
    }
}
