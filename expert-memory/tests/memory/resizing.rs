//! A cache that changes size while it serves.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use expert_memory::{
    Busy, Config, Error, Store, Tier, WarningKind,
    hal::{Backend, DeviceBuffer, DeviceInfo, DeviceKind, HostTimeline},
};
use hostpin_backends::sim::{Call, Sim};

use crate::{banks::verify_by_slot, support::*};

const EXPERT: usize = 16 * KIB;
const RESERVE: u64 = 700 << 20;

/// Four layers of 16 experts, half of them cached, and a ring of four.
fn half_cached(layout: Layout, change: fn(&mut Config)) -> (Arc<Sim>, Arc<Source>, Store) {
    let (sim, source, mut config) =
        (sim(EXPERT), Source::uniform(4, 16, EXPERT), cache_of(32 * EXPERT));
    layout.apply(&sim, &mut config);
    config.ring_slots = 4.try_into().ok();
    change(&mut config);
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    (sim, source, store)
}

/// The limit is for a test that would otherwise hang, and no measure of speed.
fn eventually(holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(120));
        thread::sleep(Duration::from_millis(10));
    }
}

fn slots(count: usize) -> u64 {
    (count * EXPERT) as u64
}

#[test]
fn a_smaller_cache_keeps_the_hottest_and_gives_the_memory_back_and_a_larger_one_fills() {
    for layout in Layout::ALL {
        let (sim, source, store) = half_cached(layout, |_| ());
        let (reads, hot) = (source.reads.load(Relaxed), block(0..4, 6..8));
        heat(&store, &hot);
        for count in [24, 8, 48, 0, 64, 20] {
            assert_eq!(store.resize(slots(count) + 100).unwrap(), slots(count), "{layout:?}");
            let report = store.report();
            // The filler of mapped banks is one page, which is as large as a slot here.
            let filler = usize::from(matches!(layout, Layout::MappedBanks | Layout::Arrays));
            assert_eq!(sim.live().device_bytes(), slots(4 + count + filler));
            assert_eq!(
                (report.tiers.vram.experts, report.tiers.pinned.experts),
                (count, 64 - count)
            );
            assert_eq!((report.vram.unwrap().cache_bytes, report.warnings), (slots(count), vec![]));
            assert!(count == 0 || hot.iter().all(|&id| tier(&store, id) == Tier::Vram));
            let ram = report.ram;
            assert_eq!(
                sim.live().pinned_bytes() as u64,
                ram.complement_bytes + ram.spare_bytes + ram.staging_bytes
            );
        }
        assert_eq!(source.reads.load(Relaxed), reads);
        Engine::new(&sim).verify(&store, &source.ids());
        assert_eq!(decode(&store, &block(0..4, 12..15), 20), 1.0);
        drop(store);
        assert_clean(&sim);
    }
}

#[test]
fn the_hottest_are_kept_even_if_they_lay_in_the_part_that_went() {
    let (sim, source) = (sim(32 * MIB), Source::hollow(&[8 * MIB; 4], 16));
    let store = Store::load(sim.clone(), source, &cache_of(256 * MIB)).unwrap();
    let hot = block(0..4, 6..8);
    store.lease(&hot, &HostTimeline::shared()).unwrap();
    let first_segment = sim.live().device[1].clone();
    assert_eq!(store.resize(64 << 20).unwrap(), 64 << 20);
    assert!(hot.iter().all(|&id| tier(&store, id) == Tier::Vram));
    assert_eq!(sim.live().device[1..], [first_segment]);
}

#[test]
fn a_mapped_bank_stays_where_it_is() {
    let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let bank = store.bank(0).unwrap();
    for count in [5, 64, 33] {
        assert_eq!(store.resize(slots(count)).unwrap(), slots(count));
        let now = store.bank(0).unwrap();
        assert_eq!((now.address(), now.slots()), (bank.address(), 68));
        verify_by_slot(&sim, &store);
    }
}

#[test]
fn a_plain_bank_moves_only_while_nobody_has_a_handle_on_it() {
    let (sim, _, store) = half_cached(Layout::PlainBanks, |_| ());
    let bank = store.bank(0).unwrap();
    assert!(matches!(store.resize(slots(8)), Err(Error::Busy(Busy::BankInUse))));
    assert_eq!(store.resize(slots(40)).unwrap(), slots(32));
    assert_eq!((store.bank(0).unwrap().address(), bank.slots()), (bank.address(), 36));
    drop(bank);
    assert_eq!(store.resize(slots(8)).unwrap(), slots(8));
    assert_eq!(store.bank(0).unwrap().slots(), 12);
    verify_by_slot(&sim, &store);
}

#[test]
fn shrinking_waits_for_kernels_and_leaves_a_live_lease_its_slot() {
    for layout in Layout::ALL {
        let (sim, source, store) = half_cached(layout, |_| ());
        let engine = Engine::new(&sim);
        let lease = store.fetch(&[id(0, 0)], &engine.timeline).unwrap();
        assert!(matches!(store.resize(0), Err(Error::Busy(Busy::SlotsLeased | Busy::BankInUse))));
        engine.compute(&lease);
        drop(lease);
        assert_eq!(store.resize(0).unwrap(), 0);
        assert_eq!((engine.finish(), sim.violations().len()), (1, 0));
        engine.verify(&store, &source.ids());
    }
}

#[test]
fn a_long_lease_keeps_only_its_own_segment() {
    let source = Source::hollow(&[8 * MIB; 4], 16);
    let store = Store::load(sim(32 * MIB), source, &cache_of(256 * MIB)).unwrap();
    let _in_the_last_segment = store.fetch(&[id(3, 7)], &HostTimeline::shared()).unwrap();
    assert_eq!(store.resize(64 << 20).unwrap(), 64 << 20);
}

#[test]
fn what_ram_has_no_room_for_goes_to_the_file_with_a_warning() {
    let (sim, source, store) = half_cached(Layout::Segments, |it| it.ram_budget = Some(slots(40)));
    let hot = block(0..4, 7..8);
    heat(&store, &hot);
    store.resize(slots(8)).unwrap();
    let report = store.report();
    assert_eq!((report.tiers.vram.experts, report.tiers.pinned.experts), (8, 40));
    assert_eq!(kinds(&report), [WarningKind::OnFile]);
    assert!(hot.iter().all(|&id| tier(&store, id) == Tier::Vram));
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn what_the_driver_no_longer_pins_goes_to_other_ram_with_a_warning() {
    let (sim, source, store) = half_cached(Layout::Segments, |_| ());
    limit_pins(&sim, 0);
    store.resize(slots(8)).unwrap();
    let report = store.report();
    assert_eq!((report.tiers.pageable.experts, report.tiers.file.experts), (24, 0));
    assert_eq!(kinds(&report), [WarningKind::PinRefused]);
    assert_eq!(decode(&store, &block(0..4, 3..4), 10), 1.0);
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn the_lendable_part_is_one_range_at_every_size() {
    let (_, _, store) = half_cached(Layout::Segments, |it| it.lendable_bytes = slots(8));
    for count in [16, 4, 40] {
        store.resize(slots(count)).unwrap();
        let loan = store.lend(slots(count.min(8)), &HostTimeline::shared()).unwrap();
        assert_eq!((loan.ranges().len(), store.report().tiers.file.experts), (1, 0));
    }
}

#[test]
fn growing_stops_at_the_reserve() {
    let sim = Sim::with_vram(RESERVE + (100 << 20));
    let mut config = cache_of(16 * MIB);
    config.ring_slots = 4.try_into().ok();
    let store = Store::load(sim, Source::hollow(&[MIB; 4], 32), &config).unwrap();
    assert_eq!(store.resize(u64::MAX).unwrap(), 64 << 20);
}

#[test]
fn the_cache_follows_another_program_down_and_up_and_its_thread_ends_with_the_store() {
    let sim = Sim::with_vram(RESERVE + (292 << 20));
    sim.set_available_ram(1 << 40);
    let backend: Arc<dyn Backend> = sim.clone();
    let mut config = config();
    (config.follow_free_vram, config.ring_slots) = (true, 4.try_into().ok());
    let store = Store::load(backend.clone(), Source::hollow(&[MIB; 4], 128), &config).unwrap();
    let cached = || store.report().tiers.vram.experts;
    assert_eq!(cached(), 256);

    let other_program = DeviceBuffer::allocate(&backend, 200 * MIB).unwrap();
    eventually(|| kinds(&store.report()) == [WarningKind::VramShort]);
    assert!(backend.free_vram().unwrap().usable_bytes() >= RESERVE);
    assert_eq!(cached(), 56);
    drop(other_program);
    eventually(|| cached() == 256);
    drop(store);
    assert_clean(&sim);
}

#[test]
fn a_cache_that_cannot_follow_free_vram_says_so() {
    let (_, _, store) = half_cached(Layout::PlainBanks, |it| it.follow_free_vram = true);
    assert!(store.report().warnings[0].message.ends_with("cannot resize it without moving it."));
}

#[test]
fn a_long_lease_that_keeps_the_reserve_short_is_a_warning_and_its_neighbours_still_hit() {
    let sim = Sim::with_vram(RESERVE + (100 << 20));
    sim.set_available_ram(1 << 40);
    let (backend, mut config): (Arc<dyn Backend>, _) = (sim, config());
    (config.follow_free_vram, config.ring_slots) = (true, 4.try_into().ok());
    let store = Store::load(backend.clone(), Source::hollow(&[MIB; 4], 64), &config).unwrap();
    let lease = store.fetch(&[id(0, 0)], &HostTimeline::shared()).unwrap();
    let _other_program = DeviceBuffer::allocate(&backend, 40 * MIB).unwrap();
    eventually(|| store.report().warnings.iter().any(|it| it.message.ends_with("cannot shrink.")));
    for _ in 0..50 {
        assert_eq!(store.report().tiers.vram.experts, 64);
        thread::sleep(Duration::from_millis(10));
    }
    drop(lease);
    eventually(|| backend.free_vram().unwrap().usable_bytes() >= RESERVE);
}

#[test]
fn vram_that_the_driver_does_not_give_back_is_a_warning_and_costs_no_expert_its_ram() {
    for layout in [Layout::Segments, Layout::PlainBanks] {
        let (sim, source, store) = half_cached(layout, |_| ());
        sim.fail_all(Call::AllocateDevice, refusal);
        assert_eq!(store.resize(slots(24)).unwrap(), 0);
        let report = store.report();
        assert_eq!((report.tiers.file.experts, kinds(&report)), (0, vec![WarningKind::VramShort]));
        let served = store.fetch(&[id(0, 0)], &HostTimeline::shared()).map(drop);
        assert_eq!(matches!(served, Err(Error::Busy(_))), layout == Layout::PlainBanks);
        sim.heal();
        Engine::new(&sim).verify(&store, &source.ids());
        assert_eq!(store.resize(slots(24)).unwrap(), slots(24));
    }
}

#[test]
fn even_a_few_experts_that_go_to_the_file_are_a_warning() {
    let (_, _, store) = half_cached(Layout::Segments, |it| it.ram_budget = Some(slots(32)));
    store.resize(slots(28)).unwrap();
    assert!(store.report().warnings[0].message.starts_with("4 experts are now read from disk"));
}

#[test]
fn a_store_that_must_be_pinned_does_not_shrink_into_other_memory() {
    let (sim, _, store) = half_cached(Layout::Segments, |it| it.require_pinned = true);
    let (before, live) = (store.report(), sim.live());
    limit_pins(&sim, live.pinned_bytes() + 4 * EXPERT);
    assert!(matches!(store.resize(slots(8)), Err(Error::NotPinned(_))));
    assert_eq!(
        (store.report().tiers, store.report().ram, sim.live()),
        (before.tiers, before.ram, live)
    );
}

#[test]
fn on_an_integrated_gpu_the_cache_and_ram_still_share_one_budget() {
    for (asked, cached) in [(8, 8), (64, 36)] {
        let sim = Sim::with_info(DeviceInfo::new("sim", "apu", DeviceKind::Integrated, 80 << 30));
        sim.set_available_ram(1 << 40);
        let mut config = cache_of(32 * EXPERT);
        config.ram_budget = Some(slots(68));
        let store = Store::load(sim, Source::uniform(4, 16, EXPERT), &config).unwrap();
        assert_eq!(store.resize(slots(asked)).unwrap(), slots(cached));
        let report = store.report();
        assert!(slots(cached) + report.ram.complement_bytes <= slots(68));
        assert_eq!(report.tiers.file.experts, 0);
    }
}

#[test]
fn other_threads_get_the_right_bytes_while_the_cache_changes_size() {
    for layout in Layout::ALL {
        let (sim, source, store) = half_cached(layout, |_| ());
        let is_done = AtomicBool::new(false);
        let fetch = |seed| {
            let (engine, mut rng) = (Engine::new(&sim), fastrand::Rng::with_seed(seed));
            while !is_done.load(Relaxed) {
                let ids = [source.ids()[rng.usize(..64)]];
                (0..3).for_each(|_| engine.layer(&store, &ids).unwrap());
                engine.finish();
            }
        };
        let outcomes = thread::scope(|scope| {
            (0..3).for_each(|seed| _ = scope.spawn(move || fetch(seed)));
            let outcomes: Vec<_> =
                (0..100).map(|turn| store.resize(slots(turn * 7 % 40))).collect();
            is_done.store(true, Relaxed);
            outcomes
        });
        assert!(outcomes.iter().all(|it| matches!(it, Ok(_) | Err(Error::Busy(_)))));
        assert!(outcomes.iter().any(Result::is_ok));
        drop(store);
        assert_clean(&sim);
    }
}

#[test]
fn a_lease_that_keeps_one_class_too_large_is_not_blamed_on_another_program() {
    for seed in 0..20 {
        let sim = sim(KIB);
        let source = Source::new(&[vec![64 * KIB], vec![40 * KIB]], 32);
        let (mut config, mut rng) = (cache_of(2 * MIB), fastrand::Rng::with_seed(seed));
        Layout::ALL[seed as usize % 2].apply(&sim, &mut config);
        let store = Store::load(sim.clone(), source, &config).unwrap();
        let lease = store.fetch(&[id(rng.u32(..2), 0)], &Engine::new(&sim).timeline).unwrap();
        let resized = store.resize(rng.u64(1 << 20..2 << 20));
        assert!(matches!(resized, Ok(_) | Err(Error::Busy(Busy::SlotsLeased))), "{resized:?}");
        assert_eq!(store.report().warnings, [], "seed {seed}");
        drop(lease);
    }
}
