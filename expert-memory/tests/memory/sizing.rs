//! How much VRAM the cache takes.

use std::{ops::ControlFlow, sync::Arc};

use expert_memory::{
    Store, WarningKind,
    hal::{Backend, DeviceBuffer, DeviceInfo, DeviceKind},
};
use hostpin_backends::{host::Host, machine::Machine, sim::Sim};

use crate::support::*;

const RESERVE: u64 = 700 << 20;

#[track_caller]
fn assert_ends_just_above_the_reserve(backend: &dyn Backend, store: &Store) {
    let free = backend.free_vram().unwrap().usable_bytes();
    assert_eq!(store.report().vram.unwrap().free_after_bytes, free);
    assert!((RESERVE..=RESERVE + (64 << 20)).contains(&free), "{} MiB", free >> 20);
}

#[test]
fn a_card_shared_under_wddm_is_sized_by_the_whole_card_and_by_measuring() {
    // The reported card at a sixteenth of its size, which its overhead of 1.5% would hide in.
    let card = "format = 1\n[vram]\ntotal = '2000 MiB'\nused = '100 MiB'\nused_unseen = '400 MiB'\n\
                lazy = true\noverhead_percent = 20";
    let backend = Machine::parse("card", card).unwrap().lay_over(sim(32 * MIB));
    let store = Store::load(backend.clone(), Source::hollow(&[MIB; 8], 128), &config()).unwrap();
    let vram = store.report().vram.unwrap();
    assert_eq!((vram.runtime_free_bytes >> 20, vram.card_free_bytes), (1900, Some(1500 << 20)));
    assert!(vram.shrunk_bytes > 0);
    assert_ends_just_above_the_reserve(&*backend, &store);
}

#[test]
fn vram_that_goes_while_pinning_is_given_back_and_its_experts_are_kept() {
    let (sim, source) = (Sim::with_vram(RESERVE + (34 << 20)), Source::uniform(4, 16, 64 * KIB));
    let backend: Arc<dyn Backend> = sim.clone();
    let (mut config, mut other_program) = (config(), None);
    config.ring_slots = 4.try_into().ok();
    let store = Store::load_with_progress(backend.clone(), source.clone(), &config, |_| {
        other_program.get_or_insert_with(|| DeviceBuffer::allocate(&backend, 33 * MIB).unwrap());
        ControlFlow::Continue(())
    });
    let store = store.unwrap();
    assert_ends_just_above_the_reserve(&*backend, &store);
    let report = store.report();
    assert_eq!(
        (report.vram.unwrap().shrunk_bytes, report.tiers.pinned.experts),
        (28 * 64 * KIB as u64, 64)
    );
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn a_cache_that_shrinks_after_pinning_still_has_its_lendable_experts_in_ram() {
    let sim = Sim::with_vram(RESERVE + (100 << 20));
    sim.set_available_ram(1 << 40);
    let backend: Arc<dyn Backend> = sim;
    let (mut config, mut other_program) = (config(), None);
    (config.ring_slots, config.lendable_bytes) = (4.try_into().ok(), 8 << 20);
    let source = Source::hollow(&[MIB; 4], 20);
    let store = Store::load_with_progress(backend.clone(), source, &config, |_| {
        other_program.get_or_insert_with(|| DeviceBuffer::allocate(&backend, 33 * MIB).unwrap());
        ControlFlow::Continue(())
    });
    let report = store.unwrap().report();
    assert_eq!((report.tiers.vram.experts, report.ram.duplicate_bytes), (31, 8 << 20));
    assert_eq!(report.warnings, []);
}

#[test]
fn a_limit_on_one_allocation_cuts_the_cache_into_segments() {
    let mut info = DeviceInfo::new("sim", "card", DeviceKind::Discrete, 8 << 30);
    info.max_allocation_bytes = 100 << 10;
    let (sim, source) = (Sim::with_info(info), Source::uniform(4, 8, 32 * KIB));
    let store = Store::load(sim.clone(), source.clone(), &cache_of(512 * KIB)).unwrap();
    assert_eq!((store.report().vram.unwrap().segments, store.report().tiers.vram.experts), (6, 16));
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn a_budget_beyond_the_card_is_cut_with_a_warning() {
    let sim = Sim::with_vram(RESERVE + (200 << 20));
    let store = Store::load(sim.clone(), Source::hollow(&[MIB; 4], 64), &cache_of(GIB)).unwrap();
    assert_ends_just_above_the_reserve(&*sim, &store);
    assert_eq!(kinds(&store.report()), [WarningKind::VramShort]);
}

#[test]
fn a_budget_that_holds_no_expert_is_a_warning_unless_it_is_zero() {
    let warnings = |bytes| {
        let store = Store::load(sim(MIB), Source::uniform(2, 4, 4 * KIB), &cache_of(bytes));
        store.unwrap().report().warnings
    };
    assert_eq!(
        warnings(14)[0].message,
        "The cache is empty, because a budget of 14 B holds no expert."
    );
    assert_eq!((warnings(0), warnings(4 * KIB)), (vec![], vec![]));
}

#[test]
fn a_card_with_less_than_the_reserve_still_serves_every_expert() {
    let (sim, source) = (Sim::with_vram(MIB as u64), Source::uniform(2, 4, 4 * KIB));
    let store = Store::load(sim.clone(), source.clone(), &config()).unwrap();
    assert_eq!(
        (store.report().tiers.vram.experts, kinds(&store.report())),
        (0, vec![WarningKind::VramShort])
    );
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn an_integrated_gpu_has_one_budget_taken_from_ram_and_holds_nothing_twice() {
    let sim = Sim::with_info(DeviceInfo::new("sim", "apu", DeviceKind::Integrated, 80 << 30));
    sim.set_available_ram(64 << 20);
    let mut config = config();
    (config.vram_reserve, config.lendable_bytes) = (8 << 20, 16 << 20);
    config.ring_slots = 8.try_into().ok();
    for (vram_budget, tiers) in [(None, (40, 0, 88)), (Some(10 << 20), (10, 30, 88))] {
        config.vram_budget = vram_budget;
        let report =
            Store::load(sim.clone(), Source::hollow(&[MIB; 4], 32), &config).unwrap().report();
        assert_eq!(
            (report.tiers.vram.experts, report.tiers.pinned.experts, report.tiers.file.experts),
            tiers
        );
        assert_eq!(report.ram.duplicate_bytes, 0);
    }
}

#[test]
fn the_host_backend_caches_a_quarter() {
    let store = Store::load(Host::new(), Source::uniform(4, 8, 4 * KIB), &config()).unwrap();
    assert_eq!((store.report().tiers.vram.experts, store.report().warnings), (8, vec![]));
}

#[test]
fn the_ram_held_is_the_complement_and_what_the_report_lists() {
    let (sim, mut config) = (sim(32 * KIB), cache_of(20 * 16 * KIB));
    config.lendable_bytes = 5 * 16 * KIB as u64;
    let store = Store::load(sim.clone(), Source::uniform(4, 16, 16 * KIB), &config).unwrap();
    let ram = store.report().ram;
    let parts = [ram.complement_bytes, ram.duplicate_bytes, ram.spare_bytes, ram.staging_bytes];
    assert_eq!(parts, [44, 5, 8, 8].map(|cells| cells * 16 * KIB as u64));
    assert_eq!(sim.live().pinned_bytes() as u64, parts.iter().sum::<u64>());
}
