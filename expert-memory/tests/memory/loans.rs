//! Lending the cache.

use std::sync::atomic::Ordering::Relaxed;

use expert_memory::{Busy, Error, Loan, Store, Tier, WarningKind, hal::HostTimeline};
use hostpin_backends::sim::Call;

use crate::{
    serving::{fixed_tiers, four_tiers},
    support::*,
};

/// Enqueues overwriting all of the loan and reading that back.
pub fn scribble(engine: &Engine, loan: &Loan) {
    for range in loan.ranges() {
        let scratch = vec![0x5C; (range.end - range.start) as usize];
        engine.stream.write(range.start, scratch.clone()).unwrap();
        engine.expect(range.start, scratch, "scratch".into());
    }
}

#[test]
fn the_coldest_slots_are_lent_as_one_range_and_refilled_from_their_duplicates() {
    let (sim, source, mut config) = (sim(KIB), Source::uniform(1, 16, 4 * KIB), cache_of(32 * KIB));
    config.lendable_bytes = 10 * KIB as u64;
    let (engine, store) =
        (Engine::new(&sim), Store::load(sim.clone(), source.clone(), &config).unwrap());
    let (reads, tiers) = (source.reads.load(Relaxed), store.report().tiers);

    let loan = store.lend(10 * KIB as u64, &engine.timeline).unwrap();
    assert_eq!((loan.ranges().len(), loan.bytes()), (1, 12 * KIB as u64));
    assert_eq!(
        [4, 5, 7].map(|expert| tier(&store, id(0, expert))),
        [Tier::Vram, Tier::Pinned, Tier::Pinned]
    );
    scribble(&engine, &loan);
    engine.verify(&store, &source.ids());
    scribble(&engine, &loan);
    loan.give_back().unwrap();

    assert_eq!((source.reads.load(Relaxed), store.report().tiers), (reads, tiers));
    engine.verify(&store, &source.ids());
}

#[test]
fn whoever_swaps_into_a_lendable_slot_keeps_its_duplicate() {
    let (sim, source, mut config) = (sim(KIB), Source::uniform(1, 16, 4 * KIB), cache_of(16 * KIB));
    config.lendable_bytes = 8 * KIB as u64;
    let (engine, store) =
        (Engine::new(&sim), Store::load(sim.clone(), source.clone(), &config).unwrap());
    heat(&store, &source.ids()[12..]);
    let loan = store.lend(8 * KIB as u64, &engine.timeline).unwrap();
    assert_eq!((store.stats().swaps, store.report().tiers.pinned.experts), (4, 14));
    drop(loan);
    engine.verify(&store, &source.ids());
}

#[test]
fn a_loan_waits_for_kernels_that_read_its_slots() {
    let (sim, source, store) = four_tiers();
    let (reader, borrower) = (Engine::new(&sim), Engine::new(&sim));
    reader.layer(&store, &source.ids()[..4]).unwrap();
    let loan = store.lend(32 * KIB as u64, &borrower.timeline).unwrap();
    scribble(&borrower, &loan);
    assert_eq!((borrower.finish(), reader.finish()), (1, 4));
}

#[test]
fn a_dropped_loan_is_refilled_from_the_file_as_the_store_advances() {
    let (sim, source, store) = fixed_tiers();
    let engine = Engine::new(&sim);
    scribble(&engine, &store.lend(1, &engine.timeline).unwrap());
    assert_eq!(tier(&store, id(0, 3)), Tier::File);
    (0..20).for_each(|_| store.advance().unwrap());
    assert_eq!(tier(&store, id(0, 3)), Tier::Vram);
    engine.verify(&store, &source.ids());
}

#[test]
fn a_loan_that_cannot_be_made_says_why_and_changes_nothing() {
    let (sim, source, store) = four_tiers();
    let (engine, tiers) = (Engine::new(&sim), store.report().tiers);
    let refusal = |bytes| store.lend(bytes, &engine.timeline).err().unwrap();
    assert_eq!(refusal(MIB as u64).to_string(), "a cache of 32.0 KiB cannot lend 1.0 MiB");

    let lease = store.lease(&[id(0, 2)], &engine.timeline).unwrap();
    assert!(matches!(refusal(16 * KIB as u64), Error::Busy(Busy::SlotsLeased)));
    assert_eq!(store.report().tiers, tiers);
    let loan = store.lend(1, &engine.timeline).unwrap();
    assert!(matches!(refusal(1), Error::Busy(Busy::Loan)));
    drop((lease, loan));
    engine.verify(&store, &source.ids());
}

#[test]
fn lendable_experts_that_ram_cannot_hold_get_a_warning() {
    let mut config = cache_of(32 * KIB);
    (config.lendable_bytes, config.ram_budget) = (16 << 10, Some(36 << 10));
    let report = Store::load(sim(KIB), Source::uniform(1, 16, 4 * KIB), &config).unwrap().report();
    assert_eq!((report.tiers.file.experts, kinds(&report)), (0, vec![WarningKind::OnFile]));
    assert!(
        report.warnings[0].message.starts_with("RAM has a copy of only 4.0 KiB of the 16.0 KiB")
    );
}

#[test]
fn a_loan_that_sends_experts_to_the_file_warns_and_each_advance_reads_a_bounded_part_back() {
    let (sim, source) = (sim(32 * MIB), Source::hollow(&[4 * MIB], 64));
    let store = Store::load(sim.clone(), source.clone(), &cache_of(160 * MIB)).unwrap();
    assert_eq!(store.report().warnings, []);
    drop(store.lend(160 << 20, &HostTimeline::shared()).unwrap());
    assert_eq!(kinds(&store.report()), [WarningKind::OnFile]);

    let steps = (0..6).map(|_| {
        let before = store.stats().staged_bytes;
        store.advance().unwrap();
        (store.stats().staged_bytes - before) >> 20
    });
    // The other eight experts were on standby, and so in pinned RAM.
    assert_eq!(steps.collect::<Vec<_>>(), [32, 32, 32, 32, 0, 0]);
    assert_eq!(store.report().tiers.vram.experts, 40);
}

#[test]
fn a_mirrored_cache_is_lent_and_adapts_without_a_download_or_a_read() {
    let (sim, source, mut config) = (sim(KIB), Source::uniform(1, 16, 4 * KIB), cache_of(32 * KIB));
    config.mirror = true;
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    let (engine, reads, ram) = (Engine::new(&sim), source.reads.load(Relaxed), store.report().ram);
    assert_eq!((ram.duplicate_bytes, ram.spare_bytes), (32 << 10, 0));

    engine.layer(&store, &source.ids()[12..]).unwrap();
    store.end_token().unwrap();
    engine.finish();
    scribble(&engine, &store.lend(32 << 10, &engine.timeline).unwrap());
    store.settle().unwrap();
    assert_eq!(store.resize(16 << 10).unwrap(), 16 << 10);
    assert!(source.ids()[12..].iter().all(|&id| tier(&store, id) == Tier::Vram));
    engine.verify(&store, &source.ids());
    assert_eq!((sim.calls_of(Call::Download), source.reads.load(Relaxed)), (0, reads));
    assert_eq!((store.report().ram, store.report().warnings), (ram, vec![]));
}

#[test]
fn a_mirror_that_ram_cannot_hold_gets_a_warning_and_the_rest_is_written_back() {
    let (sim, source, mut config) = (sim(KIB), Source::uniform(1, 16, 4 * KIB), cache_of(32 * KIB));
    (config.mirror, config.ram_budget) = (true, Some(40 << 10));
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    assert!(
        store.report().warnings[0]
            .message
            .starts_with("RAM has a copy of only 8.0 KiB of the cache's 32.0")
    );
    heat(&store, &source.ids()[8..]);
    store.settle().unwrap();
    assert_eq!((store.stats().swaps, store.report().tiers.file.experts), (8, 0));
    Engine::new(&sim).verify(&store, &source.ids());
}

#[test]
fn an_expert_whose_refill_could_not_be_read_keeps_its_slot_for_later() {
    let (sim, source, store) = fixed_tiers();
    let loan = store.lend(1, &HostTimeline::shared()).unwrap();
    source.fail_nth_read(0);
    assert!(loan.give_back().is_err());
    store.settle().unwrap();
    assert_eq!(store.report().tiers.vram.experts, 3);
    (0..300).for_each(|_| store.end_token().unwrap());
    store.settle().unwrap();
    assert_eq!(tier(&store, id(0, 3)), Tier::Vram);
    Engine::new(&sim).verify(&store, &source.ids());
}
