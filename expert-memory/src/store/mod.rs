//! The complement, plus a cache on the device that adapts to the routing.
//!
//! Locks, in the order in which they may nest: the mover, the staging ring, then the table or the
//! ring. The last two are never held across I/O, a driver call or the release of memory.

mod budget;
mod choice;
mod classes;
mod crew;
mod lease;
mod link;
mod load;
mod loan;
mod mover;
mod retirement;
mod review;
mod ring;
mod segments;
mod sizing;
mod spares;
mod stager;
mod table;

use std::{
    fmt, mem,
    ops::ControlFlow,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hostpin_hal::{self as hal, Backend, Timeline, os::Process};
pub use lease::Lease;
pub use loan::Loan;
use parking_lot::Mutex;
use serde::Serialize;

use self::{
    link::Link, mover::Mover, retirement::Retirement, ring::Ring, stager::Stager, table::Table,
};
use crate::{
    Catalog, Config, Error, ExpertId, ExpertSource, Profile, Progress, Report, Result, SwapPolicy,
    Tiers, inventory::Inventory,
};

/// What the error in a forked child calls the store.
const NAME: &str = "the store";

/// A model's experts in VRAM, RAM and the file, served to an engine a layer at a time.
///
/// For each layer, [`fetch`](Self::fetch) or [`lease`](Self::lease) the routed experts, enqueue the
/// kernels, drop the lease and call [`advance`](Self::advance). After each token call
/// [`end_token`](Self::end_token). Any thread may call any method, and clones share one store.
///
/// An error leaves the store usable and every expert readable, unless the device was lost; then
/// every later call fails with that error. So does every call in a forked child, where the report
/// and the statistics are those of the load.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

/// The fields may drop in any order: what the device still uses belongs to a hold, which waits.
struct Shared {
    retirement: Arc<Retirement>,
    inventory: Arc<Inventory>,
    table: Mutex<Table>,
    ring: Mutex<Ring>,
    mover: Mutex<Mover>,
    stager: Stager,
    fetch_link: Link,
    /// Apart from fetches, which must not queue behind a swap.
    swap_link: Link,
    swaps: SwapPolicy,
    /// The profile and the report as they were at the load.
    profile: Profile,
    report: Report,
    lost: OnceLock<(&'static str, i64)>,
    process: Process,
}

/// Counts since the load. Bytes include padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Tokens ended.
    pub tokens: u64,
    /// Experts leased or fetched.
    pub lookups: u64,
    /// Those that were in the cache when asked for.
    pub hits: u64,
    /// Experts that took another's slot.
    pub swaps: u64,
    /// Sent to the device for misses, swaps and refills.
    pub uploaded_bytes: u64,
    /// The part of that which went through the stager.
    pub staged_bytes: u64,
    /// Brought back by swaps.
    pub downloaded_bytes: u64,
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
        load::load(&backend, source, config, &mut progress).map(|shared| Self(Arc::new(shared)))
    }

    /// Tells where `experts` are and keeps them there. Nothing is copied, so this suits an engine
    /// that computes misses on the CPU. `timeline` is where the engine's work on them runs.
    pub fn lease(&self, experts: &[ExpertId], timeline: &Arc<dyn Timeline>) -> Result<Lease> {
        self.0.checked(|| Lease::new(&self.0, experts, timeline, |_| Ok(())))
    }

    /// Leases `experts` with all of them on the device, for work enqueued on `timeline` from now on.
    ///
    /// The timeline waits for the misses; the host waits only until unpinned ones are staged. More
    /// distinct misses than the ring has slots are [`Error::RingTooSmall`], and more than live
    /// leases leave free are [`Error::Busy`].
    pub fn fetch(&self, experts: &[ExpertId], timeline: &Arc<dyn Timeline>) -> Result<Lease> {
        self.0.checked(|| Lease::new(&self.0, experts, timeline, Lease::fetch))
    }

    /// Starts the copies of a fetch to come. It counts no use, and fails as a fetch would.
    pub fn prefetch(&self, experts: &[ExpertId]) -> Result<()> {
        self.0.checked(|| self.0.prefetch(experts))
    }

    /// Moves swaps and refills on as far as they can go now. Call it between layers: the sooner a
    /// swap lands, the more it is worth. The host waits only while unpinned experts are staged.
    pub fn advance(&self) -> Result<()> {
        self.0
            .checked(|| self.0.mover.try_lock().map_or(Ok(()), |mut mover| mover.advance(&self.0)))
    }

    /// Ages the use counts by one token, and begins the swaps that they call for.
    pub fn end_token(&self) -> Result<()> {
        let store = &*self.0;
        store.checked(|| {
            let mover = store.mover.try_lock();
            let mut table = store.table.lock();
            table.stats.tokens += 1;
            let swaps = mover.as_ref().map(|_| table.heat.choose(&store.swaps));
            table.heat.decay(&store.swaps);
            drop(table);
            let Some((mut mover, swaps)) = mover.zip(swaps) else { return Ok(()) };
            mover.begin(store, swaps)?;
            mover.advance(store)
        })
    }

    /// Waits until every swap and refill has landed, but for those that live leases block.
    pub fn settle(&self) -> Result<()> {
        self.0.checked(|| self.0.mover.lock().settle(&self.0))
    }

    /// Lends at least `bytes` from the cold end of the cache, for work on `timeline`.
    ///
    /// Waits for swaps to land and dropped leases to retire. A live lease on those slots, or
    /// another loan, is [`Error::Busy`].
    pub fn lend(&self, bytes: u64, timeline: &Arc<dyn Timeline>) -> Result<Loan> {
        self.0.checked(|| Loan::new(&self.0, bytes, timeline))
    }

    /// The model's experts, those outside this store's subset too.
    pub fn catalog(&self) -> &Catalog {
        self.0.inventory.source().catalog()
    }

    /// The report of the load, with the tiers as they are now.
    pub fn report(&self) -> Report {
        let Shared { inventory, table, report, .. } = &*self.0;
        if self.0.is_forked() {
            return report.clone();
        }
        let table = table.lock();
        let tiers = inventory.ranking().iter().map(|&index| (index, table.entries[index].tier()));
        Report { tiers: Tiers::count(inventory, tiers), ..report.clone() }
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        if self.0.is_forked() {
            return Stats::default();
        }
        let links = [&self.0.fetch_link, &self.0.swap_link];
        let sum =
            |of: fn(&Link) -> &AtomicU64| links.iter().map(|link| of(link).load(Relaxed)).sum();
        Stats {
            uploaded_bytes: sum(|link| &link.uploaded),
            staged_bytes: sum(|link| &link.staged),
            downloaded_bytes: sum(|link| &link.downloaded),
            ..self.0.table.lock().stats
        }
    }

    /// The profile of the load plus every use since. Save it, and the next start is warm.
    pub fn profile(&self) -> Result<Profile> {
        self.0.process.check(NAME)?;
        let uses: Vec<u64> = self.0.table.lock().entries.iter().map(|entry| entry.uses).collect();
        let learned =
            self.catalog().experts().iter().zip(uses).map(|(it, uses)| (it.id, uses as f64));
        Profile::from_counts(self.0.profile.counts().chain(learned))
    }
}

impl Shared {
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
        call().inspect_err(|error| {
            if let Error::Backend(hal::Error::DeviceLost { call, code }) = *error {
                self.lost.get_or_init(|| (call, code));
            }
        })
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.0.leak_if_forked();
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("experts", &self.0.report.experts).finish_non_exhaustive()
    }
}
