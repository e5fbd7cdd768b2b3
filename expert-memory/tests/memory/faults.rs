//! Failing the nth driver call and the nth read, for every n.

use std::{
    ops::ControlFlow,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use expert_memory::{
    Result, Store, WarningKind,
    hal::{self, Route},
};
use hostpin_backends::sim::{Call, Sim};

use crate::{layers::multiply, loans::scribble, serving::fixed_tiers, support::*};

type Step<'a> = &'a dyn Fn() -> Result<()>;

/// A load into all four tiers, a replay with swaps, a loan and two changes of size. A step may
/// fail, but only by naming the fault, and afterwards every expert must be right. Returns how many
/// steps failed.
fn run(sim: &Arc<Sim>, source: &Arc<Source>, (route, layout): (Route, Layout)) -> usize {
    let mut failures = 0;
    let mut note = |error: expert_memory::Error| {
        assert!(error.to_string().contains("injected"), "{error}");
        failures += 1;
    };
    limit_pins(sim, 52 * KIB);
    let mut config = cache_of(16 * KIB);
    (config.route, config.max_chunk, config.pin_reserve) =
        (Some(route), Some(8 * KIB), Some(4 * KIB));
    (config.ram_budget, config.lendable_bytes) = (Some(40 << 10), 4 << 10);
    (config.threads, config.ring_slots) = (1.try_into().ok(), 3.try_into().ok());
    layout.apply(sim, &mut config);
    (config.swaps.half_life, config.swaps.margin, config.swaps.per_round) = (1.0, 0.5, 2);
    let store = match Store::load(sim.clone(), source.clone(), &config) {
        Ok(store) => store,
        Err(error) => return (note(error), failures).1,
    };
    let (engine, all) = (Engine::new(sim), source.ids());
    let lend = || {
        let loan = store.lend(8 << 10, &engine.timeline)?;
        scribble(&engine, &loan);
        loan.give_back()
    };
    for ids in all.chunks(2) {
        let token: [Step; 4] =
            [&|| engine.layer(&store, ids), &|| store.advance(), &|| store.end_token(), &|| {
                store.settle()
            }];
        token.iter().filter_map(|step| step().err()).for_each(&mut note);
    }
    lend().unwrap_or_else(&mut note);
    for bytes in [8 << 10, 28 << 10] {
        store.resize(bytes).map(drop).unwrap_or_else(&mut note);
    }
    all.iter().filter_map(|&id| engine.layer(&store, &[id]).err()).for_each(&mut note);
    store.settle().unwrap_or_else(&mut note);
    assert!(engine.finish() >= all.len());
    failures
}

fn scene() -> (Arc<Sim>, Arc<Source>) {
    (sim(4 * KIB), Source::new(&[vec![3000, 900], vec![3500]], 9))
}

/// Runs once without a fault to count the chances for one, and then once for each.
fn sweep(chances: fn(&Sim, &Source) -> u64, inject: fn(&Sim, &Source, u64)) {
    let routes = [Route::Allocate, Route::Register].into_iter().cycle();
    for route in routes.zip(Layout::ALL) {
        let (sim, source) = scene();
        assert_eq!(run(&sim, &source, route), 0);
        let (faults, mut reported) = (chances(&sim, &source), 0);
        for n in 0..faults {
            let (sim, source) = scene();
            inject(&sim, &source, n);
            let failures = run(&sim, &source, route);
            assert!(failures <= 1, "fault {n} failed {failures} steps");
            assert_clean(&sim);
            reported += failures;
        }
        println!("{route:?}: {faults} faults injected, {reported} reported, the rest absorbed");
        assert!(reported > 20);
    }
}

#[test]
fn whole_layers_survive_any_one_failed_call_or_read() {
    let run = |inject: &dyn Fn(&Sim, &Source)| {
        let (sim, source) = (sim(4 * KIB), Source::new(&vec![vec![3000, 900]; 8], 3));
        limit_pins(&sim, 60 * KIB);
        let mut config = cache_of(56 * KIB);
        (config.whole_layers, config.ram_budget) = (true, Some(32 << 10));
        (config.threads, config.max_chunk) = (1.try_into().ok(), Some(8 * KIB));
        let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
        let (engine, before) = (Engine::new(&sim), (sim.calls(), source.reads.load(Relaxed)));
        inject(&sim, &source);
        let prompt = || {
            let mut stream = store.stream_layers(&engine.timeline)?;
            (0..8).try_for_each(|layer| multiply(&engine, &mut stream, (layer, 3), None, None))
        };
        let first = prompt().inspect_err(|it| assert!(it.to_string().contains("injected"), "{it}"));
        let chances = (sim.calls() - before.0, source.reads.load(Relaxed) - before.1);
        prompt().or_else(|_| prompt()).unwrap();
        engine.verify(&store, &source.ids());
        store.settle().unwrap();
        assert_eq!(store.report().tiers.vram.experts, 14);
        drop((store, engine));
        assert_clean(&sim);
        (chances, first.is_err())
    };
    let ((calls, reads), _) = run(&|_, _| {});
    let by_calls = (0..calls).filter(|&n| run(&|sim, _| sim.fail_nth(n, driver_error())).1);
    let by_reads = (0..reads).filter(|&n| run(&|_, source| source.fail_nth_read(n)).1);
    assert!(by_calls.count() > 20 && by_reads.count() > 2);
}

#[test]
fn any_one_failed_driver_call_ends_in_the_right_bytes_or_a_clear_error() {
    sweep(|sim, _| sim.calls(), |sim, _, n| sim.fail_nth(n, driver_error()));
}

#[test]
fn a_refusal_from_any_call_ends_in_the_right_bytes_or_a_clear_error() {
    sweep(|sim, _| sim.calls(), |sim, _, n| sim.fail_nth(n, refusal()));
}

#[test]
fn any_one_failed_read_ends_in_the_right_bytes_or_a_clear_error() {
    sweep(|_, source| source.reads.load(Relaxed), |_, source, n| source.fail_nth_read(n));
}

#[test]
#[cfg_attr(windows, ignore = "Windows keeps writers from an open model")]
fn a_model_file_that_shrinks_is_named_and_the_rest_is_still_served() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    let model = expert_memory::SyntheticModel::new(vec![vec![4096]; 2], 4).write(&path).unwrap();
    let mut config = cache_of(0);
    config.ram_budget = Some(16 << 10);
    let (sim, timeline) = (sim(4 * KIB), hal::HostTimeline::shared());
    let store = Store::load(sim.clone(), Arc::new(model), &config).unwrap();
    std::fs::File::options().write(true).open(&path).unwrap().set_len(64).unwrap();
    let error = store.fetch(&[id(1, 3)], &timeline).err().unwrap().to_string();
    assert!(
        error.contains("expert 3 of layer 1") && error.contains(path.to_str().unwrap()),
        "{error}"
    );
    store.fetch(&[id(0, 0)], &timeline).unwrap();
    drop(store);
    assert_clean(&sim);
}

#[test]
fn a_source_that_panics_costs_no_slot() {
    let (sim, source, store) = fixed_tiers();
    let (engine, on_file) = (Engine::new(&sim), &source.ids()[12..]);
    let steps: [Step; 3] = [
        &|| engine.layer(&store, on_file),
        &|| store.prefetch(on_file).and_then(|()| engine.layer(&store, on_file)),
        &|| store.lend(1, &engine.timeline)?.give_back(),
    ];
    for step in steps {
        *source.trap.lock() = |_| panic!("a fault in the source");
        assert!(panic::catch_unwind(AssertUnwindSafe(step)).is_err());
        *source.trap.lock() = |_| Ok(());
        store.settle().unwrap();
        assert_eq!(store.report().tiers.vram.experts, 4);
        // Four misses need the whole ring, and push the four on file out of it.
        engine.layer(&store, &source.ids()[4..8]).unwrap();
    }
    engine.verify(&store, &source.ids());
    drop((store, engine));
    assert_clean(&sim);
}

#[test]
fn a_driver_that_grants_nothing_after_a_refused_pin_has_already_granted_the_rest() {
    let (sim, source) = (sim(8 * KIB), Source::uniform(1, 32, 8 * KIB));
    let refused = Arc::new(AtomicBool::new(false));
    let exhausted = refused.clone();
    sim.refuse_pins(move |pin| {
        exhausted.fetch_or(pin.pinned_bytes + pin.len > 128 * KIB, Relaxed);
        exhausted.load(Relaxed)
    });
    let mut config = cache_of(32 * KIB);
    config.max_chunk = Some(16 * KIB);
    let store = Store::load_with_progress(sim.clone(), source.clone(), &config, |_| {
        if refused.load(Relaxed) {
            sim.fail_all(Call::CreateQueue, driver_error);
            sim.fail_all(Call::AllocateDevice, driver_error);
        }
        ControlFlow::Continue(())
    });
    let store = store.unwrap();
    assert_eq!(kinds(&store.report()), [WarningKind::PinRefused]);
    heat(&store, &[id(0, 20)]);
    store.settle().unwrap();
    assert_eq!(store.stats().swaps, 1);
    Engine::new(&sim).verify(&store, &source.ids());
}
