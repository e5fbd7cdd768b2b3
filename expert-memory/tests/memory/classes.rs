//! Experts of several sizes.

use std::{ops::ControlFlow, sync::Arc};

use expert_memory::{
    Config, Profile, Store, WarningKind,
    hal::{Backend, DeviceBuffer},
};
use hostpin_backends::sim::{Call, Sim};

use crate::support::*;

#[test]
fn sizes_that_are_nearly_equal_share_their_slots() {
    let layers: Vec<_> = (0..4).map(|layer| vec![64 * KIB + 256 * layer]).collect();
    let (sim, source) = (sim(64 * KIB), Source::new(&layers, 16));
    let store = Store::load(sim.clone(), source.clone(), &cache_of(8 * 65 * KIB)).unwrap();
    // One layer takes all eight slots, with no new allocation.
    let device = sim.live().device;
    assert_eq!(decode(&store, &block(0..1, 8..16), 3), 1.0);
    assert_eq!(sim.live().device, device);
    let engine = Engine::new(&sim);
    engine.compute(&store.lease(&source.ids(), &engine.timeline).unwrap());
    engine.verify(&store, &source.ids());
}

#[test]
fn each_of_many_classes_adapts() {
    for growth in [256, 256 * KIB] {
        let sizes: Vec<_> = (0..24).map(|layer| 6 * MIB + layer * growth).collect();
        let two_each = 2 * (sizes.iter().sum::<usize>() + 24 * 8 * KIB);
        let store =
            Store::load(sim(32 * MIB), Source::hollow(&sizes, 4), &cache_of(two_each)).unwrap();
        assert_eq!(decode(&store, &block(0..24, 3..4), 6), 1.0);
    }
}

#[test]
fn three_classes_of_huge_experts_all_adapt() {
    let source = Source::hollow(&[100 * MIB, 104 * MIB, 108 * MIB], 2);
    let store = Store::load(sim(32 * MIB), source, &cache_of(312 * MIB)).unwrap();
    assert_eq!(decode(&store, &block(0..3, 1..2), 3), 1.0);
}

#[test]
fn vram_follows_use_to_a_class_that_the_profile_gave_no_slot_and_back() {
    for layout in [Layout::Segments, Layout::MappedBanks] {
        let (sim, source) = (sim(8 * KIB), Source::new(&[vec![8 * KIB], vec![12 * KIB]], 32));
        let mut config = cache_of(96 * KIB);
        layout.apply(&sim, &mut config);
        config.profile =
            Profile::from_counts(block(0..1, 0..32).into_iter().map(|id| (id, 1.0))).unwrap();
        let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
        assert_eq!(store.report().tiers.vram.experts, 12);

        assert_eq!(decode(&store, &block(1..2, 20..28), 100), 1.0, "{layout:?}");
        assert_eq!(decode(&store, &block(0..1, 20..32), 200), 1.0, "{layout:?}");
        let report = store.report();
        assert_eq!((report.vram.unwrap().cache_bytes, report.tiers.file.experts), (96 << 10, 0));
        assert_eq!(kinds(&report), [WarningKind::RamGrew]);
        Engine::new(&sim).verify(&store, &source.ids());
    }
}

#[test]
fn a_model_that_just_fitted_adapts_after_the_late_shrink() {
    let sim = Sim::with_vram((700 + 32 + 4 + 64) << 20);
    sim.set_available_ram(1 << 40);
    let backend: Arc<dyn Backend> = sim;
    let (mut config, mut other_program) = (config(), None);
    (config.ring_slots, config.lendable_bytes) = (4.try_into().ok(), 1);
    let store =
        Store::load_with_progress(backend.clone(), Source::hollow(&[MIB; 4], 16), &config, |_| {
            other_program
                .get_or_insert_with(|| DeviceBuffer::allocate(&backend, 33 * MIB).unwrap());
            ControlFlow::Continue(())
        });
    let store = store.unwrap();
    assert_eq!((store.report().tiers.vram.experts, store.report().ram.spare_bytes), (31, 8 << 20));
    assert_eq!(decode(&store, &block(0..4, 14..16), 3), 1.0);
}

/// Two layers of small experts and two of large ones, with 16 of each layer cached.
fn two_sizes(change: fn(&mut Config)) -> (Arc<Sim>, Store) {
    let source = Source::new(&[4, 4, 8, 8].map(|size| vec![size * KIB]), 64);
    let (sim, mut config) = (sim(4 * KIB), cache_of(384 * KIB));
    change(&mut config);
    let store = Store::load(sim.clone(), source, &config).unwrap();
    (sim, store)
}

/// Each token uses four of the first `spans` experts of each layer.
fn route(store: &Store, spans: [u32; 4], tokens: usize) {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..tokens {
        let four = |(layer, span)| [(); 4].map(|()| id(layer, rng.u32(..span)));
        decode(store, &Vec::from_iter((0..).zip(spans).flat_map(four)), 1);
    }
    store.settle().unwrap();
}

#[test]
fn shares_that_are_a_little_off_take_no_ram_and_no_allocation() {
    let (sim, store) = two_sizes(|_| ());
    let live = sim.live();
    route(&store, [24, 24, 14, 14], 300);
    assert_eq!(sim.live(), live);
}

#[test]
fn following_use_puts_no_expert_in_slower_memory_and_says_so_once() {
    let budget: fn(&mut Config) = |config| config.ram_budget = Some(1160 << 10);
    for (change, pins_more) in [(budget, true), (|_| (), false)] {
        let (sim, store) = two_sizes(change);
        let before = store.report().tiers;
        if !pins_more {
            limit_pins(&sim, sim.live().pinned_bytes());
        }
        route(&store, [40, 40, 4, 4], 100);
        let pins = sim.calls_of(Call::Register);
        route(&store, [40, 40, 4, 4], 200);
        assert_eq!((store.report().tiers, sim.calls_of(Call::Register)), (before, pins));
        assert_eq!(kinds(&store.report()), [WarningKind::NoSpares]);
    }
}

#[test]
fn vram_that_is_lost_while_following_use_is_a_warning_and_is_asked_for_again() {
    let (sim, store) = two_sizes(|_| ());
    sim.fail_all(Call::AllocateDevice, refusal);
    route(&store, [40, 40, 4, 4], 100);
    assert_eq!(kinds(&store.report()), [WarningKind::VramShort, WarningKind::RamGrew]);
    sim.heal();
    route(&store, [40, 40, 4, 4], 100);
    let report = store.report();
    assert_eq!((report.vram.unwrap().cache_bytes, report.tiers.file.experts), (384 << 10, 0));
}
