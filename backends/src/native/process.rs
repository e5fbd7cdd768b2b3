//! Telling a forked child from its parent.

use std::sync::atomic::{AtomicUsize, Ordering};

/// How many forks lie between this process and the one that first asked.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// A process's identity. Its id would do, but reading that is a system call, and every fence
/// checks several times.
#[derive(Clone, Copy)]
pub(super) struct Process(usize);

impl Process {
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

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}
