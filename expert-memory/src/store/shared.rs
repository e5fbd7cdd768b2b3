//! What a store's clones, leases, loans, banks and steps all keep alive.

use std::{
    mem,
    sync::{Arc, OnceLock},
};

use hostpin_hal::{self as hal, os::Process};

use super::{cache::Cache, steps::Resolver};
use crate::{Error, Result};

pub(super) struct Shared {
    /// First, because dropping it waits for the kernels that use the cache.
    resolver: Option<Resolver>,
    pub cache: Cache,
    /// The call that lost the device, and its code.
    lost: OnceLock<(&'static str, i64)>,
    process: Process,
}

impl Shared {
    pub fn new(cache: Cache, resolver: Option<Resolver>) -> Self {
        Self { resolver, cache, lost: OnceLock::new(), process: Process::current() }
    }

    pub fn resolver(&self) -> Result<&Resolver> {
        let missing = || Error::Invalid("the store was loaded without `resolve`".into());
        self.resolver.as_ref().ok_or_else(missing)
    }

    /// Fails in a forked child, whose copies of the locks may be held by threads that it lacks.
    pub fn check_process(&self) -> Result<()> {
        Ok(self.process.check("the store")?)
    }

    /// True in a forked child, where it also keeps the store from ever being dropped: a thread of
    /// the parent may have been halfway through changing it.
    pub fn leak_if_forked(self: &Arc<Self>) -> bool {
        let is_forked = !self.process.is_current();
        if is_forked {
            mem::forget(self.clone());
        }
        is_forked
    }

    /// Runs one of the engine's calls unless the device is lost, and remembers if it is lost now.
    pub fn checked<T>(&self, call: impl FnOnce(&Cache) -> Result<T>) -> Result<T> {
        self.check_process()?;
        if let Some(&(call, code)) = self.lost.get() {
            return Err(hal::Error::DeviceLost { call, code }.into());
        }
        if let Some(resolver) = &self.resolver {
            resolver.recover(&self.cache);
        }
        let outcome = call(&self.cache);
        self.cache.engine.fences.drop_spent();
        outcome.inspect_err(|error| {
            if let Error::Backend(hal::Error::DeviceLost { call, code }) = *error {
                self.lost.get_or_init(|| (call, code));
            }
        })
    }
}
