//! Models with many sizes of expert, whose banks share one ring.

use std::sync::Arc;

use expert_memory::{BankLayout, Busy, Config, Error, IdWidth, Store, WarningKind, hal};
use hostpin_backends::sim::{Call, Sim};

use crate::{banks::verify_by_slot, loans::scribble, steps::decoder::Decoder, support::*};

const BANKS: [Layout; 3] = [Layout::MappedBanks, Layout::PlainBanks, Layout::Arrays];

/// The three parts of each of `layers`, in `classes` sizes around `bytes` that are 2% apart.
fn sizes(layers: usize, classes: usize, bytes: usize) -> Vec<Vec<usize>> {
    let parts = |layer: usize| {
        let steps = (layer % classes) as i32 - classes as i32 / 2;
        let size = (bytes as f64 * 1.02_f64.powi(steps)) as usize;
        // The classes differ in the ratio of their parts too.
        let first = size / (3 + layer % classes % 2);
        vec![first, size / 3, size - first - size / 3]
    };
    (0..layers).map(parts).collect()
}

/// 60 layers of 256 experts of about 9 MB on a card of 12 GiB.
fn load_large(classes: usize, change: impl FnOnce(&Sim, &mut Config)) -> Store {
    let (sim, mut config) = (Sim::with_vram(12 << 30), config());
    (config.ram_budget, config.swaps.per_round) = (Some(0), 0);
    change(&sim, &mut config);
    Store::load(sim, Source::build(&sizes(60, classes, 9_000_000), 256, true), &config).unwrap()
}

fn vram_warnings(store: &Store) -> Vec<String> {
    let warnings = store.report().warnings.into_iter();
    warnings.filter(|it| it.kind == WarningKind::VramShort).map(|it| it.message).collect()
}

#[test]
fn banks_keep_nearly_all_of_the_cache_however_many_sizes_of_expert_there_are() {
    for classes in [12, 60] {
        let without_banks = load_large(classes, |_, _| {}).report().tiers.vram.bytes;
        for layout in BANKS {
            let store = load_large(classes, |sim, config| layout.apply(sim, config));
            let report = store.report();
            let share = report.tiers.vram.bytes as f64 / without_banks as f64;
            println!("{classes} classes, {layout:?}: {share:.3}");
            assert!(share >= 0.94, "{classes} classes, {layout:?}: {share}");
            assert_eq!((report.vram.unwrap().ring_slots, vram_warnings(&store)), (16, vec![]));
        }
    }
}

#[test]
fn a_cache_that_is_much_smaller_than_the_free_vram_says_why() {
    // Plain banks of several arrays cannot share a ring, so theirs are short.
    let store = load_large(60, |sim, config| {
        sim.set_mapping(false);
        config.bank_layout = BankLayout::ByPart;
    });
    assert_eq!(store.report().vram.unwrap().ring_slots, 8);
    assert!(vram_warnings(&store)[0].ends_with("keep room for uncached experts in 60 banks."));

    let store = load_large(1, |_, config| config.stride_multiple = 7_000_000);
    assert!(vram_warnings(&store)[0].ends_with("pad the experts to their slots."));
    let store = load_large(1, |_, config| config.ring_slots = 256.try_into().ok());
    assert!(vram_warnings(&store)[0].ends_with("keep room for 256 uncached experts at a time."));
}

/// Twelve sizes of 8 experts, of which 24 are cached, and a ring of four slots.
fn load_small(layout: Layout, change: impl FnOnce(&mut Config)) -> (Arc<Sim>, Store) {
    let (sim, mut config) = (sim(KIB), cache_of(24 * 60_000));
    layout.apply(&sim, &mut config);
    (config.resolve, config.ring_slots, config.swaps.half_life) = (true, 4.try_into().ok(), 1.0);
    change(&mut config);
    let store = Store::load(sim.clone(), Source::new(&sizes(12, 12, 60_000), 8), &config).unwrap();
    assert!(store.report().vram.unwrap().ring_bytes < 4 * 3 * 60_000, "the ring is not shared");
    (sim, store)
}

#[test]
fn misses_of_every_size_take_turns_in_one_ring_and_none_is_overwritten_early() {
    for (layout, ram_budget) in BANKS.into_iter().flat_map(|it| [(it, None), (it, Some(2 << 20))]) {
        let (sim, store) = load_small(layout, |config| config.ram_budget = ram_budget);
        let (engine, mut rng) = (Engine::new(&sim), fastrand::Rng::with_seed(1));
        for slots in [24, 10, 40] {
            store.resize(slots * 60_000).unwrap();
            verify_by_slot(&sim, &store);
            let mut decoder = Decoder::new(&sim, &store, 3, IdWidth::Bits32).unwrap();
            for _ in 0..6 {
                let mut any = || id(rng.u32(..12), rng.u32(..8));
                // The kernels of these leases are still pending during the step.
                for _ in 0..8 {
                    let (held, next) = (store.fetch(&[any()], &engine.timeline).unwrap(), any());
                    store.prefetch(&[next]).unwrap();
                    engine.layer(&store, &[any(), next]).unwrap();
                    engine.compute(&held);
                }
                let ids = Vec::from_iter((0..12).map(|_| [(); 3].map(|()| rng.i64(0..8))));
                decoder.token(&Vec::from_iter(ids.iter().map(|ids| &ids[..]))).unwrap();
            }
            scribble(&engine, &store.lend(300_000, &engine.timeline).unwrap());
            store.settle().unwrap();
            assert!(engine.finish() > 100);
        }
        drop(store);
        assert_clean(&sim);
    }
}

#[test]
fn a_lease_on_one_layer_holds_ring_slots_that_other_layers_could_use() {
    for layout in BANKS {
        let (sim, store) = load_small(layout, |config| config.vram_budget = Some(0));
        let engine = Engine::new(&sim);
        let held = store.fetch(&block(0..1, 0..3), &engine.timeline).unwrap();
        let refused = engine.layer(&store, &block(1..2, 0..2));
        assert!(matches!(refused, Err(Error::Busy(Busy::RingLeased))), "{refused:?}");
        drop(held);
        engine.layer(&store, &block(1..2, 0..4)).unwrap();
        assert_eq!(engine.finish(), 4 * if layout == Layout::Arrays { 3 } else { 1 });
    }
}

#[test]
fn every_slot_of_a_bank_can_be_read_whatever_the_size_of_the_cache() {
    for layout in BANKS {
        let (sim, store) = load_small(layout, |_| {});
        for slots in [24, 0, 60, 7] {
            store.resize(slots * 60_000).unwrap();
            for bank in (0..12).map(|layer| store.bank(layer).unwrap()) {
                for part in bank.part_views() {
                    sim.peek(part.address, (bank.slots() - 1) * part.stride + part.bytes).unwrap();
                }
            }
        }
        drop(store);
        assert_clean(&sim);
    }
}

#[test]
fn banks_that_were_loaded_small_grow_past_the_largest_allocation() {
    let mut info = hal::DeviceInfo::new("sim", "card", hal::DeviceKind::Discrete, 16 << 30);
    info.max_allocation_bytes = (4 << 30) - (32 << 20);
    let (sim, mut config) = (Sim::with_info(info), cache_of(GIB));
    sim.set_mapping(false);
    sim.set_available_ram(1 << 40);
    (config.banks, config.ram_budget, config.swaps.per_round) = (true, Some(0), 0);
    let sizes = Vec::from_iter((0..48).map(|layer| 2_500_000 + layer % 6 * 100_000));
    let store = Store::load(sim, Source::hollow(&sizes, 128), &config).unwrap();
    assert_eq!(store.resize(5 << 30).unwrap().div_ceil(4 << 20), 5 << 8);
}

#[test]
fn empty_slots_that_the_driver_leaves_without_memory_are_a_warning() {
    for is_refused_late in [false, true] {
        let (sim, mut config) = (sim(KIB), cache_of(4 * 60_000));
        config.banks = true;
        if !is_refused_late {
            sim.fail_all(Call::SharePages, || hal::Error::Unsupported("sharing"));
        }
        let source = Source::uniform(2, 64, 60_000);
        let refuse = |_| {
            sim.fail_all(Call::SharePages, refusal);
            std::ops::ControlFlow::Continue(())
        };
        let store =
            Store::load_with_progress(sim.clone(), source.clone(), &config, refuse).unwrap();
        assert!(store.report().warnings[0].message.contains("a bank's empty slots"));
        Engine::new(&sim).verify(&store, &source.ids());
    }
}
