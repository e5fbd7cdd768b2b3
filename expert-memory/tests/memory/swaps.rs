//! The adaptive cache.

use expert_memory::{ExpertSource, Profile, Store, Tier};
use hostpin_backends::sim::Call;

use crate::{serving::four_tiers, support::*};

#[test]
fn an_expert_of_any_tier_changes_places_with_a_cold_one() {
    for (hot, old_tier) in [(5, Tier::Pinned), (9, Tier::Pageable), (13, Tier::File)] {
        let (sim, source, store) = four_tiers();
        let before = store.report().tiers;
        heat(&store, &[id(0, hot)]);
        store.settle().unwrap();
        assert_eq!((tier(&store, id(0, hot)), tier(&store, id(0, 0))), (Tier::Vram, old_tier));
        assert_eq!((store.stats().swaps, store.report().tiers), (1, before));
        Engine::new(&sim).verify(&store, &source.ids());
    }
}

#[test]
fn swaps_rotate_cells_across_chunks_with_no_host_copy_pin_or_wait() {
    let (sim, source, mut config) =
        (sim(8 * KIB), Source::uniform(1, 32, 8 * KIB), cache_of(32 * KIB));
    (config.max_chunk, config.swaps.half_life) = (Some(16 * KIB), 0.1);
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    assert_eq!(store.report().chunks.len(), 14);
    let work = || {
        let reads = source.reads.load(std::sync::atomic::Ordering::Relaxed);
        (reads, [Call::Register, Call::Unregister, Call::Wait].map(|call| sim.calls_of(call)))
    };
    let before = work();
    for hot in source.ids()[4..].chunks(4) {
        heat(&store, hot);
        (0..20).for_each(|_| store.advance().unwrap());
    }
    let stats = store.stats();
    assert_eq!(
        (stats.swaps, stats.staged_bytes, stats.downloaded_bytes),
        (28, 0, 28 * 8 * KIB as u64)
    );
    assert_eq!(work(), before);
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn a_slot_is_not_refilled_while_a_lease_or_its_kernel_reads_it() {
    let (sim, _, store) = four_tiers();
    let engine = Engine::new(&sim);
    let lease = store.fetch(&[0, 1, 2, 3].map(|expert| id(0, expert)), &engine.timeline).unwrap();
    heat(&store, &[id(0, 5)]);
    store.settle().unwrap();
    assert_eq!((store.stats().swaps, store.stats().uploaded_bytes), (0, 0));
    engine.compute(&lease);
    drop(lease);
    store.settle().unwrap();
    assert_eq!((store.stats().swaps, engine.finish()), (1, 4));
}

#[test]
fn a_cell_is_not_reused_while_a_kernel_reads_its_alias() {
    let (sim, _, store) = four_tiers();
    let engine = Engine::new(&sim);
    let lease = store.lease(&[id(0, 5)], &engine.timeline).unwrap();
    for hot in [5, 6, 7, 8] {
        heat(&store, &[id(0, hot)]);
        store.settle().unwrap();
    }
    engine.compute(&lease);
    assert_eq!((store.stats().swaps, engine.finish()), (4, 1));
}

#[test]
fn a_failed_copy_leaves_every_expert_readable_and_the_swap_is_tried_again() {
    let (sim, source, store) = four_tiers();
    let engine = Engine::new(&sim);
    heat(&store, &[id(0, 5)]);
    sim.fail_all(Call::Upload, driver_error);
    assert_eq!(store.settle().unwrap_err().to_string(), "injected failed (code 999)");
    engine.compute(&store.lease(&source.ids(), &engine.timeline).unwrap());
    assert_eq!((engine.finish(), store.report().tiers.file.experts), (8, 4));
    sim.heal();
    store.settle().unwrap();
    assert_eq!(tier(&store, id(0, 5)), Tier::Vram);
    engine.verify(&store, &source.ids());
}

#[test]
fn a_round_is_bounded_and_zero_fixes_the_cache() {
    for per_round in [0, 2] {
        let (source, mut config) =
            (Source::new(&[vec![KIB], vec![2 * KIB]], 16), cache_of(24 * KIB));
        config.swaps.per_round = per_round;
        let store = Store::load(sim(KIB), source.clone(), &config).unwrap();
        heat(&store, &[id(0, 14), id(0, 15), id(1, 14), id(1, 15)]);
        store.settle().unwrap();
        assert_eq!(store.stats().swaps, per_round as u64);
    }
}

#[test]
fn a_saved_profile_starts_the_next_store_warm_and_outlasts_its_first_tokens() {
    let (sim, source, store) = four_tiers();
    let (hot, folder) = ([7, 9, 12, 15].map(|expert| id(0, expert)), tempfile::tempdir().unwrap());
    heat(&store, &hot);
    store.profile().unwrap().save(folder.path().join("profile.csv")).unwrap();
    drop(store);

    let mut config = cache_of(32 * KIB);
    config.profile = Profile::open(folder.path().join("profile.csv"), source.catalog()).unwrap();
    let store = Store::load(sim, source, &config).unwrap();
    heat(&store, &[id(0, 0)]);
    store.settle().unwrap();
    assert_eq!(hot.map(|id| tier(&store, id)), [Tier::Vram; 4]);
}

#[test]
fn a_source_that_keeps_failing_does_not_drain_the_cache() {
    let (sim, source, store) = four_tiers();
    let engine = Engine::new(&sim);
    *source.trap.lock() = || Err(std::io::Error::other("the disk is gone"));
    for on_file in source.ids()[12..].chunks(1) {
        (0..3).for_each(|_| drop(store.lease(on_file, &engine.timeline).unwrap()));
        let error = store.end_token().and_then(|()| store.settle()).unwrap_err();
        assert_eq!(error.to_string(), "reading expert 12 of layer 0: the disk is gone");
        assert_eq!(store.report().tiers.vram.experts, 3);
    }
    *source.trap.lock() = || Ok(());
    for _ in 0..2 {
        store.end_token().and_then(|()| store.settle()).unwrap();
    }
    assert_eq!([12, 13, 14, 15].map(|expert| tier(&store, id(0, expert))), [Tier::Vram; 4]);
    engine.verify(&store, &source.ids());
}
