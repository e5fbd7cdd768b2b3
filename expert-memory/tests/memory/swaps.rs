//! The adaptive cache.

use expert_memory::{ExpertSource, Profile, Store, Tier, hal::HostTimeline};
use hostpin_backends::sim::Call;

use crate::{serving::four_tiers, support::*};

#[test]
fn an_expert_of_any_tier_changes_places_with_a_cold_one() {
    for hot in [5, 9, 13] {
        let (sim, source, store) = four_tiers();
        let before = store.report().tiers;
        heat(&store, &[id(0, hot)]);
        store.settle().unwrap();
        assert_eq!(tier(&store, id(0, hot)), Tier::Vram);
        assert_eq!((store.stats().swaps, store.report().tiers), (1, before));
        Engine::new(&sim).verify(&store, &source.ids());
    }
}

#[test]
fn swaps_rotate_cells_across_chunks_with_no_host_copy_pin_or_wait() {
    let (sim, source, mut config) =
        (sim(8 * KIB), Source::uniform(1, 64, 8 * KIB), cache_of(128 * KIB));
    (config.max_chunk, config.swaps.half_life, config.swaps.per_round) = (Some(16 * KIB), 0.1, 4);
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    assert_eq!(store.report().chunks.len(), 24);
    let work = || {
        let reads = source.reads.load(std::sync::atomic::Ordering::Relaxed);
        (reads, [Call::Register, Call::Unregister, Call::Wait].map(|call| sim.calls_of(call)))
    };
    let before = work();
    for hot in source.ids()[16..].chunks(4) {
        heat(&store, hot);
        (0..20).for_each(|_| store.advance().unwrap());
    }
    let stats = store.stats();
    // The first four victims were written back by the load.
    assert_eq!(
        (stats.swaps, stats.staged_bytes, stats.downloaded_bytes),
        (48, 0, 44 * 8 * KIB as u64)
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
    (0..20).for_each(|_| store.end_token().unwrap());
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
fn a_miss_keeps_its_slot_and_is_sent_once() {
    let (sim, source) = (sim(4 * KIB), Source::uniform(16, 32, 4 * KIB));
    let store = Store::load(sim.clone(), source.clone(), &cache_of(128 * 4 * KIB)).unwrap();
    // Twice as many as a round of swaps, and all of the standby.
    let routed = block(0..16, 31..32);
    assert_eq!(store.report().ram.spare_bytes, 16 * 4 * KIB as u64);
    assert_eq!(decode(&store, &routed, 2), 1.0);
    assert_eq!((store.stats().swaps, store.stats().uploaded_bytes), (16, 16 * 4 * KIB as u64));
    assert_eq!(store.report().tiers.pinned.experts, 384);
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn a_miss_that_is_colder_than_the_cache_passes_through() {
    let (_, source, store) = four_tiers();
    heat(&store, &source.ids()[..4]);
    assert_eq!((decode(&store, &[id(0, 5)], 2), store.stats().swaps), (0.0, 0));
}

#[test]
fn an_expert_on_standby_still_hits_and_is_not_evicted_in_the_step_that_used_it() {
    let (_, source, store) = four_tiers();
    assert_eq!(decode(&store, &source.ids()[..3], 1), 1.0);
    store.settle().unwrap();
    let timeline = HostTimeline::shared();
    store.fetch(&[id(0, 3)], &timeline).unwrap();
    store.fetch(&[id(0, 5)], &timeline).unwrap();
    assert_eq!((store.stats().hits, store.stats().swaps), (4, 0));
}

#[test]
fn a_prompt_evicts_nothing_and_the_next_token_adapts_again() {
    let (source, mut config) = (Source::uniform(4, 64, KIB), cache_of(64 * KIB));
    config.ring_slots = 48.try_into().ok();
    let timeline = HostTimeline::shared();
    // A layer at a time, which the store sees for itself, and an expert at a time, which it is
    // told.
    for part in [64, 1] {
        let store = Store::load(sim(KIB), source.clone(), &config).unwrap();
        if part == 1 {
            store.begin_batch().unwrap();
        }
        for ids in source.ids().rchunks(part) {
            store.prefetch(ids).unwrap();
            store.fetch(ids, &timeline).unwrap();
        }
        store.end_token().unwrap();
        assert_eq!((store.stats().swaps, store.stats().hits), (0, 64));
        assert_eq!(decode(&store, &[id(3, 60)], 2), 1.0);
    }
}

#[test]
fn a_token_that_uses_all_of_a_ranks_few_experts_of_a_layer_is_no_batch() {
    let (source, mut config) = (Source::uniform(4, 8, KIB), cache_of(4 * KIB));
    config.experts = Some(block(0..4, 0..2));
    let store = Store::load(sim(KIB), source, &config).unwrap();
    assert_eq!(decode(&store, &[id(0, 0), id(0, 1), id(3, 1)], 2), 1.0);
    assert_eq!(store.stats().swaps, 2);
}

#[test]
fn an_expert_whose_cell_was_written_twice_is_served_whichever_call_fails() {
    for failing in 0..4 {
        let (sim, source, mut config) = (sim(KIB), Source::uniform(1, 64, KIB), cache_of(16 * KIB));
        config.swaps.per_round = 2;
        let store = Store::load(sim.clone(), source, &config).unwrap();
        // Each step uses those on standby, so their cells go to the next two.
        for first in [0, 2] {
            decode(&store, &block(0..1, first..first + 2), 1);
        }
        let engine = Engine::new(&sim);
        engine.layer(&store, &block(0..1, 40..42)).unwrap();
        assert_eq!(store.stats().swaps, 2);

        sim.fail_nth(failing, driver_error());
        let lease = || store.lease(&[id(0, 4)], &engine.timeline);
        let lease = lease().or_else(|_| lease()).unwrap();
        assert_eq!(lease.get(0).unwrap().tier(), Tier::Pinned);
        sim.heal();
        engine.compute(&lease);
        assert_eq!(engine.finish(), 3);
    }
}
