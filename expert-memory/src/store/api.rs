//! The store as an engine sees it.

use std::{fmt, ops::ControlFlow, sync::Arc};

use hostpin_hal::{Backend, DeviceInfo, Timeline, resolve::Routing};

use super::{
    cache::Caller,
    handles::{Bank, ElasticRange, LayerStream, Lease, Loan, Step},
    loading::{self, Loaded, Peers},
    monitor,
    placement::Passed,
    shared::Shared,
    stats::{Stats, Waits},
    steps::Resolver,
    transfer::Engine,
    upkeep::WriteBacks,
    worker::Worker,
};
#[cfg(doc)]
use crate::Error;
use crate::{Catalog, Config, ExpertId, ExpertSource, Profile, Progress, Report, Result};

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
    _monitor: Option<Arc<Worker>>,
    shared: Arc<Shared>,
    load: Arc<Loaded>,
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
        Self::load_beside(&Peers::NONE, backend, source, config, &mut progress)
    }

    pub(super) fn load_beside(
        peers: &Peers,
        backend: Arc<dyn Backend>,
        source: Arc<dyn ExpertSource>,
        config: &Config,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self> {
        let (shared, load) = loading::load(backend, source, config, peers, progress)?;
        let shared = Arc::new(shared);
        let monitor = load.follows_free_vram.then(|| monitor::start(shared.clone())).transpose()?;
        Ok(Self { _monitor: monitor.map(Arc::new), shared, load: Arc::new(load) })
    }

    /// Tells where `experts` are and keeps them there. Nothing is copied, so this suits an engine
    /// that computes misses on the CPU. `timeline` is where the engine's work on them runs.
    ///
    /// A miss that is pinned in place shows as [`Tier::File`](crate::Tier::File). Read it from the
    /// source, which finds it in the page cache. The statistics count it as pinned. Finish reading
    /// host bytes before the lease is dropped.
    pub fn lease(&self, experts: &[ExpertId], timeline: &Arc<dyn Timeline>) -> Result<Lease> {
        self.shared.checked(|cache| {
            timeline.check_not_capturing()?;
            let experts = self.indices(experts)?;
            cache.lease(&experts).map(|found| Lease::new(&self.shared, timeline, experts, found))
        })
    }

    /// Those of `experts` that have arrived in the cache, and so take no slot of the ring. It counts no
    /// use and holds nothing, so an expert may leave before it is leased.
    pub fn cached(&self, experts: &[ExpertId]) -> Result<Vec<ExpertId>> {
        self.shared.checked(|cache| {
            let (indices, state) = (self.indices(experts)?, cache.engine.state());
            let is_cached = |&(_, index): &(_, usize)| state.placement().is_cached(index);
            Ok(experts.iter().zip(indices).filter(is_cached).map(|(&id, _)| id).collect())
        })
    }

    /// Leases `experts` with all of them on the device, for work enqueued on `timeline` from now on.
    ///
    /// A miss that is clearly hotter than the coldest cached experts takes the slot of one, and
    /// stays. The others pass through the ring.
    ///
    /// The timeline waits for the misses; the host waits only until unpinned ones are staged, and
    /// until those that are pinned in place have arrived. More distinct misses than the ring has
    /// slots are [`Error::RingTooSmall`], and more than live leases leave free are [`Error::Busy`].
    /// A fetch cannot be captured in a graph.
    pub fn fetch(&self, experts: &[ExpertId], timeline: &Arc<dyn Timeline>) -> Result<Lease> {
        self.shared.checked(|cache| {
            timeline.check_not_capturing()?;
            let experts = self.indices(experts)?;
            let slots = cache.fetch(&experts, timeline, Caller::Fetch)?;
            Ok(Lease::new(&self.shared, timeline, experts, slots))
        })
    }

    /// Starts the reads and copies of a fetch to come, and waits for none. It counts no use. It
    /// fails as a fetch would, but leaves what goes wrong in a read for that fetch to meet.
    ///
    /// A loan, a resize, [`settle`](Self::settle) and the start of a step wait for every prefetch.
    pub fn prefetch(&self, experts: &[ExpertId]) -> Result<()> {
        self.shared.checked(|cache| cache.prefetch(&self.indices(experts)?))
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
        self.shared
            .checked(|cache| self.shared.resolver()?.resolve(cache, layer, routing, timeline))
    }

    /// Lets the device serve the resolves that run on `timeline` until the step is finished.
    ///
    /// Meanwhile another step, and every call that would take or move a slot, is [`Error::Busy`].
    /// So are `lease`, `settle`, `begin_batch`, `count_uses` and `end_token`. Leases and a loan
    /// from before stay good.
    ///
    /// If some expert is not pinned, a thread polls on one core during the step for misses to
    /// stage.
    pub fn begin_step(&self, timeline: &Arc<dyn Timeline>) -> Result<Step> {
        self.shared.checked(|_| Step::begin(&self.shared, timeline))
    }

    /// Whether [`resolve`](Self::resolve) runs on the device. If the kernel could not, each call
    /// waits for its ids and fetches them, with the same results, and cannot be captured.
    ///
    /// The kernel cannot run on the `host` backend, or for a layer of more than 4,096 experts. On
    /// any backend but `host`, the load warns with `GraphsOff` if the kernel cannot run.
    pub fn can_capture(&self) -> bool {
        self.shared.resolver().is_ok_and(Resolver::is_on_device)
    }

    /// Says that all until the next [`end_token`](Self::end_token) is a prompt or a large batch, so
    /// that its misses evict nothing.
    ///
    /// The store sees that by itself once a step has used much of a layer: more than a third, and
    /// more than 16 or half. An engine that fetches a prompt's experts in parts says it first, and
    /// one that resolves them says it before [`begin_step`](Self::begin_step).
    pub fn begin_batch(&self) -> Result<()> {
        self.shared.checked(|cache| {
            let mut state = cache.engine.state();
            state.check_between_steps()?;
            state.placement_mut().mark_batch();
            Ok(())
        })
    }

    /// Moves swaps and refills on by a bounded step. Call it between layers: the sooner a refill
    /// arrives, the more it is worth. The host waits only while up to 32 MiB are staged, or sent
    /// from a file that is pinned in place.
    pub fn advance(&self) -> Result<()> {
        self.shared.checked(|cache| cache.advance())
    }

    /// Ages the use counts by one token, writes the coldest cached experts back to RAM so that the
    /// next token's misses can have their slots, and begins the swaps that the counts call for.
    /// Where experts are read from the file, the coldest in RAM make room for them in the same way.
    ///
    /// If use has moved far between experts of different sizes, it also divides the cache anew, and
    /// waits for that. The size that loses slots takes RAM as in any shrink, but no expert goes to
    /// slower memory than some are in already. Banks that are not mapped are not divided anew.
    pub fn end_token(&self) -> Result<()> {
        self.shared.checked(|cache| cache.end_token(WriteBacks::Now, true))
    }

    /// Waits until every prefetch, swap and refill is over, but for those that live leases block.
    pub fn settle(&self) -> Result<()> {
        self.shared.checked(|cache| {
            if let Ok(resolver) = self.shared.resolver() {
                resolver.settle();
            }
            cache.settle()?;
            // A step waits for no write-back, so its hits would depend on timing.
            let is_write_back = |passed: &Passed| matches!(passed, Passed::Written { .. });
            cache.engine.fences.wait_for(|passed| is_write_back(passed) && self.can_capture())
        })
    }

    /// Lends at least `bytes` from the cold end of the cache, for work on `timeline`.
    ///
    /// Waits for swaps and for the kernels of dropped leases. A live lease on those slots, or
    /// another loan, is [`Error::Busy`].
    ///
    /// A loan beyond [`Config::lendable_bytes`] sends experts to the file, with a warning, unless
    /// [`Config::mirror`] is set.
    pub fn lend(&self, bytes: u64, timeline: &Arc<dyn Timeline>) -> Result<Loan> {
        self.shared.checked(|_| Loan::new(&self.shared, bytes, timeline))
    }

    /// Borrows buffers for whole layers from the cache, for work on `timeline`. It takes banks, and is
    /// fastest with [`Config::whole_layers`]. Without that, beside a loan, or if the cache is smaller
    /// than a layer, one buffer is allocated, and the cache shrinks meanwhile if it must.
    pub fn stream_layers(&self, timeline: &Arc<dyn Timeline>) -> Result<LayerStream> {
        self.shared.checked(|_| LayerStream::new(&self.shared, timeline))
    }

    /// Counts a use of each of `experts` that no lookup has counted. Give it the routing of the last
    /// tokens of a prompt that went by whole layers, so that decoding does not start cold.
    pub fn count_uses(&self, experts: &[ExpertId]) -> Result<()> {
        self.shared.checked(|cache| {
            let (experts, mut state) = (self.indices(experts)?, cache.engine.state());
            state.check_between_steps()?;
            for expert in experts {
                state.placement_mut().count(expert, 1);
            }
            Ok(())
        })
    }

    /// Makes the cache as large as `bytes` allow, and returns its size. Afterwards it holds the
    /// hottest experts. Other threads are served meanwhile, but wait while a [`Bank`] moves.
    ///
    /// Shrinking gives the memory back to the driver, and takes RAM for the experts that leave;
    /// that RAM stays with the store. Past the load's budget they go to the file, with a warning.
    /// With [`Config::require_pinned`] the call fails unless their RAM is pinned. Growing stops at
    /// the reserve. If live leases or a loan keep the cache larger than `bytes`, it shrinks as far
    /// as they allow, and the answer is [`Error::Busy`].
    ///
    /// With [`Config::follow_free_vram`], `bytes` is also the most that the cache grows back to. The
    /// pages of [ranges](Self::reserve_range) count too, and the cache keeps what it has promised them.
    ///
    /// A call that fails shrinks nothing later, and leaves that limit as it was unless the cache has
    /// grown. After [`Busy::Promised`](crate::Busy::Promised), it grows no further than its promises.
    pub fn resize(&self, bytes: u64) -> Result<u64> {
        self.shared.checked(|cache| cache.upkeep_between_steps()?.resize(bytes))
    }

    /// Reserves at least `bytes` of device addresses, for work on `timeline`, and promises them VRAM of
    /// the cache. RAM for the experts that would leave is set aside now, within the load's budget.
    ///
    /// Pages have at least `page_bytes`, and zero asks for the smallest. A commit takes time for each
    /// page, so longer ones suit memory that is used in long runs. Unless all ranges, fully committed,
    /// fit beside the ring, [`Config::lendable_bytes`] and the buffers of [`Config::whole_layers`], the
    /// answer is [`Error::NoRoom`].
    pub fn reserve_range(
        &self,
        bytes: u64,
        page_bytes: u64,
        timeline: &Arc<dyn Timeline>,
    ) -> Result<ElasticRange> {
        let sizes = [bytes, page_bytes];
        self.shared.checked(|_| ElasticRange::new(&self.shared, sizes, timeline, None::<fn()>))
    }

    /// Like [`reserve_range`](Self::reserve_range), in place of an allocation of that size which the engine
    /// made before the load. `free` frees that allocation, and must not call the store. It is called only
    /// if this succeeds, which needs a driver that maps pages.
    ///
    /// The cache gets that VRAM on top of its budget, and gives it up when the range is dropped.
    pub fn reserve_range_in_place_of(
        &self,
        bytes: u64,
        page_bytes: u64,
        timeline: &Arc<dyn Timeline>,
        free: impl FnOnce(),
    ) -> Result<ElasticRange> {
        let sizes = [bytes, page_bytes];
        self.shared.checked(|_| ElasticRange::new(&self.shared, sizes, timeline, Some(free)))
    }

    /// The slots of a layer's experts as strided tensors. It takes [`Config::banks`].
    pub fn bank(&self, layer: u32) -> Result<Bank> {
        self.shared.checked(|_| Bank::new(&self.shared, layer))
    }

    /// The model's experts, those outside this store's subset too.
    pub fn catalog(&self) -> &Catalog {
        self.engine().inventory.source().catalog()
    }

    /// The report of the load, with the tiers, the cache's size and the RAM held as they are now,
    /// and with the latest warning of each kind since.
    pub fn report(&self) -> Report {
        let mut report = self.load.report.clone();
        if self.shared.check_process().is_ok() {
            report.tiers = self.engine().state().tiers();
            self.engine().updates.apply_to(&mut report);
        }
        report
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        self.shared.check_process().map(|()| self.engine().state().stats()).unwrap_or_default()
    }

    /// Where the time has gone so far.
    pub fn waits(&self) -> Waits {
        let waits = |()| self.engine().meters.waits(self.load.link_bytes_per_second);
        self.shared.check_process().map(waits).unwrap_or_default()
    }

    /// The profile of the load plus every use since. Save it, and the next start is warm.
    pub fn profile(&self) -> Result<Profile> {
        self.shared.check_process()?;
        let uses = self.engine().state().placement().uses();
        let learned =
            self.catalog().experts().iter().zip(uses).map(|(it, uses)| (it.id, uses as f64));
        Profile::from_counts(self.load.profile.counts().chain(learned))
    }

    pub(super) fn device(&self) -> &DeviceInfo {
        self.engine().backend.info()
    }

    fn engine(&self) -> &Engine {
        &self.shared.cache.engine
    }

    fn indices(&self, ids: &[ExpertId]) -> Result<Vec<usize>> {
        let mut experts = Vec::with_capacity(ids.len());
        for &id in ids {
            experts.push(self.engine().inventory.index_of(id)?);
        }
        Ok(experts)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.shared.leak_if_forked();
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("experts", &self.load.report.experts).finish_non_exhaustive()
    }
}
