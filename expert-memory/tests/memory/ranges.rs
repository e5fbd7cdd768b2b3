//! Elastic ranges, whose pages come from the cache and return to it.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use expert_memory::{
    Busy, Config, ElasticRange, Error, LayerRequest, Store, Tier, WarningKind,
    hal::{self, Backend, DeviceBuffer, DeviceInfo, DeviceKind, HostTimeline, Queue, RawCopy},
};
use hostpin_backends::sim::{Call, Sim};

use crate::support::*;

/// An expert is as large as a page of the simulator.
const PAGE: usize = 16 * KIB;
const ELASTIC: [Layout; 3] = [Layout::Segments, Layout::MappedBanks, Layout::Arrays];

fn pages(count: usize) -> u64 {
    (count * PAGE) as u64
}

fn part(numbers: Range<usize>) -> [Range<u64>; 1] {
    [numbers].map(|it| pages(it.start)..pages(it.end))
}

/// Four layers of 16 experts, half of them cached, and a ring of four.
fn half_cached(layout: Layout, change: impl Fn(&mut Config)) -> (Arc<Sim>, Arc<Source>, Store) {
    let (sim, source, mut config) = (sim(PAGE), Source::uniform(4, 16, PAGE), cache_of(32 * PAGE));
    layout.apply(&sim, &mut config);
    config.ring_slots = 4.try_into().ok();
    change(&mut config);
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    (sim, source, store)
}

fn reserve(store: &Store, count: usize) -> ElasticRange {
    store.reserve_range(pages(count), 0, &HostTimeline::shared()).unwrap()
}

fn cached(store: &Store) -> usize {
    store.report().vram.unwrap().cache_bytes as usize / PAGE
}

fn fill(sim: &Arc<Sim>, range: &ElasticRange, page: usize, byte: u8) {
    let (queue, mut bytes) = (sim.create_queue().unwrap(), vec![byte; PAGE]);
    let host = std::ptr::NonNull::from(&mut bytes[..]).cast();
    // SAFETY: the bytes outlive the wait.
    unsafe { queue.upload(&[RawCopy::new(host, range.address() + pages(page), PAGE)]) }.unwrap();
    queue.record().unwrap().wait().unwrap();
}

/// The byte that a page is full of, unless it has no memory.
fn byte_of(sim: &Sim, range: &ElasticRange, page: usize) -> Option<u8> {
    let bytes = sim.peek(range.address() + pages(page), PAGE).ok()?;
    assert!(bytes.iter().all(|&byte| byte == bytes[0]));
    Some(bytes[0])
}

/// Another program, which takes all VRAM that is free.
fn hog(sim: &Arc<Sim>) -> DeviceBuffer {
    let backend: Arc<dyn Backend> = sim.clone();
    DeviceBuffer::allocate(&backend, sim.free_vram().unwrap().usable_bytes() as usize).unwrap()
}

#[test]
fn pages_come_from_the_cache_and_return_to_it_and_the_hottest_experts_stay() {
    for layout in ELASTIC {
        let (sim, source, store) = half_cached(layout, |_| ());
        let hot = block(0..4, 6..8);
        heat(&store, &hot);
        let mut range = reserve(&store, 24 - 3);
        let (live, reads) = (sim.live(), source.reads.load(Relaxed));
        assert_eq!((cached(&store), range.committed_bytes()), (32, 0));

        for count in [4, 21, 0, 13, 21, 2] {
            range.commit(part(0..count)).unwrap();
            range.release(part(count..21)).unwrap();
            store.settle().unwrap();
            let report = store.report();
            assert_eq!((report.tiers.vram.experts, report.tiers.file.experts), (32 - count, 0));
            let vram = report.vram.unwrap();
            assert_eq!((vram.range_bytes, vram.committed_bytes), (pages(21), pages(count)));
            assert_eq!(
                (sim.live().device_bytes(), &sim.live().pins),
                (live.device_bytes(), &live.pins)
            );
            assert!(hot.iter().all(|&id| tier(&store, id) == Tier::Vram), "{layout:?} {count}");
            assert_eq!(report.warnings, []);
        }
        assert_eq!(source.reads.load(Relaxed), reads);
        Engine::new(&sim).verify(&store, &source.ids());
        drop(range);
        assert_eq!(cached(&store), 32);
        drop(store);
        assert_clean(&sim);
    }
}

#[test]
fn hot_experts_move_within_the_device_and_do_not_cross_the_link() {
    for layout in ELASTIC {
        let (sim, source) = (sim(32 * MIB), Source::hollow(&[8 * MIB; 4], 16));
        let mut config = cache_of(256 * MIB);
        layout.apply(&sim, &mut config);
        let store = Store::load(sim, source, &config).unwrap();
        let hot = block(0..4, 6..8);
        store.lease(&hot, &HostTimeline::shared()).unwrap();
        let mut range = store.reserve_range(128 << 20, 64 << 20, &HostTimeline::shared()).unwrap();
        range.commit(part(0..8192)).unwrap();
        assert_eq!((store.report().tiers.vram.experts, store.stats().uploaded_bytes), (16, 0));
        assert!(hot.iter().all(|&id| tier(&store, id) == Tier::Vram));
    }
}

#[test]
fn a_commit_takes_every_page_that_it_touches_and_a_release_only_whole_ones() {
    let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let mut range = reserve(&store, 6);
    range.commit([pages(3) - 1..pages(3) + 1, 5..5, pages(5)..pages(6)]).unwrap();
    let bytes = |range: &ElasticRange| Vec::from_iter((0..6).map(|it| byte_of(&sim, range, it)));
    assert_eq!(bytes(&range), [None, None, Some(0), Some(0), None, Some(0)]);
    for page in [2, 3, 5] {
        fill(&sim, &range, page, 7);
    }
    range.release([pages(2) + 1..pages(4), 0..1]).unwrap();
    range.commit(part(1..6)).unwrap();
    assert_eq!(bytes(&range), [None, Some(0), Some(7), Some(0), Some(0), Some(7)]);
    let beyond = range.commit(part(5..7)).unwrap_err().to_string();
    assert_eq!(beyond, "bytes 81920..114688 are not in a range of 98304");
}

#[test]
fn the_simulator_reports_work_on_a_page_that_is_not_committed() {
    let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let (engine, mut range) = (Engine::new(&sim), reserve(&store, 2));
    range.commit(part(0..1)).unwrap();
    assert!(engine.stream.read(range.address(), PAGE + 1, |_| ()).is_err());
    // The range is not on this engine's timeline, so it does not wait for its work.
    engine.stream.read(range.address(), PAGE, |_| ()).unwrap();
    range.release(part(0..1)).unwrap();
    assert_eq!(sim.violations().len(), 2, "{:?}", sim.violations());
}

#[test]
fn releasing_offloading_and_dropping_wait_for_the_engines_work() {
    let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let engine = Engine::new(&sim);
    let mut range = store.reserve_range(pages(3), 0, &engine.timeline).unwrap();
    range.commit(part(0..3)).unwrap();
    let address = range.address();
    let read = |page| engine.expect(address + pages(page), vec![0; PAGE], "a page".into());
    read(0);
    range.release(part(0..1)).unwrap();
    read(1);
    range.offload(part(1..2)).unwrap();
    read(2);
    drop(range);
    assert_eq!((engine.finish(), sim.violations()), (3, vec![]));
}

#[test]
fn offloaded_pages_come_back_as_they_were_and_zeros_take_no_ram() {
    let (sim, _, store) = half_cached(Layout::Arrays, |_| ());
    let mut range = reserve(&store, 8);
    range.commit(part(0..6)).unwrap();
    for page in 0..3 {
        fill(&sim, &range, page, 1 + page as u8);
    }
    range.offload(part(1..8)).unwrap();
    assert_eq!((cached(&store), store.report().ram.offloaded_bytes), (31, pages(2)));
    assert_eq!(byte_of(&sim, &range, 1), None);
    range.release(part(2..3)).unwrap();
    range.commit(part(0..4)).unwrap();
    assert_eq!([0, 1, 2, 3].map(|it| byte_of(&sim, &range, it).unwrap()), [1, 2, 0, 0]);
    assert_eq!((cached(&store), store.report().ram.offloaded_bytes), (28, 0));
}

#[test]
fn pages_that_ram_has_no_room_for_stay_committed() {
    let (sim, _, store) =
        half_cached(Layout::Segments, |it| it.ram_budget = Some(pages(32 + 8 + 2)));
    let mut range = reserve(&store, 8);
    range.commit(part(0..8)).unwrap();
    (3..8).for_each(|page| fill(&sim, &range, page, 9));
    range.offload(part(0..8)).unwrap();
    assert_eq!((range.committed_bytes(), store.report().ram.offloaded_bytes), (pages(3), pages(2)));
    range.commit(part(0..8)).unwrap();
    assert!((3..8).all(|page| byte_of(&sim, &range, page) == Some(9)));
}

#[test]
fn ranges_that_would_not_all_fit_are_refused_and_nothing_changes() {
    let (sim, _, store) = half_cached(Layout::Segments, |_| ());
    let first = reserve(&store, 20);
    let (live, timeline) = (sim.live(), HostTimeline::shared());
    let refusal = store.reserve_range(pages(13), 0, &timeline).unwrap_err();
    assert!(
        matches!(&refusal, Error::NoRoom(it) if it.contains("208.0 KiB does not fit: VRAM has 192.0 KiB"))
    );
    for bytes in [0, u64::MAX] {
        assert!(matches!(store.reserve_range(bytes, 0, &timeline), Err(Error::Invalid(_))));
    }
    assert_eq!(sim.live(), live);
    drop(first);
    reserve(&store, 32).commit(part(0..32)).unwrap();
}

#[test]
fn a_promised_commit_succeeds_when_another_program_has_taken_all_free_vram() {
    for layout in ELASTIC {
        // With a budget of 100, a third of the promise is beyond what the experts can fill.
        for (budget, count) in [(32, 28), (100, 96)] {
            let (sim, source, store) =
                half_cached(layout, |it| it.vram_budget = Some(pages(budget)));
            let mut range = reserve(&store, count);
            assert!(matches!(store.resize(0), Err(Error::Busy(Busy::Promised))));
            let _other_program = hog(&sim);
            for end in [1, count / 2, count] {
                range.commit(part(0..end)).unwrap();
                range.release(part(0..end / 2)).unwrap();
            }
            range.commit(part(0..count)).unwrap();
            assert_eq!(store.report().tiers.file.experts, 0);
            Engine::new(&sim).verify(&store, &source.ids());
        }
    }
}

#[test]
fn a_commit_that_the_driver_keeps_refusing_leaves_the_cache_as_it_was() {
    let (sim, _, store) = half_cached(Layout::Segments, |_| ());
    let mut range = reserve(&store, 8);
    sim.fail_all(Call::MapPages, refusal);
    assert!(matches!(range.commit(part(0..8)), Err(Error::Backend(it)) if it.is_refusal()));
    assert_eq!((cached(&store), range.committed_bytes()), (32, 0));
    sim.heal();
    range.commit(part(0..8)).unwrap();
}

#[test]
fn a_commit_in_the_middle_of_a_prompt_leaves_it_its_buffers() {
    let (sim, _, store) = half_cached(Layout::Arrays, |it| {
        (it.whole_layers, it.vram_budget) = (true, Some(pages(48)));
    });
    let timeline = HostTimeline::shared();
    assert!(matches!(store.reserve_range(pages(32), 0, &timeline), Err(Error::NoRoom(_))));
    let (mut range, mut stream) = (reserve(&store, 31), store.stream_layers(&timeline).unwrap());
    let _other_program = hog(&sim);
    range.commit(part(0..31)).unwrap();
    let parts = stream.load(&LayerRequest::new(2)).unwrap();
    let fifth = sim.peek(parts[0].address + pages(5), PAGE).unwrap();
    assert_eq!(fifth, part_bytes(id(2, 5), 0, PAGE));
}

#[test]
fn ranges_leave_the_engine_what_it_may_borrow() {
    for layout in ELASTIC {
        let (sim, _, store) = half_cached(layout, |it| it.lendable_bytes = pages(8));
        let timeline = HostTimeline::shared();
        assert!(matches!(store.reserve_range(pages(25), 0, &timeline), Err(Error::NoRoom(_))));
        let (mut range, loan) = (reserve(&store, 23), store.lend(pages(8), &timeline).unwrap());
        let _other_program = hog(&sim);
        range.commit(part(0..23)).unwrap();
        drop(loan);
        assert!(matches!(store.resize(0), Err(Error::Busy(Busy::Promised))));
        store.lend(pages(8), &timeline).unwrap();
    }
}

#[test]
fn a_live_lease_makes_a_commit_borrow_from_the_reserve_or_wait() {
    let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let mut range = reserve(&store, 16);
    let lease = store.fetch(&[id(0, 0)], &HostTimeline::shared()).unwrap();
    range.commit(part(0..8)).unwrap();
    let other_program = hog(&sim);
    assert!(matches!(range.commit(part(0..16)), Err(Error::Busy(Busy::SlotsLeased))));
    assert_eq!((cached(&store), range.committed_bytes()), (32, pages(8)));
    drop((lease, other_program));
    store.end_token().unwrap();
    assert!(cached(&store) <= 24);
    range.commit(part(0..16)).unwrap();
}

#[test]
fn during_a_step_no_page_changes_but_a_range_can_end() {
    let (sim, _, store) = half_cached(Layout::MappedBanks, |it| it.resolve = true);
    let backend: Arc<dyn Backend> = sim;
    let (mut range, queue) = (reserve(&store, 8), Queue::for_kernels(&backend).unwrap());
    range.commit(part(0..4)).unwrap();
    let step = store.begin_step(queue.timeline()).unwrap();
    range.commit(part(0..4)).unwrap();
    range.release(part(4..8)).unwrap();
    assert!(matches!(range.commit(part(0..5)), Err(Error::Busy(Busy::Step))));
    drop(range);
    assert_eq!(cached(&store), 28);
    step.finish().unwrap();
    assert_eq!(cached(&store), 32);
}

#[test]
fn a_range_in_place_of_an_allocation_lends_the_cache_its_vram() {
    let (sim, source, store) = half_cached(Layout::MappedBanks, |_| ());
    let backend: Arc<dyn Backend> = sim.clone();
    let own = DeviceBuffer::allocate(&backend, 16 * PAGE).unwrap();
    let (live, timeline) = (sim.live(), HostTimeline::shared());
    let mut range = store.reserve_range_in_place_of(pages(16), 0, &timeline, || drop(own)).unwrap();
    assert_eq!((cached(&store), sim.live().device_bytes()), (48, live.device_bytes()));
    assert_eq!(decode(&store, &block(0..4, 12..16), 20), 1.0);
    range.commit(part(0..16)).unwrap();
    assert_eq!(
        (cached(&store), store.report().tiers.file.experts, sim.live().pins),
        (32, 0, live.pins)
    );
    range.release(part(0..8)).unwrap();
    drop(range);
    assert_eq!(cached(&store), 32);
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn without_page_mapping_a_range_is_an_allocation_and_the_report_says_so() {
    let (sim, source, store) = half_cached(Layout::PlainBanks, |_| ());
    let timeline = HostTimeline::shared();
    assert!(store.reserve_range_in_place_of(pages(8), 0, &timeline, || panic!()).is_err());
    let bank = store.bank(0).unwrap();
    assert!(matches!(
        store.reserve_range(pages(8), 0, &timeline),
        Err(Error::Busy(Busy::BankInUse))
    ));
    drop(bank);

    let mut range = reserve(&store, 8);
    assert_eq!((range.is_mapped(), cached(&store)), (false, 24));
    assert_eq!(kinds(&store.report()), [WarningKind::NotElastic]);
    range.commit(part(0..8)).unwrap();
    (0..8).for_each(|page| fill(&sim, &range, page, 3));
    range.offload(part(0..4)).unwrap();
    range.release(part(4..8)).unwrap();
    range.commit(part(0..8)).unwrap();
    assert_eq!([0, 7].map(|it| byte_of(&sim, &range, it)), [Some(3), Some(0)]);
    drop(range);
    assert_eq!(cached(&store), 32);
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn a_range_outlives_its_store() {
    let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let mut range = reserve(&store, 4);
    range.commit(part(0..1)).unwrap();
    fill(&sim, &range, 0, 5);
    range.offload(part(0..1)).unwrap();
    drop(store);
    assert_eq!((sim.live().device_bytes(), sim.live().pinned_bytes()), (0, 0));
    range.commit(part(0..2)).unwrap();
    assert_eq!([0, 1].map(|it| byte_of(&sim, &range, it)), [Some(5), Some(0)]);
    drop(range);
    assert_clean(&sim);
}

#[test]
fn the_first_shrink_pins_nothing_where_its_ram_was_set_aside() {
    let asked: fn(&mut Config) = |it| it.shrinkable_bytes = Some(pages(20));
    for (change, smallest) in [(asked, 12), (|it| it.follow_free_vram = true, 24)] {
        let (sim, _, store) = half_cached(Layout::Arrays, change);
        let (pins, ram) = (sim.live().pins, store.report().ram);
        assert_eq!(
            sim.live().pinned_bytes() as u64,
            ram.complement_bytes + ram.spare_bytes + ram.staging_bytes
        );
        store.resize(pages(smallest)).unwrap();
        assert_eq!((sim.live().pins, store.report().tiers.pinned.experts), (pins, 64 - smallest));
    }
}

#[test]
fn ram_that_was_not_asked_for_is_no_reason_to_fail_a_load() {
    let (sim, source, mut config) = (sim(PAGE), Source::uniform(4, 16, PAGE), cache_of(48 * PAGE));
    (config.require_pinned, config.follow_free_vram) = (true, true);
    config.ram_budget = Some(pages(16));
    Store::load(sim.clone(), source.clone(), &config).unwrap();
    config.shrinkable_bytes = Some(pages(24));
    assert!(matches!(Store::load(sim, source, &config), Err(Error::NotPinned(_))));
}

#[test]
fn a_resize_does_not_use_up_the_ram_that_was_set_aside_for_a_range() {
    for layout in ELASTIC {
        let (sim, source, store) = half_cached(layout, |it| it.vram_budget = Some(pages(56)));
        let mut range = reserve(&store, 20);
        assert_eq!(store.resize(pages(26)).unwrap(), pages(26));
        let pins = sim.live().pins;
        range.commit(part(0..20)).unwrap();
        assert_eq!((store.report().tiers.file.experts, sim.live().pins), (0, pins), "{layout:?}");
        Engine::new(&sim).verify(&store, &source.ids());
    }
}

#[test]
fn the_cache_keeps_no_more_of_a_dropped_range_than_the_last_resize_allows() {
    let (_, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let mut range = reserve(&store, 20);
    range.commit(part(0..20)).unwrap();
    assert_eq!(store.resize(pages(10)).unwrap(), 0);
    range.release(part(0..20)).unwrap();
    assert!(cached(&store) >= 20);
    drop(range);
    assert_eq!((cached(&store), store.report().tiers.file.experts), (10, 0));
}

#[test]
fn a_resize_that_cannot_pin_takes_no_effect_at_a_later_commit() {
    // A budget of 100 has room for all 64 experts and the ranges.
    for (budget, left) in [(32, 31), (100, 64)] {
        let (sim, _, store) = half_cached(Layout::MappedBanks, |it| {
            (it.require_pinned, it.vram_budget) = (true, Some(pages(budget)));
        });
        let mut range = reserve(&store, 2);
        limit_pins(&sim, sim.live().pinned_bytes() + 4 * PAGE);
        assert!(matches!(store.resize(pages(8)), Err(Error::NotPinned(_))));
        range.commit(part(0..1)).unwrap();
        assert_eq!((cached(&store), store.report().tiers.file.experts), (left, 0));
    }
}

#[test]
fn a_growth_that_fails_is_not_undone_by_a_later_commit() {
    for nth in 0.. {
        let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
        let mut range = reserve(&store, 2);
        store.resize(pages(16)).unwrap();
        let calls = sim.calls();
        sim.fail_nth(nth, driver_error());
        let _ = store.resize(pages(24));
        let has_failed = sim.calls() > calls + nth;
        sim.heal();
        let bytes = || store.report().vram.unwrap().cache_bytes;
        let reached = bytes();
        range.commit(part(0..1)).unwrap();
        assert!(bytes() + pages(1) >= reached, "{nth}: {} of {reached}", bytes());
        if !has_failed {
            return assert!(nth > 4);
        }
    }
}

#[test]
fn a_resize_that_a_lease_refuses_leaves_room_for_a_range() {
    let (_, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let lease = store.fetch(&[id(0, 0)], &HostTimeline::shared()).unwrap();
    assert!(matches!(store.resize(0), Err(Error::Busy(Busy::SlotsLeased))));
    drop(lease);
    reserve(&store, 8);
    assert_eq!(cached(&store), 32);
}

#[test]
fn a_resize_that_stops_at_a_promise_goes_no_further_when_the_range_ends() {
    let (_, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let range = reserve(&store, 20);
    assert!(matches!(store.resize(0), Err(Error::Busy(Busy::Promised))));
    let reached = cached(&store);
    drop(range);
    assert_eq!((cached(&store), store.report().tiers.file.experts), (reached, 0));
}

#[test]
fn the_cache_gets_a_range_back_whichever_call_fails_as_that_is_dropped() {
    for nth in 0.. {
        let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
        let engine = Engine::new(&sim);
        let mut range = store.reserve_range(pages(8), 0, &engine.timeline).unwrap();
        range.commit(part(0..4)).unwrap();
        let before = sim.calls();
        sim.fail_nth(nth, driver_error());
        drop(range);
        let has_failed = sim.calls() > before + nth;
        sim.heal();
        engine.finish();
        store.end_token().unwrap();
        let vram = store.report().vram.unwrap();
        assert_eq!((cached(&store), vram.range_bytes, vram.committed_bytes), (32, 0, 0), "{nth}");
        if !has_failed {
            return assert!(nth > 4);
        }
    }
}

#[test]
fn a_range_that_cannot_wait_for_its_timeline_ends_with_a_later_token() {
    let (sim, _, store) = half_cached(Layout::MappedBanks, |_| ());
    let engine = Engine::new(&sim);
    let mut range = store.reserve_range(pages(8), 0, &engine.timeline).unwrap();
    range.commit(part(0..4)).unwrap();
    engine.expect(range.address(), vec![0; PAGE], "a page".into());
    sim.fail_all(Call::Record, hal::Error::capturing);
    drop(range);
    sim.heal();
    assert_eq!((cached(&store), engine.finish()), (28, 1));
    for _ in 0..2 {
        store.end_token().unwrap();
        engine.finish();
    }
    assert_eq!((cached(&store), store.report().vram.unwrap().range_bytes), (32, 0));
    drop((store, engine));
    assert_clean(&sim);
}

#[test]
fn after_a_prompt_with_a_buffer_of_its_own_the_cache_leaves_the_ranges_their_vram() {
    let (sim, source) = (sim(32 * MIB), Source::hollow(&[8 * MIB; 4], 16));
    let mut config = config();
    (config.banks, config.ring_slots) = (true, 2.try_into().ok());
    config.vram_reserve = sim.free_vram().unwrap().usable_bytes() - (440 << 20);
    let (store, timeline) = (Store::load(sim, source, &config).unwrap(), HostTimeline::shared());
    let mut range = store.reserve_range(128 << 20, 64 << 20, &timeline).unwrap();
    let (before, stream) = (cached(&store), store.stream_layers(&timeline).unwrap());
    assert!(cached(&store) < before);
    range.commit(part(0..8192)).unwrap();
    drop(stream);
    assert_eq!(cached(&store), before - 8192);
}

#[test]
fn a_commit_to_an_ordinary_allocation_moves_no_bank() {
    let (sim, mut config) = (sim(PAGE), cache_of(48 * PAGE));
    Layout::PlainBanks.apply(&sim, &mut config);
    let source = Source::new(&[vec![PAGE], vec![2 * PAGE]], 32);
    let store = Store::load(sim, source, &config).unwrap();
    let mut range = reserve(&store, 8);
    let slots = || [0, 1].map(|layer| store.bank(layer).unwrap().slots());
    let before = slots();
    heat(&store, &block(0..1, 0..32));
    range.commit(part(0..8)).unwrap();
    assert_eq!(slots(), before);
}

#[test]
fn on_an_integrated_gpu_ranges_share_the_ram_budget_and_experts_get_the_rest() {
    for (maps_pages, budget, on_file) in [(true, 96, 0), (true, 68, 12), (false, 68, 12)] {
        let sim = Sim::with_info(DeviceInfo::new("sim", "apu", DeviceKind::Integrated, 80 << 30));
        sim.set_available_ram(1 << 40);
        sim.set_mapping(maps_pages);
        let mut config = cache_of(32 * PAGE);
        config.ram_budget = Some(pages(budget));
        let store = Store::load(sim, Source::uniform(4, 16, PAGE), &config).unwrap();
        let mut range = reserve(&store, 16);
        range.commit(part(0..16)).unwrap();
        let report = store.report();
        assert_eq!((cached(&store), report.tiers.file.experts), (16, on_file), "{maps_pages}");
        assert!(report.ram.complement_bytes + pages(16 + 16) <= pages(budget));
        drop(range);
        assert_eq!(cached(&store), 32);
    }
}

/// Any call of the driver may fail once. No page loses its contents, and nothing leaks.
#[test]
fn seeded_walks_with_several_classes_and_failures_keep_every_byte() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (sim, mut config) = (sim(PAGE), cache_of(60 * PAGE));
        let source = Source::new(&[vec![9000, 7000], vec![20_000, 3000], vec![9000, 7000]], 32);
        ELASTIC[seed as usize % 3].apply(&sim, &mut config);
        (config.mirror, config.ring_slots) = (seed % 4 == 0, 4.try_into().ok());
        let has_failures = seed % 2 == 1;
        let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
        let (engine, ids) = (Engine::new(&sim), source.ids());
        let mut ranges = [(); 2].map(|()| (reserve(&store, 24), [0; 24]));
        for turn in 0..60 {
            let used = ids[(turn * 2 + rng.usize(..12)) % ids.len()];
            engine.layer(&store, &[used]).unwrap();
            store.end_token().unwrap();
            let (range, expected) = &mut ranges[rng.usize(..2)];
            let start = rng.usize(..24);
            let numbers = start..rng.usize(start..=24);
            if has_failures {
                sim.fail_nth(rng.u64(..60), driver_error());
            }
            let action = rng.u8(..4);
            let outcome = match action {
                0 => range.release(part(numbers.clone())),
                1 => range.offload(part(numbers.clone())),
                _ => range.commit(part(numbers.clone())),
            };
            sim.heal();
            assert!(outcome.is_ok() || has_failures, "seed {seed}: {outcome:?}");
            if action == 0 {
                range.release(part(numbers.clone())).unwrap();
                expected[numbers].fill(0);
            } else if action > 1 && outcome.is_ok() {
                for page in numbers {
                    assert_eq!(byte_of(&sim, range, page), Some(expected[page]), "seed {seed}");
                    expected[page] = rng.u8(..);
                    fill(&sim, range, page, expected[page]);
                }
            }
            let (report, committed) =
                (store.report(), ranges.iter().map(|it| it.0.committed_bytes()));
            let vram = report.vram.unwrap();
            assert_eq!(vram.committed_bytes, committed.sum::<u64>(), "seed {seed}");
            if !has_failures {
                assert!(vram.cache_bytes + vram.committed_bytes <= pages(60), "seed {seed}");
                assert!(vram.cache_bytes + vram.committed_bytes >= pages(57), "seed {seed}");
                assert_eq!(report.tiers.file.experts, 0, "seed {seed}");
            }
        }
        engine.verify(&store, &ids);
        drop((ranges, store, engine));
        assert_clean(&sim);
    }
}
