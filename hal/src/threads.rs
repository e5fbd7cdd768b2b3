//! Work on several threads that still gets done when the system starts no more of them.

use std::{num::NonZeroUsize, panic, thread};

use parking_lot::Mutex;

/// The number of threads that can run at the same time.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// The cores on which a thread may run.
///
/// On Linux a new thread inherits them from the thread that starts it, which an engine may have
/// bound to one core by then. Elsewhere it gets those of the process.
#[derive(Clone, Copy)]
pub struct Affinity {
    #[cfg(target_os = "linux")]
    cores: Option<rustix::thread::CpuSet>,
}

impl Affinity {
    /// Those of the calling thread.
    pub fn current() -> Self {
        Self {
            #[cfg(target_os = "linux")]
            cores: rustix::thread::sched_getaffinity(None).ok(),
        }
    }

    /// Gives them to the calling thread, as far as the system still allows them.
    pub fn apply(&self) {
        #[cfg(target_os = "linux")]
        if let Some(cores) = &self.cores {
            let _ = rustix::thread::sched_setaffinity(None, cores);
        }
    }
}

/// Calls `work` for each of `items`, and returns the results in the items' order.
///
/// Up to `threads` threads, the calling one among them, take the items in order. A thread that the
/// system refuses, as under `RLIMIT_NPROC`, leaves its share to the others. After an error no more
/// items are taken, and the earliest item's error is returned.
pub fn try_map<I: Send, T: Send, E: Send>(
    threads: usize,
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let items = Vec::from_iter(items);
    let threads = threads.min(items.len());
    let queue = Mutex::new(items.into_iter().enumerate());
    let next = || queue.lock().next();
    let worker = || {
        let mut results = Vec::new();
        while let Some((position, item)) = next() {
            let result = work(item);
            if result.is_err() {
                *queue.lock() = Vec::new().into_iter().enumerate();
            }
            results.push((position, result));
        }
        results
    };
    let mut results = thread::scope(|scope| {
        let start = |_| thread::Builder::new().spawn_scoped(scope, worker).ok();
        let helpers: Vec<_> = (1..threads).map_while(start).collect();
        let mut results = worker();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}

/// [`try_map`] for work that cannot fail and has no result.
pub fn for_each<I: Send>(
    threads: usize,
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) + Sync,
) {
    let Ok(_) = try_map(threads, items, |item| {
        work(item);
        Ok::<(), std::convert::Infallible>(())
    });
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn threads_work_at_the_same_time_and_results_keep_the_items_order() {
        let all_at_work = Barrier::new(3);
        let doubled = try_map(3, 0..30, |item| {
            all_at_work.wait();
            Ok::<_, ()>(2 * item)
        });
        assert_eq!(doubled, Ok(Vec::from_iter((0..60).step_by(2))));
    }

    #[test]
    fn no_item_is_taken_after_an_error() {
        let taken = Mutex::new(Vec::new());
        let result = try_map(1, 0..10, |item| {
            taken.lock().push(item);
            if item < 2 { Ok(()) } else { Err(item) }
        });
        assert_eq!((result, taken.into_inner()), (Err(2), vec![0, 1, 2]));
    }
}
