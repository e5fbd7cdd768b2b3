//! Models that are larger than RAM.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use expert_memory::{
    Catalog, Config, Error, ExpertId, ExpertSource, IdWidth, Model, Store, Tier, hal::Route,
};
use hostpin_backends::sim::{Call, Sim};
use parking_lot::{Condvar, Mutex};
use safetensors::{Dtype, tensor::TensorView};

use crate::{loans::scribble, steps::decoder::Decoder, support::*};

const SIZE: usize = 8 * KIB;

/// Two layers of 32 experts with no cache. The first half of each is in RAM.
fn half_in_ram(
    source: Arc<dyn ExpertSource>,
    change: impl FnOnce(&mut Config),
) -> (Arc<Sim>, Store) {
    let (sim, mut config) = (sim(SIZE), cache_of(0));
    config.ram_budget = Some(32 * SIZE as u64);
    config.ring_slots = 4.try_into().ok();
    change(&mut config);
    (sim.clone(), Store::load(sim, source, &config).unwrap())
}

fn from_file(store: &Store) -> usize {
    store.stats().bytes_from_file as usize / SIZE
}

#[test]
fn hot_experts_leave_the_file_for_ram_however_they_are_asked_for() {
    for way in ["fetch", "prefetch", "lease", "resolve"] {
        let source = Source::new(&vec![vec![5000, 3000]; 2], 32);
        let (sim, store) = half_in_ram(source.clone(), |config| config.resolve = way == "resolve");
        let (engine, hot) = (Engine::new(&sim), block(0..2, 28..32));
        let mut decoder =
            (way == "resolve").then(|| Decoder::new(&sim, &store, 4, IdWidth::Bits32).unwrap());
        let mut token = || {
            if let Some(decoder) = &mut decoder {
                return drop(decoder.token(&[&[28, 29, 30, 31], &[28, 29, 30, 31]]).unwrap());
            }
            for layer in hot.chunks(4) {
                match way {
                    "lease" => engine.compute(&store.lease(layer, &engine.timeline).unwrap()),
                    "prefetch" => {
                        store.prefetch(layer).and_then(|()| engine.layer(&store, layer)).unwrap()
                    }
                    _ => engine.layer(&store, layer).unwrap(),
                }
            }
            engine.finish();
            store.end_token().unwrap();
        };
        token();
        assert_eq!(from_file(&store), 8, "{way}");
        for _ in 0..4 {
            token();
            store.settle().unwrap();
        }
        let (before, reads) = (from_file(&store), source.reads.load(Relaxed));
        (0..20).for_each(|_| token());
        assert_eq!((from_file(&store), source.reads.load(Relaxed)), (before, reads), "{way}");
        assert!(store.report().tiers.pinned.experts >= 28, "{way}: only an eighth is kept empty");
        engine.verify(&store, &source.ids());
        drop((decoder, store, engine));
        assert_clean(&sim);
    }
}

#[test]
fn a_miss_that_stays_in_ram_is_read_once_and_counts_as_from_the_file() {
    let source = Source::uniform(2, 32, SIZE);
    let (_sim, store) = half_in_ram(source.clone(), |_| {});
    decode(&store, &[id(0, 20)], 1);
    let (reads, before) = (source.reads.load(Relaxed), from_file(&store));
    store.prefetch(&[id(0, 21)]).unwrap();
    decode(&store, &[id(0, 21)], 1);
    assert_eq!(tier(&store, id(0, 21)), Tier::Pinned);
    assert_eq!((source.reads.load(Relaxed) - reads, from_file(&store) - before), (1, 1));
}

#[test]
fn a_prompt_and_a_fixed_cache_leave_ram_as_it_is() {
    for is_fixed in [false, true] {
        let source = Source::uniform(2, 32, SIZE);
        let (sim, store) =
            half_in_ram(source.clone(), |it| it.swaps.per_round = usize::from(!is_fixed));
        if is_fixed {
            decode(&store, &block(0..2, 28..32), 10);
        } else {
            store.begin_batch().unwrap();
            Engine::new(&sim).verify(&store, &source.ids());
            store.end_token().unwrap();
        }
        store.settle().unwrap();
        assert!(block(0..2, 0..16).into_iter().all(|id| tier(&store, id) == Tier::Pinned));
    }
}

#[test]
fn a_read_that_fails_keeps_nothing_and_loses_no_cell() {
    let source = Source::new(&vec![vec![5000, 3000]; 2], 32);
    let (sim, store) = half_in_ram(source.clone(), |_| {});
    let engine = Engine::new(&sim);
    for expert in 16..32 {
        decode(&store, &[id(1, expert)], 1);
        source.fail_nth_read(1);
        assert!(matches!(engine.layer(&store, &[id(0, expert)]), Err(Error::Read { .. })));
        assert_eq!(tier(&store, id(0, expert)), Tier::File);
    }
    assert!(store.report().tiers.pinned.experts >= 28);
    engine.verify(&store, &source.ids());
}

#[test]
fn nobody_waits_for_the_device_to_fill_a_landing_cell_but_a_loan_of_its_slot() {
    let source = Source::uniform(2, 32, SIZE);
    let (sim, store) = half_in_ram(source.clone(), |it| it.vram_budget = Some(SIZE as u64));
    let (engine, wanted) = (Engine::new(&sim), [id(0, 30), id(1, 30)]);
    decode(&store, &[id(0, 28), id(1, 28)], 1);
    store.settle().unwrap();
    engine.layer(&store, &wanted).unwrap();
    let waits = sim.calls_of(Call::Wait);
    store.prefetch(&wanted).unwrap();
    engine.layer(&store, &wanted).unwrap();
    assert_eq!(sim.calls_of(Call::Wait), waits);

    let loan = store.lend(1, &engine.timeline).unwrap();
    scribble(&engine, &loan);
    engine.finish();
    loan.give_back().unwrap();
    engine.verify(&store, &source.ids());
}

#[test]
fn padding_stays_zero_between_parts_that_are_neighbours_in_the_file() {
    let (folder, sizes) = (tempfile::tempdir().unwrap(), [153_600, 70_001, 4096, 512]);
    let name = |expert, part| format!("model.layers.0.mlp.experts.{expert}.w{part}.weight");
    let parts = (0..4).flat_map(|expert| (0..4).map(move |part| (expert, part)));
    let parts =
        Vec::from_iter(parts.map(|(at, n)| (name(at, n), part_bytes(id(0, at), n, sizes[n]))));
    let views = parts
        .iter()
        .map(|(name, it)| (name, TensorView::new(Dtype::U8, vec![it.len()], it).unwrap()));
    let path = folder.path().join("model.safetensors");
    safetensors::serialize_to_file(views, None, &path).unwrap();

    for (route, ram_budget) in [(None, Some(0)), (Some(Route::InPlace), None)] {
        let (sim, mut config) = (sim(SIZE), cache_of(0));
        (config.route, config.ram_budget, config.resolve) = (route, ram_budget, true);
        let store =
            Store::load(sim.clone(), Arc::new(Model::open(&path).unwrap()), &config).unwrap();
        Engine::new(&sim).verify(&store, &block(0..1, 0..4));
        Decoder::new(&sim, &store, 4, IdWidth::Bits32).unwrap().token(&[&[3, 0, 1, 2]]).unwrap();
    }
}

/// A disk that answers no read until it is opened, or has so many in flight.
struct Gate {
    source: Arc<Source>,
    /// The reads that it has seen since it was closed, and the number that opens it.
    state: Mutex<(usize, usize)>,
    changed: Condvar,
}

impl Gate {
    fn new(source: Arc<Source>) -> Arc<Self> {
        Arc::new(Self { source, state: Mutex::default(), changed: Condvar::new() })
    }

    fn open_at(&self, reads: usize) {
        *self.state.lock() = (0, reads);
        self.changed.notify_all();
    }
}

impl ExpertSource for Gate {
    fn catalog(&self) -> &Catalog {
        self.source.catalog()
    }

    fn read(&self, id: ExpertId, part: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let mut state = self.state.lock();
        state.0 += 1;
        self.changed.notify_all();
        let waited =
            self.changed.wait_while_for(&mut state, |it| it.0 < it.1, Duration::from_secs(30));
        drop(state);
        if waited.timed_out() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.source.read(id, part, offset, into)
    }
}

#[test]
fn a_layers_misses_are_in_flight_together_on_any_number_of_cores() {
    let gate = Gate::new(Source::new(&vec![vec![5000, 3000]; 2], 32));
    let (sim, store) = half_in_ram(gate.clone(), |config| config.threads = None);
    gate.open_at(4);
    let engine = Engine::new(&sim);
    engine.layer(&store, &block(0..1, 28..32)).unwrap();
    assert_eq!(engine.finish(), 4);
}

#[test]
fn a_prefetch_waits_for_no_read_and_its_fetch_repeats_none() {
    let source = Source::uniform(2, 32, SIZE);
    let gate = Gate::new(source.clone());
    let (sim, store) = half_in_ram(gate.clone(), |_| {});
    let (engine, on_file, reads) =
        (Engine::new(&sim), block(0..1, 28..31), source.reads.load(Relaxed));
    gate.open_at(usize::MAX);
    store.prefetch(&on_file).unwrap();
    // Neither the same again, nor more than the ring has room for, nor an expert in RAM waits.
    store.prefetch(&on_file).unwrap();
    store.prefetch(&block(1..2, 28..32)).unwrap();
    engine.layer(&store, &[id(0, 0)]).unwrap();
    store.end_token().unwrap();
    assert_eq!(source.reads.load(Relaxed), reads);

    gate.open_at(0);
    engine.layer(&store, &on_file).unwrap();
    assert_eq!((engine.finish(), store.stats().uploaded_bytes), (4, 4 * SIZE as u64));
    // A fetch that needs the slots of a prefetch waits for them, and is not refused.
    store.prefetch(&block(0..1, 20..24)).unwrap();
    engine.layer(&store, &block(1..2, 20..24)).unwrap();
    store.prefetch(&block(0..1, 24..28)).unwrap();
    engine.finish();
    drop((store, engine));
    assert_clean(&sim);
}

#[test]
fn a_lone_miss_is_shared_among_threads_and_many_are_read_in_long_pieces() {
    const LARGE: usize = 2000 * KIB;
    for (misses, reads_of_each) in [(1, 8), (8, 2)] {
        let source = Source::uniform(1, 8, LARGE);
        let (sim, mut config) = (sim(LARGE), cache_of(0));
        (config.ram_budget, config.resolve) = (Some(0), true);
        config.ring_slots = 8.try_into().ok();
        let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
        let mut decoder = Decoder::new(&sim, &store, 8, IdWidth::Bits32).unwrap();
        let before = source.reads.load(Relaxed);
        decoder.token(&[&[0, 1, 2, 3, 4, 5, 6, 7][..misses]]).unwrap();
        assert_eq!(source.reads.load(Relaxed) - before, misses as u64 * reads_of_each);
    }
}
