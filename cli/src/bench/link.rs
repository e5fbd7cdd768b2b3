//! Moving experts from RAM to the device.

use std::{num::NonZeroUsize, ops::Range, ptr::NonNull, sync::Arc};

use anyhow::{Result, ensure};
use expert_memory::{Config, ExpertId, Replay, Stats};
use hostpin_backends::machine::Machine;
use hostpin_hal::{Backend, CopyQueue, DeviceBuffer, Error, Hold, HostBuffer, RawCopy, Route, os};

use super::{
    plan::Plan,
    race::{Contender, race, rate, seconds},
    row::{
        Bound::AtLeast,
        GB_PER_SECOND,
        Role::{Baseline, Ceiling, Hostpin},
        Row,
    },
};
use crate::{engine::Engine, memory_source::MemorySource};

/// Both are multiples of 256, so experts have no padding.
pub const USUAL_EXPERT: usize = 1_400_064;
const SMALL_EXPERT: usize = 1_000_192;
/// How often one sample goes over all the experts.
const PASSES: usize = 2;
const CALL_EACH: &str = "one call per expert";

pub fn stream(plan: &Plan) -> Result<Vec<Row>> {
    let row = |name, label, bytes, share| {
        let work = Workload::new(plan, bytes);
        let (mut engine, link) = (work.load(&plan.backend, &plan.config)?, work.pinned_link(plan)?);
        let contenders = vec![
            Hostpin.by("hostpin", || work.stream(&mut engine, |stats| stats.uploaded_bytes)),
            link.ceiling(),
            Baseline.by(CALL_EACH, || link.call_each(&work, work.order.len())),
        ];
        let title = format!("stream scattered pinned experts of {label}");
        let row = race(plan, Row::new(plan, name, title, GB_PER_SECOND), contenders)?;
        Ok(row.of_ceiling(share).against(CALL_EACH, AtLeast(1.0)))
    };
    [row("stream", "1.4 MB", USUAL_EXPERT, 0.95), row("stream-512k", "512 KiB", 512 << 10, 0.88)]
        .into_iter()
        .collect()
}

pub fn fetch(plan: &Plan) -> Result<Row> {
    let work = Workload::new(plan, SMALL_EXPERT);
    let (mut engine, link) = (work.load(&plan.backend, &plan.config)?, work.pinned_link(plan)?);
    let fetch_and_wait = |engine: &mut Engine| {
        work.order.chunks(8).try_for_each(|eight| engine.fetch(eight).and_then(|_| engine.wait()))
    };
    let contenders = vec![
        Hostpin.by("hostpin", || work.time(&mut engine, |it| it.uploaded_bytes, fetch_and_wait)),
        link.ceiling(),
        Baseline.by(CALL_EACH, || link.call_each(&work, 8)),
    ];
    let title = "fetch eight misses of 1 MB and wait".into();
    Ok(race(plan, Row::new(plan, "fetch", title, GB_PER_SECOND), contenders)?.of_ceiling(0.85))
}

pub fn staged(plan: &Plan) -> Result<Row> {
    const DRIVER: &str = "the driver's pageable copy";
    let (work, mut config) = (Workload::new(plan, USUAL_EXPERT), plan.config.clone());
    (config.require_pinned, config.pin_reserve, config.ram_budget) = (false, Some(0), Some(0));
    // A machine that pins the staging ring, as large as hostpin likes it, and nothing more.
    let ring = work.load(&plan.backend, &config)?.group.report().total.ram.staging_bytes;
    let machine = Machine::parse("staged", &format!("format = 1\npolicy.max_total = '{ring}'"))?;
    config.ram_budget = None;
    let mut engine = work.load(&machine.lay_over(plan.backend.clone()), &config)?;
    ensure!(engine.group.report().total.tiers.file.experts == 0, "the experts do not fit in RAM");
    let (pinned, pageable) = (work.pinned_link(plan)?, Link::new(plan, work.pages()?)?);
    let contenders = vec![
        Hostpin.by("hostpin", || work.stream(&mut engine, |stats| stats.staged_bytes)),
        pinned.ceiling(),
        Baseline.by(DRIVER, || pageable.call_each(&work, work.order.len())),
    ];
    let title = "stream experts of 1.4 MB from RAM that is not pinned".into();
    let row = race(plan, Row::new(plan, "staged", title, GB_PER_SECOND), contenders)?;
    Ok(row.of_ceiling(0.8).against(DRIVER, AtLeast(6.0)))
}

pub fn refill(plan: &Plan) -> Result<Row> {
    let work = Workload::new(plan, USUAL_EXPERT);
    let (bytes, link) = (work.bytes() as u64, work.pinned_link(plan)?);
    let mut config = plan.with_cache(bytes);
    config.lendable_bytes = bytes;
    let source = MemorySource::filled(&[USUAL_EXPERT; 4], work.order.len())?;
    let engine = Engine::load(&plan.backend, source, &config, false)?;
    let (store, timeline) = engine.first();
    let refill = || {
        let (loan, before) = (store.lend(bytes, timeline)?, store.stats().uploaded_bytes);
        let lent = loan.bytes();
        let rate = rate(lent, || Ok(loan.give_back()?))?;
        expect_moved(store.stats().uploaded_bytes - before, lent).map(|()| rate)
    };
    let contenders = vec![
        Hostpin.by("hostpin", refill),
        link.ceiling(),
        Baseline.by(CALL_EACH, || link.call_each(&work, work.order.len())),
    ];
    let title = "refill a cache of a quarter of the experts after a loan".into();
    Ok(race(plan, Row::new(plan, "refill", title, GB_PER_SECOND), contenders)?.of_ceiling(0.9))
}

/// Scattered experts of the model file, which is pinned in place.
pub fn in_place(plan: &Plan, engine: &Engine) -> Result<Row> {
    const ALONE: &str = "hostpin, with no prefetch";
    let (link, (store, timeline)) =
        (Workload::new(plan, USUAL_EXPERT).pinned_link(plan)?, engine.first());
    let mut order = Vec::from_iter(store.catalog().experts().iter().map(|expert| expert.id));
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    order.truncate((4 * plan.link_bytes / USUAL_EXPERT).max(4 * engine.ring_slots));
    // As in a prompt: half of the ring is used while the other half is filled.
    let halves = Vec::from_iter(order.chunks((engine.ring_slots / 2).max(1)));
    let stream = |prefetches: bool| {
        let before = store.stats().uploaded_bytes;
        let seconds = seconds(|| {
            for (at, half) in halves.iter().enumerate() {
                if let Some(next) = halves.get(at + 1).filter(|_| prefetches && at > 0) {
                    store.prefetch(next)?;
                }
                store.fetch(half, timeline)?;
            }
            engine.wait()
        })?;
        Ok((store.stats().uploaded_bytes - before) as f64 / 1e9 / seconds)
    };
    let contenders = vec![
        Hostpin.by("hostpin", || stream(true)),
        link.ceiling(),
        Baseline.by(ALONE, || stream(false)),
    ];
    let title = "stream scattered experts from the file's pinned pages".into();
    Ok(race(plan, Row::new(plan, "in-place-stream", title, GB_PER_SECOND), contenders)?
        .of_ceiling(0.9))
}

/// The GB/s of one large pinned copy, once the link is awake.
pub fn speed(plan: &Plan) -> Result<f64> {
    let link = Workload::new(plan, USUAL_EXPERT).pinned_link(plan)?;
    link.large_copies().and_then(|_| link.large_copies())
}

fn expect_moved(moved: u64, counted: u64) -> Result<()> {
    ensure!(moved == counted, "{moved} bytes crossed the link, and {counted} were timed");
    Ok(())
}

/// One layer of equal experts, in a scattered order.
///
/// The ring keeps an expert until its slot is reused. Every pass takes the same order through many
/// more experts than that, so each fetch is a copy.
struct Workload {
    expert_bytes: usize,
    order: Vec<ExpertId>,
}

impl Workload {
    fn new(plan: &Plan, expert_bytes: usize) -> Self {
        let count = (plan.link_bytes / expert_bytes).max(32) / 8 * 8;
        let mut order: Vec<_> = (0..count as u32).map(|it| ExpertId::new(0, it)).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut order);
        Self { expert_bytes, order }
    }

    fn bytes(&self) -> usize {
        self.order.len() * self.expert_bytes
    }

    fn load(&self, backend: &Arc<dyn Backend>, config: &Config) -> Result<Engine> {
        let mut config = config.clone();
        // At the full size, this is the default ring.
        config.ring_slots = NonZeroUsize::new((self.order.len() / 8).max(8));
        let source = MemorySource::filled(&[self.expert_bytes], self.order.len())?;
        Engine::load(backend, source, &config, false)
    }

    /// Fetches a quarter of the ring at a time and never waits, so that the queue stays full.
    fn stream(&self, engine: &mut Engine, counter: fn(Stats) -> u64) -> Result<f64> {
        self.time(engine, counter, |engine| {
            let mut batches = self.order.chunks(engine.ring_slots.div_ceil(4));
            batches.try_for_each(|batch| engine.fetch(batch).map(drop))
        })
    }

    /// Times the passes, and checks by the store's `counter` that every byte really moved.
    fn time(
        &self,
        engine: &mut Engine,
        counter: fn(Stats) -> u64,
        pass: impl Fn(&mut Engine) -> Result<()>,
    ) -> Result<f64> {
        let (bytes, before) = ((PASSES * self.bytes()) as u64, counter(engine.group.stats()));
        let rate = rate(bytes, || (0..PASSES).try_for_each(|_| pass(engine)).and(engine.wait()))?;
        expect_moved(counter(engine.group.stats()) - before, bytes).map(|()| rate)
    }

    fn pages(&self) -> Result<HostBuffer> {
        Ok(HostBuffer::map(self.bytes().next_multiple_of(os::page_size()), true)?)
    }

    fn pinned_link(&self, plan: &Plan) -> Result<Link> {
        let (mut pages, allocator) = (self.pages()?, plan.backend.clone() as _);
        let len = pages.len();
        let pinned = match plan.config.route.unwrap_or(plan.backend.policy().route) {
            Route::Register => match pages.register_front(&allocator, len) {
                Err(Error::Unsupported(_)) => HostBuffer::allocate(&allocator, len),
                registered => registered,
            },
            _ => HostBuffer::allocate(&allocator, len),
        };
        Link::new(plan, pinned?)
    }
}

/// The driver with nothing of hostpin's in between: a host buffer, a device buffer of the same
/// length, and a queue.
struct Link {
    host: Arc<HostBuffer>,
    device: Arc<DeviceBuffer>,
    queue: Arc<dyn CopyQueue>,
}

impl Link {
    fn new(plan: &Plan, mut host: HostBuffer) -> Result<Self> {
        host.fill(0xA5);
        let device = Arc::new(DeviceBuffer::allocate(&plan.backend, host.len())?);
        Ok(Self { host: Arc::new(host), device, queue: plan.backend.create_queue()? })
    }

    fn ceiling(&self) -> Contender<'_> {
        Ceiling.by("one large pinned copy", || self.large_copies())
    }

    fn large_copies(&self) -> Result<f64> {
        let len = self.host.len();
        rate((PASSES * len) as u64, || self.upload((0..PASSES).map(|_| 0..len)))
    }

    /// One call for each expert, and a wait after each `batch` of them.
    fn call_each(&self, work: &Workload, batch: usize) -> Result<f64> {
        let place = |id: &ExpertId| {
            let start = id.expert as usize * work.expert_bytes;
            start..start + work.expert_bytes
        };
        let mut batches = (0..PASSES).flat_map(|_| work.order.chunks(batch));
        let upload = || batches.try_for_each(|batch| self.upload(batch.iter().map(place)));
        rate((PASSES * work.bytes()) as u64, upload)
    }

    /// Copies each range, none of them empty, with a call of its own, and waits for them all.
    fn upload(&self, mut ranges: impl Iterator<Item = Range<usize>>) -> Result<()> {
        let enqueued = ranges.try_for_each(|range| {
            let (device, len) = (self.device.address() + range.start as u64, range.len());
            let copy = RawCopy::new(NonNull::from(&self.host[range]).cast(), device, len);
            // SAFETY: indexing put the range inside the host buffer, and the device buffer is as
            // long. The source is shared and so never written, only this in-order queue touches the
            // device buffer, and the hold keeps both until its fence has passed.
            unsafe { self.queue.upload(&[copy]) }
        });
        let hold = Hold::new(self.queue.clone(), vec![self.host.clone(), self.device.clone()]);
        Ok(enqueued.and(hold.wait())?)
    }
}
