//! A global lock that a forked child can still take.

use std::{
    ptr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicPtr,
            Ordering::{AcqRel, Acquire},
        },
    },
};

use super::Process;

/// A value behind a lock, for a `static`. A forked child starts again from the default, because a
/// thread that it does not have may hold the parent's lock.
#[derive(Debug, Default)]
pub struct PerProcess<T: Send + 'static>(AtomicPtr<(Process, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    /// One that has the default value.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// Locks this process's value.
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: it is null or a box from below, and none of those is ever freed.
            if let Some((process, value)) = unsafe { seen.as_ref() }
                && process.is_current()
            {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::into_raw(Box::new((Process::current(), Mutex::default())));
            // A thread that loses this race leaks its box, once in a process.
            let _ = self.0.compare_exchange(seen, fresh, AcqRel, Acquire);
        }
    }
}
