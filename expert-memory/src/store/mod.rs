//! The complement, plus a cache on the device that adapts to the routing.
//!
//! | Folder | Its job |
//! |---|---|
//! | `placement` | decides where every expert is; a pure state machine |
//! | `memory` | owns the slots and cells that the placement numbers |
//! | `moving` | makes the copies, retires their fences, and resizes the cache |
//! | `serving` | leases, loans and banks |
//! | `resolving` | steps that the device serves by itself |
//! | `loading` | builds all that, in an order that survives a driver's refusals |
//! | `group` | one model over several devices |
//!
//! Locks, in the order in which they may nest: the resolver, the mover, the kernel's table, the
//! staging buffers, the retirement's lanes, the table.

mod cache;
mod group;
mod loading;
mod memory;
mod moving;
mod placement;
mod resolving;
mod serving;
mod stats;

use std::{
    fmt, mem,
    ops::ControlFlow,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use hostpin_hal::{self as hal, Backend, Timeline, os::Process, resolve::Routing};
use parking_lot::{Mutex, MutexGuard};

use self::{
    cache::{Cache, Table},
    loading::Peers,
    moving::{Courier, Keeper, Mover, Token},
    placement::Passed,
    resolving::Resolver,
};
pub use self::{
    group::{DeviceReport, GroupReport, Member, StoreGroup},
    resolving::Step,
    serving::{Bank, Lease, Loan},
    stats::{Stats, Waits},
};
use crate::{Catalog, Config, Error, ExpertId, ExpertSource, Profile, Progress, Report, Result};

/// What the error in a forked child calls the store.
const NAME: &str = "the store";

/// A model's experts in VRAM, RAM and the file, served to an engine a layer at a time.
///
/// For each layer, [`fetch`](Self::fetch) or [`lease`](Self::lease) the routed experts, enqueue the
/// kernels, drop the lease and call [`advance`](Self::advance). After each token call
/// [`end_token`](Self::end_token). Any thread may call any method, and clones share one store.
///
/// An engine that captures its decode step in a graph calls [`resolve`](Self::resolve) for each
/// layer instead, and runs each token in a [`Step`].
///
/// An error leaves the store usable and every expert readable, unless the device was lost; then
/// every later call fails with that error. So does every call in a forked child, where the report
/// and the statistics are those of the load.
#[derive(Clone)]
pub struct Store {
    /// Not shared with leases, so that its thread has ended when the last clone is gone.
    _keeper: Option<Arc<Keeper>>,
    shared: Arc<Shared>,
}

struct Shared {
    /// First, because dropping it waits for the kernels that use the cache.
    resolver: Option<Resolver>,
    courier: Courier,
    cache: Arc<Cache>,
    mover: Mutex<Mover>,
    is_lending: AtomicBool,
    /// The timeline of prefetches, which no work reads.
    host: Arc<dyn Timeline>,
    link_bytes_per_second: f64,
    /// The profile and the report as they were at the load.
    profile: Profile,
    report: Report,
    lost: OnceLock<(&'static str, i64)>,
    process: Process,
}

impl Store {
    /// Sizes the cache and reads the experts of `source` into place. A failure releases everything.
    pub fn load(
        backend: Arc<dyn Backend>,
        source: Arc<dyn ExpertSource>,
        config: &Config,
    ) -> Result<Self> {
        Self::load_with_progress(backend, source, config, |_| ControlFlow::Continue(()))
    }

    /// Like [`load`](Self::load), calling `progress` on this thread. If that breaks, the load ends
    /// in [`Error::Cancelled`].
    pub fn load_with_progress(
        backend: Arc<dyn Backend>,
        source: Arc<dyn ExpertSource>,
        config: &Config,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self> {
        loading::load(backend, source, config, &Peers::NONE, &mut progress)
    }

    /// Tells where `experts` are and keeps them there. Nothing is copied, so this suits an engine
    /// that computes misses on the CPU. `timeline` is where the engine's work on them runs.
    ///
    /// A miss that is pinned in place shows as [`Tier::File`](crate::Tier::File). Read it from the
    /// source, which finds it in the page cache.
    pub fn lease(&self, experts: &[ExpertId], timeline: &Arc<dyn Timeline>) -> Result<Lease> {
        self.shared.checked(|| Lease::where_they_are(&self.shared, experts, timeline))
    }

    /// Leases `experts` with all of them on the device, for work enqueued on `timeline` from now on.
    ///
    /// A miss that is clearly hotter than the coldest cached experts takes the slot of one, and
    /// stays. The others pass through the ring.
    ///
    /// The timeline waits for the misses; the host waits only until unpinned ones are staged, and
    /// until those that are pinned in place have arrived. More distinct misses than the ring has
    /// slots are [`Error::RingTooSmall`], and more than live leases leave free are [`Error::Busy`].
    pub fn fetch(&self, experts: &[ExpertId], timeline: &Arc<dyn Timeline>) -> Result<Lease> {
        self.shared.checked(|| Lease::on_device(&self.shared, experts, timeline))
    }

    /// Starts the reads and copies of a fetch to come, and waits for none. It counts no use. It
    /// fails as a fetch would, but leaves what goes wrong in a read for that fetch to meet.
    pub fn prefetch(&self, experts: &[ExpertId]) -> Result<()> {
        self.shared.checked(|| Lease::prefetch(&self.shared, experts))
    }

    /// Enqueues, on `timeline`, finding the slots of a layer's experts in its [`Bank`] and bringing
    /// the misses there. The host is not told the ids, and the call can be captured in a graph.
    /// It takes [`Config::resolve`].
    ///
    /// The slots hold for the work that is enqueued on that timeline before the next resolve,
    /// within the step. One call serves as many distinct misses as the ring has slots, 512 at most.
    /// What goes wrong on the device is the error of [`Step::finish`].
    ///
    /// A call that is not being captured must be in a step, and on its timeline. A graph is valid
    /// for as long as the store and the banks that it reads are, however the cache changes.
    pub fn resolve(
        &self,
        layer: u32,
        routing: &Routing,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<()> {
        let store = &self.shared;
        store.checked(|| store.resolver()?.resolve(store, layer, routing, timeline))
    }

    /// Lets the device serve the resolves that run on `timeline` until the step is finished.
    ///
    /// Meanwhile another step, and every call that would take or move a slot, is [`Error::Busy`].
    /// Leases and a loan from before stay good.
    pub fn begin_step(&self, timeline: &Arc<dyn Timeline>) -> Result<Step> {
        self.shared.checked(|| Step::begin(&self.shared, timeline))
    }

    /// Whether [`resolve`](Self::resolve) runs on the device. If the kernel could not, each call
    /// waits for its ids and fetches them, with the same results, and cannot be captured.
    pub fn can_capture(&self) -> bool {
        self.shared.resolver.as_ref().is_some_and(Resolver::is_on_device)
    }

    /// Says that all until the next [`end_token`](Self::end_token) is a prompt or a large batch, so
    /// that its misses evict nothing.
    ///
    /// The store sees that by itself once a step has used much of a layer: more than a third, and
    /// more than 16 or half. An engine that fetches a prompt's experts in parts says it first, and
    /// one that resolves them says it before [`begin_step`](Self::begin_step).
    pub fn begin_batch(&self) -> Result<()> {
        self.shared.checked(|| {
            let mut table = self.shared.cache.table.lock();
            table.check_between_steps()?;
            table.placement.mark_batch();
            Ok(())
        })
    }

    /// Moves swaps and refills on by a bounded step. Call it between layers: the sooner a refill
    /// lands, the more it is worth. The host waits only while up to 32 MiB are staged.
    pub fn advance(&self) -> Result<()> {
        let cache = &self.shared.cache;
        self.shared.checked(|| match self.shared.mover.try_lock() {
            Some(mut mover) if !cache.table.lock().is_in_step => mover.advance(cache).map(drop),
            _ => Ok(()),
        })
    }

    /// Ages the use counts by one token, writes the coldest cached experts back to RAM so that the
    /// next token's misses can have their slots, and begins the swaps that the counts call for.
    /// Where experts are read from the file, the coldest in RAM make room for them in the same way.
    ///
    /// If use has moved far between experts of different sizes, it also divides the cache anew, and
    /// waits for that.
    pub fn end_token(&self) -> Result<()> {
        self.shared.checked(|| self.shared.end_token(Token::Fetched, true))
    }

    /// Waits until every prefetch, swap and refill has landed, but for those that live leases block.
    pub fn settle(&self) -> Result<()> {
        let store = &self.shared;
        store.checked(|| {
            // First, since the mover chooses among the experts that RAM has.
            store.resolver.iter().for_each(Resolver::settle);
            let is_reading = |table: &mut Table| table.promotions > 0;
            store.cache.errand_done.wait_while(&mut store.cache.table.lock(), is_reading);
            store.mover()?.settle(&store.cache)?;
            // A step waits for no write-back, so its hits would depend on timing.
            let matters =
                |end: &Passed| self.can_capture() && matches!(end, Passed::Written { .. });
            store.cache.retirement.wait_for(matters)
        })
    }

    /// Lends at least `bytes` from the cold end of the cache, for work on `timeline`.
    ///
    /// Waits for swaps to land and dropped leases to retire. A live lease on those slots, or
    /// another loan, is [`Error::Busy`].
    pub fn lend(&self, bytes: u64, timeline: &Arc<dyn Timeline>) -> Result<Loan> {
        self.shared.checked(|| Loan::new(&self.shared, bytes, timeline))
    }

    /// Makes the cache as large as `bytes` allow, and returns its size. Afterwards it holds the
    /// hottest experts. Other threads are served meanwhile, but wait while a [`Bank`] moves.
    ///
    /// Shrinking gives the memory back to the driver, and takes RAM for the experts that leave,
    /// within the load's budget; that RAM stays with the store. With [`Config::require_pinned`] it
    /// fails unless that RAM is pinned. Growing stops at the reserve. If live leases or a loan keep
    /// the cache larger than `bytes`, it shrinks as far as they allow, and the answer is
    /// [`Error::Busy`].
    ///
    /// With [`Config::follow_free_vram`], `bytes` is also the most that the cache grows back to.
    pub fn resize(&self, bytes: u64) -> Result<u64> {
        self.shared.checked(|| self.shared.mover()?.resize(&self.shared.cache, bytes))
    }

    /// The slots of a layer's experts as strided tensors. It takes [`Config::banks`].
    pub fn bank(&self, layer: u32) -> Result<Bank> {
        self.shared.checked(|| Bank::new(&self.shared, layer))
    }

    /// The model's experts, those outside this store's subset too.
    pub fn catalog(&self) -> &Catalog {
        self.shared.cache.inventory.source().catalog()
    }

    /// The report of the load, with the tiers, the cache's size and the RAM held as they are now,
    /// and with the latest warning of each kind since.
    pub fn report(&self) -> Report {
        let mut report = self.shared.report.clone();
        if self.shared.is_forked() {
            return report;
        }
        report.tiers = self.shared.cache.tiers();
        let amendments = self.shared.cache.amendments.lock().clone();
        report.ram.complement_bytes += amendments.added_ram;
        report.warnings.extend(amendments.warnings);
        if let Some(vram) = &mut report.vram {
            vram.cache_bytes = amendments.cache_bytes;
            vram.segments = amendments.segments;
        }
        report
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        if self.shared.is_forked() {
            return Stats::default();
        }
        let cache = &self.shared.cache;
        Stats {
            uploaded_bytes: cache.fetches.bytes.get() + cache.background.bytes.get(),
            staged_bytes: cache.meters.staged_bytes.get(),
            downloaded_bytes: cache.write_backs.bytes.get(),
            ..cache.table.lock().stats
        }
    }

    /// Where the time has gone so far.
    pub fn waits(&self) -> Waits {
        if self.shared.is_forked() {
            return Waits::default();
        }
        self.shared.cache.meters.waits(self.shared.link_bytes_per_second)
    }

    /// The profile of the load plus every use since. Save it, and the next start is warm.
    pub fn profile(&self) -> Result<Profile> {
        self.shared.process.check(NAME)?;
        let uses = self.shared.cache.table.lock().placement.uses();
        let learned =
            self.catalog().experts().iter().zip(uses).map(|(it, uses)| (it.id, uses as f64));
        Profile::from_counts(self.shared.profile.counts().chain(learned))
    }
}

impl Shared {
    /// Takes the mover once no prefetch holds a slot, unless a step is under way.
    fn mover(&self) -> Result<MutexGuard<'_, Mover>> {
        self.cache.await_prefetches();
        let mover = self.mover.lock();
        self.cache.table.lock().check_between_steps()?;
        Ok(mover)
    }

    fn resolver(&self) -> Result<&Resolver> {
        let missing = || Error::Invalid("the store was loaded without `resolve`".into());
        self.resolver.as_ref().ok_or_else(missing)
    }

    /// Unless it `may_read` the source, only the counts age.
    fn end_token(&self, token: Token, may_read: bool) -> Result<()> {
        let (cache, mut mover) = (&self.cache, self.mover.try_lock().filter(|_| may_read));
        let mut table = cache.table.lock();
        table.check_between_steps()?;
        table.stats.tokens += 1;
        table.placement.next_token();
        if mover.is_some() {
            table.placement.prepare_landings();
        }
        drop(table);
        let upkeep = mover.as_mut().map_or(Ok(()), |mover| mover.end_token(cache, token));
        let mut table = cache.table.lock();
        if mover.is_some() {
            self.courier.promote(cache, &mut table);
        }
        table.placement.age();
        upkeep
    }

    /// A child's copies of the locks may be held by threads that it does not have.
    fn is_forked(&self) -> bool {
        !self.process.is_current()
    }

    /// True in a forked child, where it also keeps the store from ever being dropped: a thread of
    /// the parent may have been halfway through changing it.
    fn leak_if_forked(self: &Arc<Self>) -> bool {
        if self.is_forked() {
            mem::forget(self.clone());
        }
        self.is_forked()
    }

    /// Runs `call` unless the device is lost, and remembers if it is lost now.
    fn checked<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.process.check(NAME)?;
        if let Some(&(call, code)) = self.lost.get() {
            return Err(hal::Error::DeviceLost { call, code }.into());
        }
        if let Some(resolver) = &self.resolver {
            resolver.recover(self);
        }
        let outcome = call();
        self.cache.retirement.drop_spent();
        outcome.inspect_err(|error| {
            if let Error::Backend(hal::Error::DeviceLost { call, code }) = *error {
                self.lost.get_or_init(|| (call, code));
            }
        })
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.shared.leak_if_forked();
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store")
            .field("experts", &self.shared.report.experts)
            .finish_non_exhaustive()
    }
}
