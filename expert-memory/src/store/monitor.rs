//! The VRAM monitor, which keeps the reserve free while other programs come and go.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::{cache::Cache, shared::Shared, worker::Worker};
use crate::{Result, WarningKind};

const INTERVAL: Duration = Duration::from_millis(100);
/// The cache grows by no less than this.
const GROWTH_STEP: u64 = 128 << 20;
/// The cache grows only after this many polls in a row have found room, so that it does not race a
/// program that is still taking its memory.
const CALM_POLLS: u32 = 10;

/// The monitor runs until the worker is dropped.
pub(super) fn start(store: Arc<Shared>) -> Result<Worker> {
    let worker = Worker::new("hostpin-vram");
    worker.start()?;
    worker.run(move |stop| {
        let (mut calm_polls, mut is_failing) = (0, false);
        while !stop.load(Relaxed) {
            thread::park_timeout(INTERVAL);
            if stop.load(Relaxed) {
                return;
            }
            let outcome = store.checked(|cache| poll(cache, &mut calm_polls));
            if !mem::replace(&mut is_failing, outcome.is_err())
                && let Err(error) = outcome
            {
                let message =
                    format!("The cache could not adjust to the VRAM that is free: {error}.");
                store.cache.engine.updates.warn(
                    WarningKind::VramShort,
                    message,
                    "It keeps trying.",
                );
            }
        }
    });
    Ok(worker)
}

fn poll(cache: &Cache, calm_polls: &mut u32) -> Result<()> {
    // Asking the driver takes long, and an engine that finds the upkeep locked skips its swaps.
    let free = cache.engine.backend.free_vram()?.usable_bytes();
    let mut upkeep = cache.lock_upkeep();
    let calm_before = mem::take(calm_polls);
    if let Some(deficit) = upkeep.deficit(free) {
        if cache.await_step(&upkeep, INTERVAL) {
            upkeep.yield_vram(deficit)?;
        }
    } else if let Some(budget) = upkeep.larger_budget(free, GROWTH_STEP) {
        if calm_before >= CALM_POLLS && cache.await_step(&upkeep, INTERVAL) {
            upkeep.resize_to(budget)?;
        } else {
            *calm_polls = calm_before + 1;
        }
    }
    Ok(())
}
