//! Ctrl-C as an error, which unwinds through the destructors that release everything.

use std::{
    ops::ControlFlow,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Result, ensure};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

/// The exit status that shells give a program ended by Ctrl-C.
pub const STATUS: u8 = 130;

static REQUESTED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// From now on a first signal makes [`check`] fail, and a second ends the process at once.
///
/// Call it just before taking something to release. Until then the default action is the quicker
/// one, and it works while a read is blocked.
pub fn catch() -> Result<()> {
    let requested = Arc::default();
    if REQUESTED.set(Arc::clone(&requested)).is_ok() {
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(signal, STATUS.into(), requested.clone())?;
            flag::register(signal, requested.clone())?;
        }
    }
    Ok(())
}

pub fn is_requested() -> bool {
    REQUESTED.get().is_some_and(|requested| requested.load(Relaxed))
}

/// The answer for a load's progress callback.
pub fn flow() -> ControlFlow<()> {
    if is_requested() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

pub fn check() -> Result<()> {
    ensure!(!is_requested(), "interrupted");
    Ok(())
}
