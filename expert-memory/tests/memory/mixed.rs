//! A seeded random walk over everything that a store does, with failures, checking every byte.

use expert_memory::{Config, Error, Lease, Loan, Result, Stats, Store, hal::Route};
use fastrand::Rng;

use crate::{loans::scribble, support::*};

fn random_config(rng: &mut Rng) -> Config {
    let mut config = cache_of(rng.usize(16..96) * KIB);
    config.ram_budget = Some(rng.u64(32..200) << 10);
    config.lendable_bytes = rng.u64(..32) << 10;
    config.route = rng.choice([Route::Allocate, Route::Register]);
    config.max_chunk = Some(rng.usize(8..40) * KIB);
    config.ring_slots = rng.usize(3..9).try_into().ok();
    config.threads = rng.usize(1..3).try_into().ok();
    config.mirror = rng.u8(..4) == 0;
    (config.swaps.half_life, config.swaps.margin) = (2.0, 0.3);
    config.swaps.per_round = rng.usize(1..4);
    config
}

#[track_caller]
fn tolerate(outcome: Result<()>) {
    if let Err(error) = outcome {
        assert!(
            matches!(error, Error::Busy(_))
                || error.to_string().contains("injected")
                || error.to_string().contains("cannot lend"),
            "{error}"
        );
    }
}

fn walk(seed: u64) -> (Stats, usize) {
    let rng = &mut Rng::with_seed(seed);
    let middle = if seed.is_multiple_of(2) { 7000 } else { 4090 };
    let layers = [vec![3000, 900], vec![middle], vec![900, 3000]];
    let (sim, source) = (sim(8 * KIB), Source::new(&layers, 12));
    limit_pins(&sim, rng.usize(..200) * KIB);
    let mut config = random_config(rng);
    config.tail_padding = if seed.is_multiple_of(4) { 512 } else { 0 };
    Layout::ALL[seed as usize % 3].apply(&sim, &mut config);
    let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
    // Only a cache that keeps its shape and can read all its experts ends with its first tiers.
    let resizes = seed.is_multiple_of(2);
    let (engines, all, tiers) =
        ([Engine::new(&sim), Engine::new(&sim)], source.ids(), store.report().tiers);
    let (mut leases, mut loan) = (Vec::<(usize, Lease)>::new(), None::<(usize, Loan)>);

    for step in 0..600 {
        let which = rng.usize(..2);
        let engine = &engines[which];
        // Popularity drifts, so that swaps never stop.
        let ids: Vec<_> =
            (0..rng.usize(..4)).map(|_| all[(step / 8 + rng.usize(..14)) % all.len()]).collect();
        match rng.u8(..32) {
            0 => sim.fail_nth(rng.u64(..12), driver_error()),
            1 if resizes => source.fail_nth_read(rng.u64(..4)),
            2 => engine.stream.synchronize(),
            _ => {}
        }
        tolerate(match rng.u8(..29) {
            0..=8 => engine.layer(&store, &ids),
            9..=10 => store.fetch(&ids, &engine.timeline).map(|lease| leases.push((which, lease))),
            11..=12 => store.lease(&ids, &engine.timeline).map(|lease| leases.push((which, lease))),
            13..=17 if !leases.is_empty() => {
                let (owner, lease) = leases.swap_remove(rng.usize(..leases.len()));
                engines[owner].compute(&lease);
                Ok(())
            }
            18 => store.prefetch(&ids),
            19..=22 => store.end_token(),
            23 => store.settle(),
            24 => match loan.take() {
                Some((owner, loan)) => {
                    scribble(&engines[owner], &loan);
                    if rng.bool() { loan.give_back() } else { Ok(()) }
                }
                None => store.lend(rng.u64(1..8000), &engine.timeline).map(|lent| {
                    scribble(engine, &lent);
                    loan = Some((which, lent));
                }),
            },
            // Under a live lease a resize is patient, so that is tried less often.
            25 if resizes && (leases.is_empty() && loan.is_none() || rng.u8(..40) == 0) => {
                store.resize(rng.u64(8..96) << 10).map(drop)
            }
            _ => store.advance(),
        });
    }

    sim.heal();
    source.fail_nth_read(1 << 40);
    drop((leases, loan));
    store.settle().unwrap();
    let (stats, now) = (store.stats(), store.report().tiers);
    if !resizes {
        assert_eq!(now.vram.experts, tiers.vram.experts, "every slot has an expert again");
        // Where RAM adapts, timing decides how many cells are empty or held twice. The placement's
        // model check counts those.
        assert!(tiers.file.experts > 0 || now.file.experts == 0, "a cell was lost");
    }
    let checked = engines.iter().map(Engine::finish).sum();
    engines[0].verify(&store, &all);
    drop(store);
    assert_clean(&sim);
    (stats, checked)
}

#[test]
fn every_byte_is_right_through_leases_fetches_swaps_loans_resizes_and_failures() {
    let walks: Vec<_> = (0..120).map(|seed| (println!("seed {seed}"), walk(seed)).1).collect();
    let total = |of: fn(&(Stats, usize)) -> u64| walks.iter().map(of).sum::<u64>();
    assert!(total(|walk| walk.1 as u64) > 20_000);
    assert!(total(|walk| walk.0.swaps) > 2_000);
    assert!(total(|walk| walk.0.staged_bytes) > total(|walk| walk.0.uploaded_bytes) / 4);
}
