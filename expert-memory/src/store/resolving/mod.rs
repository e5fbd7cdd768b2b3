//! Serving a decode step whose routing stays on the device.
//!
//! Between steps the host owns the placement, and during one the device does. So the policy is in
//! one place, and nothing is moved under a kernel.

mod by_host;
mod doorman;
mod on_device;
mod porter;

use std::{fmt, mem, panic, sync::Arc};

use hostpin_hal::{self as hal, DeviceKind, Timeline, resolve::Routing};
use parking_lot::Mutex;

use self::{by_host::ByHost, on_device::OnDevice};
use super::{
    Shared,
    cache::Cache,
    moving::{Outcome, Token},
};
use crate::{Error, ExpertId, Result, Warning, WarningKind, pins::Pinner};

pub(super) struct Resolver {
    way: Way,
    /// Held while a step begins or ends. It has a step whose end could not be waited for.
    unfinished: Mutex<Option<Arc<dyn Timeline>>>,
}

enum Way {
    OnDevice(Box<OnDevice>),
    ByHost(ByHost),
}

/// One decode step, during which the device serves [`resolve`](crate::Store::resolve) by itself.
///
/// Enqueue the step's work or launch its graph, and then [`finish`](Self::finish). Dropping it does
/// the same, but loses the error. A step keeps its store alive.
#[must_use = "only `finish` tells whether the step's result is right"]
pub struct Step {
    store: Arc<Shared>,
    /// Missing once the step is finished.
    timeline: Option<Arc<dyn Timeline>>,
}

impl Resolver {
    /// Goes by the host, with a warning, unless the kernel proves itself.
    pub fn new(
        cache: &Cache,
        pinner: &Pinner,
        threads: usize,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let way = match OnDevice::new(cache, pinner, threads) {
            Ok(on_device) => Way::OnDevice(Box::new(on_device)),
            Err(lost @ Error::Backend(hal::Error::DeviceLost { .. })) => return Err(lost),
            Err(_) if cache.backend.info().kind == DeviceKind::Host => {
                Way::ByHost(ByHost::default())
            }
            Err(cause) => {
                warnings.push(Warning::raise(
                    WarningKind::GraphsOff,
                    format!(
                        "Experts are looked up on the host, so a step cannot be captured in a \
                         graph: {cause}."
                    ),
                    "The results are the same, but each layer waits for the host. If the driver is the \
                     cause, try a newer one.",
                ));
                Way::ByHost(ByHost::default())
            }
        };
        Ok(Self { way, unfinished: Mutex::default() })
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self.way, Way::OnDevice(_))
    }

    pub fn pinned_bytes(&self) -> usize {
        match &self.way {
            Way::OnDevice(on_device) => on_device.pinned_bytes(),
            Way::ByHost(_) => 0,
        }
    }

    pub fn resolve(
        &self,
        store: &Arc<Shared>,
        layer: u32,
        routing: &Routing,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        match &self.way {
            Way::OnDevice(on_device) => on_device.resolve(layer, routing, timeline),
            Way::ByHost(by_host) => by_host.resolve(store, layer, routing, timeline),
        }
    }

    fn begin(&self, store: &Arc<Shared>, timeline: &Arc<dyn Timeline>) -> Result<()> {
        timeline.check_not_capturing()?;
        let cache = &store.cache;
        // Declared first, so that it is dropped with no lock held.
        let _earlier;
        let mut unfinished = self.unfinished.lock();
        if let (Some(_), Way::OnDevice(on_device)) = (&*unfinished, &self.way) {
            // Its caller has had an error already.
            drop(on_device.close(cache)?);
            _earlier = unfinished.take();
        }
        cache.table.lock().check_between_steps()?;

        let mut mover = store.mover.lock();
        if mover.vram.has_plain_banks() {
            mover.restore_rings(cache)?;
        }
        // What fails here holds up only itself, and is met again when the token ends.
        if let Err(error) = cache.retirement.poll().and_then(|()| mover.advance(cache)) {
            tracing::debug!(%error, "not every swap and refill was begun before a step");
        }
        match &self.way {
            Way::OnDevice(on_device) => on_device.open(store, timeline),
            Way::ByHost(by_host) => {
                by_host.open(cache, timeline);
                Ok(())
            }
        }
    }

    /// Waits for the step. An error means that it is still under way.
    fn end(&self, cache: &Cache, timeline: &Arc<dyn Timeline>) -> Result<Outcome> {
        match &self.way {
            Way::OnDevice(on_device) => {
                let mut unfinished = self.unfinished.lock();
                on_device.close(cache).inspect_err(|_| *unfinished = Some(timeline.clone()))
            }
            Way::ByHost(by_host) => Ok(Ok(by_host.close(cache, timeline))),
        }
    }
}

impl Step {
    pub(super) fn begin(store: &Arc<Shared>, timeline: &Arc<dyn Timeline>) -> Result<Self> {
        store.resolver()?.begin(store, timeline)?;
        Ok(Self { store: store.clone(), timeline: Some(timeline.clone()) })
    }

    /// Waits for the work on the step's timeline, and ends the token as
    /// [`end_token`](crate::Store::end_token) does.
    ///
    /// Use the step's result only after this has succeeded. Otherwise some ids may have got the
    /// slots of other experts: one was unknown ([`Error::UnknownExpert`], or [`Error::Invalid`]
    /// beyond 32 bits), a call had too many misses ([`Error::RingTooSmall`]), a read failed
    /// ([`Error::Read`]), or the host took more than about a second over one call's misses
    /// ([`Error::Busy`]). The store stays usable, and the step can be run again.
    pub fn finish(mut self) -> Result<()> {
        self.end()?.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }

    fn end(&mut self) -> Result<Outcome> {
        let Some(timeline) = self.timeline.take() else { return Ok(Ok(Ok(()))) };
        let store = &self.store;
        let ended = store.checked(|| {
            let resolver = store.resolver()?;
            let outcome = resolver.end(&store.cache, &timeline)?;
            let token = match outcome {
                Ok(Ok(())) if resolver.is_on_device() => Token::Resolved,
                Ok(Ok(())) => Token::Fetched,
                _ => Token::Failed,
            };
            let upkeep = store.end_token(token);
            Ok(outcome.map(|step| store.checked(|| step.and(upkeep))))
        });
        if store.is_forked() {
            // The engine's destructor would call the driver.
            mem::forget(timeline);
        }
        ended
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.store.leak_if_forked();
        if let Ok(Ok(Err(error))) | Err(error) = self.end() {
            tracing::warn!("a step that was dropped has failed: {error}");
        }
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").finish_non_exhaustive()
    }
}

/// The expert that an engine's `id` names, if any could have that number.
fn expert_id(layer: u32, id: i64) -> Result<ExpertId> {
    let unknown = |_| Error::Invalid(format!("there is no expert {id} of layer {layer} here"));
    u32::try_from(id).map(|expert| ExpertId::new(layer, expert)).map_err(unknown)
}
