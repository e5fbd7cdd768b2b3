//! Serving a decode step whose routing stays on the device.
//!
//! During a step the device owns the slots, and the host changes only cells. So no slot is moved
//! under a kernel, and the host knows when to listen for the doorbell.

mod by_host;
mod miss_handler;
mod on_device;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use hostpin_hal::{DeviceKind, Scattered, Timeline, resolve::Routing};
use parking_lot::Mutex;

use self::{by_host::ByHost, on_device::OnDevice};
use super::{
    cache::Cache,
    transfer::{Engine, Failure, Priority},
    upkeep::WriteBacks,
};
use crate::{Error, ExpertId, Result, Warning, WarningKind, pins::Pinner};

pub(super) struct Resolver {
    /// Locked while a step begins, resolves or ends.
    way: Mutex<Way>,
    is_on_device: bool,
    /// A step is still under way because its end could not be waited for.
    has_unfinished_step: AtomicBool,
}

enum Way {
    OnDevice(Box<OnDevice>),
    ByHost(ByHost),
}

impl Resolver {
    /// Goes by the host, with a warning, unless the kernel passes its self-test.
    pub fn new(engine: &Engine, pinner: &Pinner, warnings: &mut Vec<Warning>) -> Result<Self> {
        let way = match OnDevice::new(engine, pinner) {
            Ok(on_device) => Way::OnDevice(Box::new(on_device)),
            Err(error) if error.is_device_lost() => return Err(error),
            Err(_) if engine.backend.info().kind == DeviceKind::Host => {
                Way::ByHost(ByHost::default())
            }
            Err(cause) => {
                let message = format!(
                    "The CPU has to look experts up for the GPU, so a token cannot run as one \
                     graph: {cause}."
                );
                let remedy = "The results are the same, only slower. If the driver is the cause, \
                              try a newer one.";
                warnings.push(Warning::raise(WarningKind::GraphsOff, message, remedy));
                Way::ByHost(ByHost::default())
            }
        };
        let is_on_device = matches!(way, Way::OnDevice(_));
        Ok(Self { way: Mutex::new(way), is_on_device, has_unfinished_step: false.into() })
    }

    pub fn is_on_device(&self) -> bool {
        self.is_on_device
    }

    pub fn pinned_bytes(&self) -> usize {
        self.way.lock().on_device().map_or(0, |on_device| on_device.table.pinned_bytes())
    }

    /// Tells the kernel of the experts that are pinned in place.
    pub fn set_in_place(&self, engine: &Engine, images: &[(usize, Arc<Scattered>)]) -> Result<()> {
        if let Some(on_device) = self.way.lock().on_device() {
            on_device.table.set_scattered(engine.queue(Priority::Background), images)?;
        }
        Ok(())
    }

    /// Waits for the reads that outlast a failed step.
    pub fn settle(&self) {
        if let Some(on_device) = self.way.lock().on_device() {
            on_device.miss_handler().settle();
        }
    }

    pub fn begin_step(&self, cache: &Cache, timeline: &Arc<dyn Timeline>) -> Result<()> {
        timeline.check_not_capturing()?;
        let mut way = self.way.lock();
        cache.engine.state().check_between_steps()?;
        let mut upkeep = cache.upkeep_between_steps()?;
        upkeep.restore_rings()?;
        warn_unless_lost(cache, cache.engine.fences.poll())?;
        if way.may_read() {
            warn_unless_lost(cache, upkeep.swapper.advance().map(drop))?;
        }
        match &mut *way {
            Way::OnDevice(on_device) => on_device.open(cache, &upkeep, timeline)?,
            Way::ByHost(by_host) => by_host.open(cache, &upkeep, timeline),
        }
        Ok(())
    }

    pub fn resolve(
        &self,
        cache: &Cache,
        layer: u32,
        routing: &Routing,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        match &mut *self.way.lock() {
            Way::OnDevice(on_device) => Ok(on_device.table.resolve(layer, routing, timeline)?),
            Way::ByHost(by_host) => by_host.resolve(cache, layer, routing, timeline),
        }
    }

    /// Waits for the step, and ends the token if its result is right. No other step begins meanwhile.
    pub fn end_step(&self, cache: &Cache) -> Result<(), Failure> {
        let mut way = self.way.lock();
        let write_backs = match &mut *way {
            Way::OnDevice(on_device) => {
                let closed = on_device.close(cache);
                self.has_unfinished_step.store(on_device.table.timeline().is_some(), Relaxed);
                closed.map(|()| WriteBacks::DuringNextStep)?
            }
            Way::ByHost(by_host) => by_host.close(cache).map(|()| WriteBacks::Now)?,
        };
        // A second panic, from the source, would abort.
        if thread::panicking() {
            return Ok(());
        }
        Ok(warn_unless_lost(cache, cache.end_token(write_backs, way.may_read()))?)
    }

    /// Tries again to end a step that could not be waited for. Its engine has had that error.
    pub fn recover(&self, cache: &Cache) {
        if !self.has_unfinished_step.load(Relaxed) {
            return;
        }
        let Some(mut way) = self.way.try_lock() else { return };
        let unfinished = way.on_device().filter(|_| self.has_unfinished_step.load(Relaxed));
        let Some(on_device) = unfinished else { return };
        // The destructor of an engine's timeline must not run under the lock.
        let _timeline = on_device.table.timeline().cloned();
        let _ = on_device.close(cache);
        self.has_unfinished_step.store(on_device.table.timeline().is_some(), Relaxed);
        drop(way);
    }
}

impl Way {
    fn on_device(&mut self) -> Option<&mut OnDevice> {
        if let Self::OnDevice(on_device) = self { Some(on_device) } else { None }
    }

    /// While the miss handler is stuck in a read, a read on the engine's thread would be too.
    fn may_read(&mut self) -> bool {
        self.on_device().is_none_or(|on_device| !on_device.miss_handler().is_reading())
    }
}

/// The expert that an engine's `id` names, if any could have that number.
fn expert_id(layer: u32, id: i64) -> Result<ExpertId> {
    let unknown = |_| Error::Invalid(format!("there is no expert {id} of layer {layer} here"));
    u32::try_from(id).map(|expert| ExpertId::new(layer, expert)).map_err(unknown)
}

/// A swap, a refill or a write-back that fails makes no step wrong, unless the device is lost.
fn warn_unless_lost(cache: &Cache, upkeep: Result<()>) -> Result<()> {
    let Some(error) = upkeep.as_ref().err().filter(|error| !error.is_device_lost()) else {
        return upkeep;
    };
    let message = format!("The cache could not change its experts between two tokens: {error}.");
    cache.engine.updates.warn(WarningKind::NotAdapting, message, "It keeps trying.");
    Ok(())
}
