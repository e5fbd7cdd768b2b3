//! What is stuck holds up only itself.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
};

use expert_memory::{
    Lease, Store, Tier,
    hal::{self, Fence, HostTimeline, Timeline},
};
use hostpin_backends::sim::Sim;
use parking_lot::Mutex;

use crate::{serving::four_tiers, support::*};

/// A timeline with no work, whose fences fail for as long as it says so.
pub struct Faulty(pub Arc<AtomicBool>);

// SAFETY: nothing is ever pending on it.
unsafe impl Timeline for Faulty {
    fn record(&self) -> hal::Result<Arc<dyn Fence>> {
        Ok(Arc::new(Self(self.0.clone())))
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> hal::Result<()> {
        fence.wait()
    }
}

// SAFETY: no work is ahead of it.
unsafe impl Fence for Faulty {
    fn is_done(&self) -> hal::Result<bool> {
        self.wait().map(|()| true)
    }

    fn wait(&self) -> hal::Result<()> {
        if self.0.load(Relaxed) { Err(driver_error()) } else { Ok(()) }
    }
}

/// A timeline whose destructor calls the store, as an engine's keep-alive may. It has the fences of
/// another timeline.
struct Reentrant(Store, Arc<AtomicU32>, Arc<dyn Timeline>);

// SAFETY: nothing is ever pending on it.
unsafe impl Timeline for Reentrant {
    fn record(&self) -> hal::Result<Arc<dyn Fence>> {
        self.2.record()
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> hal::Result<()> {
        fence.wait()
    }
}

impl Drop for Reentrant {
    /// Between them these take every lock, so under any of them this would never return.
    fn drop(&mut self) {
        self.0.fetch(&[id(0, 15)], &HostTimeline::shared()).unwrap();
        self.0.settle().unwrap();
        self.1.fetch_add(1, Relaxed);
    }
}

fn store_of_32_slots() -> Store {
    let mut config = cache_of(32 * KIB);
    (config.swaps.half_life, config.ring_slots) = (4.0, 12.try_into().ok());
    Store::load(sim(KIB), Source::uniform(4, 64, KIB), &config).unwrap()
}

#[test]
fn a_long_lease_costs_only_its_own_slots() {
    let store = store_of_32_slots();
    let _forgotten = store.fetch(&block(0..4, 0..2), &HostTimeline::shared()).unwrap();
    for first in [10, 20, 30] {
        assert_eq!(decode(&store, &block(0..4, first..first + 6), 30), 1.0);
    }
}

#[test]
fn a_fence_that_keeps_failing_is_reported_once_and_costs_only_its_own_slots() {
    let (store, is_failing) = (store_of_32_slots(), Arc::new(AtomicBool::new(true)));
    let faulty: Arc<dyn Timeline> = Arc::new(Faulty(is_failing.clone()));
    store.begin_batch().unwrap();
    // Eight slots of the cache and one of the ring.
    store.fetch(&[block(0..4, 0..2), vec![id(0, 63)]].concat(), &faulty).unwrap();
    let through_the_ring =
        block(1..2, 30..60).into_iter().map(|id| store.fetch(&[id], &HostTimeline::shared()));
    assert_eq!(through_the_ring.filter(Result::is_err).count(), 1);
    assert_eq!(store.end_token().unwrap_err().to_string(), "injected failed (code 999)");

    assert_eq!(decode(&store, &block(0..4, 10..16), 30), 1.0);
    assert!(decode(&store, &block(0..4, 20..28), 30) <= 0.75);
    is_failing.store(false, Relaxed);
    assert_eq!(decode(&store, &block(0..4, 20..28), 30), 1.0);
}

#[test]
fn an_unreadable_expert_fails_one_call_and_its_own_fetches() {
    let (sim, source, store) = four_tiers();
    let (engine, unreadable) = (Engine::new(&sim), id(0, 12));
    *source.trap.lock() = |id| match id.expert {
        12 => Err(io::Error::other("a bad sector")),
        _ => Ok(()),
    };
    let hot = [unreadable, id(0, 13), id(0, 5)];
    let token = || {
        store.lease(&hot, &HostTimeline::shared())?;
        store.end_token().and_then(|()| store.advance()).and_then(|()| store.settle())
    };
    let errors: Vec<_> = (0..50).filter_map(|_| Some(token().err()?.to_string())).collect();
    assert_eq!(errors, ["reading expert 12 of layer 0: a bad sector"]);
    assert_eq!(hot.map(|id| tier(&store, id)), [Tier::File, Tier::Vram, Tier::Vram]);
    assert_eq!(store.report().tiers.vram.experts, 4);
    assert!(engine.layer(&store, &[unreadable]).is_err());
    store.lend(1, &engine.timeline).unwrap().give_back().unwrap();

    *source.trap.lock() = |_| Ok(());
    (0..300).for_each(|_| token().unwrap());
    assert_eq!(tier(&store, unreadable), Tier::Vram);
    engine.verify(&store, &source.ids());
}

#[test]
fn a_source_that_keeps_failing_does_not_drain_the_cache() {
    let (sim, source, store) = four_tiers();
    *source.trap.lock() = |_| Err(io::Error::other("the disk is gone"));
    for _ in 0..20 {
        store.lease(&source.ids()[12..], &HostTimeline::shared()).unwrap();
        let _ = store.end_token().and_then(|()| store.settle());
    }
    assert_eq!(store.report().tiers.vram.experts, 4);
    *source.trap.lock() = |_| Ok(());
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn an_engines_timeline_is_dropped_under_no_lock() {
    let (_, source, store) = four_tiers();
    let dropped = Arc::new(AtomicU32::new(0));
    for (turn, &id) in source.ids().repeat(8).iter().enumerate() {
        let timeline = Reentrant(store.clone(), dropped.clone(), HostTimeline::shared());
        let timeline: Arc<dyn Timeline> = Arc::new(timeline);
        store.fetch(&[id], &timeline).unwrap();
        if turn % 40 == 0 {
            store.lend(1, &timeline).unwrap();
        }
        drop(timeline);
        if turn % 7 == 0 {
            store.end_token().unwrap();
        }
    }
    store.end_token().unwrap();
    assert_eq!(dropped.load(Relaxed), 128);
}

#[test]
fn a_range_that_ends_late_drops_its_timeline_under_no_lock() {
    let source = Source::uniform(1, 16, 16 * KIB);
    let store = Store::load(sim(16 * KIB), source, &cache_of(128 * KIB)).unwrap();
    let (dropped, is_failing) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicBool::new(true)));
    let timeline = Reentrant(store.clone(), dropped.clone(), Arc::new(Faulty(is_failing.clone())));
    let range = store.reserve_range(1, 0, &(Arc::new(timeline) as _)).unwrap();
    drop(range);
    is_failing.store(false, Relaxed);
    store.end_token().unwrap();
    assert_eq!(dropped.load(Relaxed), 1);
}

/// A timeline whose destructor locks the upkeep and the state, and whose fence drops leases when it
/// is waited for. So its hold retires at that moment, as it may on another thread.
struct Retiring(Store, Arc<Leases>, Arc<AtomicU32>);

struct Leases(Mutex<Vec<Lease>>);

// SAFETY: nothing is ever pending on it.
unsafe impl Timeline for Retiring {
    fn record(&self) -> hal::Result<Arc<dyn Fence>> {
        Ok(self.1.clone())
    }

    fn wait_for(&self, fence: &Arc<dyn Fence>) -> hal::Result<()> {
        fence.wait()
    }
}

// SAFETY: no work is ahead of it.
unsafe impl Fence for Leases {
    fn is_done(&self) -> hal::Result<bool> {
        Ok(self.0.lock().is_empty())
    }

    fn wait(&self) -> hal::Result<()> {
        let leases = std::mem::take(&mut *self.0.lock());
        drop(leases);
        Ok(())
    }
}

impl Drop for Retiring {
    fn drop(&mut self) {
        self.0.bank(0).unwrap();
        self.0.stats();
        self.2.fetch_add(1, Relaxed);
    }
}

/// A store whose one ring slot was last read on a [`Retiring`] timeline, and that timeline's drops.
fn store_with_a_retiring_reader(sim: &Arc<Sim>) -> (Store, Arc<AtomicU32>) {
    let mut config = cache_of(KIB);
    (config.resolve, config.swaps.per_round, config.ring_slots) = (true, 0, 1.try_into().ok());
    let store = Store::load(sim.clone(), Source::uniform(1, 16, KIB), &config).unwrap();
    let leases = (0..40).map(|_| store.lease(&[id(0, 0)], &HostTimeline::shared()).unwrap());
    let (leases, dropped) = (Arc::new(Leases(Mutex::new(leases.collect()))), Arc::default());
    let timeline = Retiring(store.clone(), leases, Arc::clone(&dropped));
    store.fetch(&[id(0, 9)], &(Arc::new(timeline) as _)).unwrap();
    (store, dropped)
}

#[test]
fn a_step_that_begins_runs_no_destructor_of_an_engines_under_a_lock() {
    let sim = sim(KIB);
    let (store, dropped) = store_with_a_retiring_reader(&sim);
    let _step = store.begin_step(&Engine::new(&sim).timeline).unwrap();
    assert_eq!(dropped.load(Relaxed), 1);
}

#[test]
fn an_upload_to_the_ring_runs_no_destructor_of_an_engines_under_a_lock() {
    let (store, dropped) = store_with_a_retiring_reader(&sim(KIB));
    store.fetch(&[id(0, 10)], &HostTimeline::shared()).unwrap();
    assert_eq!(dropped.load(Relaxed), 1);
}
