//! Leases, fetches and prefetches.

use std::sync::Arc;

use expert_memory::{Config, Error, Store, Tier, WarningKind::*, hal};
use hostpin_backends::sim::{Call, Sim};

use crate::support::*;

const EXPERT: usize = 8 * KIB;

/// One layer: experts 0 to 3 cached, 4 to 7 pinned, 8 to 11 pageable, 12 to 15 on file, and a
/// ring of four slots. The staging buffers have eight cells, and the standby has four.
pub fn four_tiers() -> (Arc<Sim>, Arc<Source>, Store) {
    four_tiers_with(|_| ())
}

/// The same, with a cache that keeps no miss.
pub fn fixed_tiers() -> (Arc<Sim>, Arc<Source>, Store) {
    four_tiers_with(|config| config.swaps.per_round = 0)
}

pub fn four_tiers_with(change: fn(&mut Config)) -> (Arc<Sim>, Arc<Source>, Store) {
    let (sim, source, mut config) =
        (sim(EXPERT), Source::uniform(1, 16, EXPERT), cache_of(4 * EXPERT));
    (config.ram_budget, config.ring_slots) = (Some(8 * EXPERT as u64), 4.try_into().ok());
    change(&mut config);
    limit_pins(&sim, if config.swaps.per_round == 0 { 12 } else { 16 } * EXPERT);
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    (sim, source, store)
}

#[test]
fn a_lease_tells_where_each_expert_is_and_copies_nothing() {
    let (sim, _, store) = four_tiers();
    let engine = Engine::new(&sim);
    let lease = store.lease(&[12, 0, 8, 4].map(|expert| id(0, expert)), &engine.timeline).unwrap();
    let tiers: Vec<_> = lease.experts().map(|view| view.tier()).collect();
    assert_eq!(tiers, [Tier::File, Tier::Vram, Tier::Pageable, Tier::Pinned]);
    engine.compute(&lease);
    assert_eq!(engine.finish(), 2);
    assert_eq!(
        (store.stats().lookups, store.stats().hits, store.stats().uploaded_bytes),
        (4, 1, 0)
    );
}

#[test]
fn asking_which_experts_are_cached_counts_no_use() {
    let (_, _, store) = four_tiers();
    let asked = [12, 3, 8, 0, 4].map(|expert| id(0, expert));
    assert_eq!(store.cached(&asked).unwrap(), [id(0, 3), id(0, 0)]);
    assert_eq!(store.stats().lookups, 0);
    assert!(matches!(store.cached(&[id(1, 0)]), Err(Error::UnknownExpert(_))));
}

#[test]
fn an_expert_that_is_still_arriving_is_not_cached() {
    let (sim, _, store) = four_tiers();
    let (engine, miss) = (Engine::new(&sim), [id(0, 4)]);
    while store.stats().swaps == 0 {
        assert!(store.stats().lookups < 100, "the miss never gets a slot");
        store.end_token().unwrap();
        store.settle().unwrap();
        drop(store.fetch(&miss, &engine.timeline).unwrap());
    }
    assert_eq!(store.cached(&miss).unwrap(), []);
    store.settle().unwrap();
    assert_eq!(store.cached(&miss).unwrap(), miss);
}

#[test]
fn pinned_misses_go_in_one_batch_and_the_host_does_not_wait() {
    let (sim, _, store) = four_tiers();
    let engine = Engine::new(&sim);
    let calls = || {
        [Call::Upload, Call::Wait, Call::Register, Call::AllocateDevice].map(|it| sim.calls_of(it))
    };
    let [uploads, waits, pins, allocations] = calls();
    engine.layer(&store, &[4, 0, 6, 4, 7].map(|expert| id(0, expert))).unwrap();
    assert_eq!(calls(), [uploads + 1, waits, pins, allocations]);
    assert_eq!((engine.finish(), store.stats().uploaded_bytes), (5, 3 * EXPERT as u64));
}

#[test]
fn no_slot_or_staging_buffer_is_reused_before_its_reader_has_run() {
    let (sim, source, store) = fixed_tiers();
    let engines = [Engine::new(&sim), Engine::new(&sim)];
    for (turn, ids) in source.ids().repeat(4).chunks(3).enumerate() {
        engines[turn % 2].layer(&store, ids).unwrap();
    }
    assert_eq!(engines[1].finish() + engines[0].finish(), 64);
    assert_eq!(store.stats().staged_bytes, 32 * EXPERT as u64);
}

#[test]
fn an_expert_larger_than_the_staging_ring_arrives_whole() {
    let (sim, source) = (sim(32 * KIB), Source::new(&[vec![700_001, 333, 500_000]], 3));
    limit_pins(&sim, 200 * KIB);
    let mut config = cache_of(0);
    config.ram_budget = Some(3 * MIB as u64);
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    assert_eq!(kinds(&store.report()), [PinRefused, OnFile]);
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn with_nothing_pinned_the_same_bytes_arrive_with_a_warning() {
    let (sim, source) = (sim(EXPERT), Source::uniform(2, 16, EXPERT));
    limit_pins(&sim, 0);
    let store = Store::load(sim.clone(), source.clone(), &cache_of(4 * EXPERT)).unwrap();
    assert_eq!(kinds(&store.report()), [StagingPageable, NoSpares, PinRefused]);
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn a_prefetched_expert_is_sent_once_and_is_no_hit() {
    let (sim, _, store) = four_tiers();
    let (engine, ids) = (Engine::new(&sim), [id(0, 5), id(0, 9), id(0, 13)]);
    store.prefetch(&ids).unwrap();
    store.settle().unwrap();
    assert_eq!((store.stats().lookups, store.stats().uploaded_bytes), (0, 3 * EXPERT as u64));
    engine.layer(&store, &ids).unwrap();
    assert_eq!(
        (engine.finish(), store.stats().hits, store.stats().uploaded_bytes),
        (3, 0, 3 * EXPERT as u64)
    );
}

#[test]
fn a_bad_request_is_refused_counts_nothing_and_leaves_the_store_usable() {
    let (sim, source, store) = fixed_tiers();
    let (engine, ids) = (Engine::new(&sim), source.ids());
    let refusal = |ids: &[_]| engine.layer(&store, ids).unwrap_err();
    assert_eq!(refusal(&[id(0, 16)]).to_string(), "there is no expert 16 of layer 0 here");
    assert!(matches!(refusal(&ids[..9]), Error::RingTooSmall { misses: 5, slots: 4, .. }));
    let held = store.fetch(&ids[4..7], &engine.timeline).unwrap();
    assert!(matches!(refusal(&ids[7..9]), Error::Busy(_)));
    assert_eq!(store.stats().lookups, 3);
    engine.layer(&store, &ids[..8]).unwrap();
    drop(held);
    engine.verify(&store, &ids);
}

#[test]
fn a_lease_outlives_its_store_and_the_memory_outlives_its_kernels() {
    let (sim, _, store) = four_tiers();
    let engine = Engine::new(&sim);
    let lease = store.fetch(&[id(0, 1), id(0, 9)], &engine.timeline).unwrap();
    drop(store);
    engine.compute(&lease);
    drop(lease);
    assert_clean(&sim);
    assert_eq!(engine.finish(), 2);
}

#[test]
fn after_the_device_is_lost_every_call_says_so() {
    let (sim, _, store) = four_tiers();
    let timeline = hal::HostTimeline::shared();
    sim.lose_device();
    let calls = [
        store.fetch(&[id(0, 5)], &timeline).map(drop),
        store.lease(&[id(0, 0)], &timeline).map(drop),
        store.prefetch(&[]),
        store.advance(),
        store.end_token(),
        store.settle(),
        store.lend(1, &timeline).map(drop),
        store.resize(0).map(drop),
    ];
    assert!(
        calls.iter().all(|call| matches!(call, Err(Error::Backend(hal::Error::DeviceLost { .. }))))
    );
}

#[test]
fn holds_on_old_leases_do_not_pile_up() {
    let (sim, _, store) = four_tiers();
    let engine = Engine::new(&sim);
    (0..5000).for_each(|_| drop(store.lease(&[id(0, 0)], &engine.timeline).unwrap()));
    assert!(Arc::strong_count(&engine.timeline) < 100);
}

#[test]
fn lookups_are_counted_by_tier_and_time_by_what_was_waited_for() {
    let (sim, _, store) = fixed_tiers();
    let engine = Engine::new(&sim);
    let waited = |ids: &[u32]| {
        let before = store.waits();
        engine.layer(&store, &Vec::from_iter(ids.iter().map(|&it| id(0, it)))).unwrap();
        let now = store.waits();
        [
            now.link_seconds > before.link_seconds,
            now.stager_seconds > before.stager_seconds,
            now.disk_seconds > before.disk_seconds,
        ]
    };
    assert_eq!(store.waits(), Default::default());
    assert_eq!(waited(&[0, 1, 2, 3]), [false, false, false]);
    assert_eq!(waited(&[4, 5, 6]), [true, false, false]);
    assert_eq!(waited(&[8, 9]), [true, true, false]);
    assert_eq!(waited(&[12]), [true, false, true]);
    store.prefetch(&[id(0, 7)]).unwrap();
    assert_eq!(waited(&[7]), [false, false, false]);

    let it = store.stats();
    let found =
        [it.bytes_from_vram, it.bytes_from_pinned, it.bytes_from_pageable, it.bytes_from_file];
    assert_eq!(found, [4, 4, 2, 1].map(|experts| experts * EXPERT as u64));
}
