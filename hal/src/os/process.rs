//! Telling a forked child from its parent.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result};

/// How many forks lie between this process and the one that first asked.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// A process's identity, kept by whatever a forked child must leave alone.
///
/// A child has copies of its parent's handles and locks, but not the threads and the pinned memory
/// behind them. So check this before taking any lock. It costs one load, where reading the
/// process's id would be a system call.
#[derive(Clone, Copy, Debug)]
pub struct Process(usize);

impl Process {
    /// The process that calls this.
    pub fn current() -> Self {
        #[cfg(all(unix, not(miri)))]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only touches an atomic, which a child may always do.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// False in a forked child.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    /// In a forked child, the error that says that `name` cannot be used there.
    #[inline]
    pub fn check(self, name: &'static str) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let reason = "it was opened before this process was forked".into();
        Err(Error::Unavailable { backend: name, reason })
    }
}
