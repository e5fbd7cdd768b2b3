//! Steps that go right, and what may happen around them.

use super::*;

#[test]
fn repeats_and_padding_resolve_in_both_widths_and_each_miss_crosses_once() {
    for (way, width) in
        WAYS.into_iter().flat_map(|it| [(it, IdWidth::Bits32), (it, IdWidth::Bits64)])
    {
        let mut scene = scene(way, |_, config| config.swaps.per_round = 0);
        scene.decoder = Decoder::new(&scene.sim, &scene.store, 6, width).unwrap();
        let slots = scene.decoder.token(&[&[9, 0, -1, 9, 12, 0], &[]]).unwrap();
        assert!(slots[0] == slots[3] && slots[1] == slots[5] && slots[0] != slots[4], "{slots:?}");
        assert_eq!([slots[2], slots[6], slots[11]], [-1; 3]);
        let stats = scene.store.stats();
        assert_eq!((stats.tokens, stats.lookups, stats.hits), (1, 5, 2));
        assert_eq!(
            [stats.uploaded_bytes, stats.bytes_from_pinned],
            [2, 3].map(|it| it * SIZE as u64)
        );
        assert_eq!(
            scene.store.profile().unwrap().counts().find(|it| it.0 == id(0, 9)).unwrap().1,
            2.0
        );
        scene.end();
    }
}

#[test]
fn a_hot_miss_keeps_its_slot_and_a_batch_evicts_nothing() {
    for way in WAYS {
        let mut scene = scene(way, |_, _| ());
        (0..4).for_each(|_| _ = scene.decoder.token(&[&[], &[]]).unwrap());
        scene.store.begin_batch().unwrap();
        scene.decoder.token(&[&[9], &[]]).unwrap();
        let before = scene.store.stats();
        assert_eq!(before.swaps, 0);

        let slot = scene.decoder.token(&[&[10], &[]]).unwrap()[0];
        assert_eq!(scene.decoder.token(&[&[10], &[]]).unwrap()[0], slot);
        let after = scene.store.stats();
        assert_eq!((after.hits - before.hits, after.swaps - before.swaps), (1, 1), "{way:?}");
        assert_eq!(after.uploaded_bytes - before.uploaded_bytes, SIZE as u64);
        scene.end();
    }
}

#[test]
fn a_call_that_names_much_of_a_layer_evicts_nothing() {
    let mut scene = scene(Way::Kernel, |_, config| config.ring_slots = 16.try_into().ok());
    scene.decoder = Decoder::new(&scene.sim, &scene.store, 12, IdWidth::Bits32).unwrap();
    (0..4).for_each(|_| _ = scene.decoder.token(&[&[], &[]]).unwrap());
    scene.decoder.token(&[&Vec::from_iter(4..16), &[9]]).unwrap();
    assert_eq!(scene.store.stats().swaps, 0);
    scene.decoder.token(&[&[], &[10]]).unwrap();
    assert!(scene.store.stats().swaps > 0);
    scene.end();
}

#[test]
fn hits_are_within_a_point_of_those_of_fetch() {
    let source = Source::uniform(16, 64, 256);
    let trace =
        Trace::synthetic(expert_memory::ExpertSource::catalog(&*source), 150, 6, 1).unwrap();
    let rate = |resolves: bool| {
        let (sim, mut config) = (sim(KIB), cache_of(256 * 256));
        config.resolve = true;
        let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
        let mut decoder = Decoder::new(&sim, &store, 6, IdWidth::Bits32).unwrap();
        for layers in trace.tokens() {
            if resolves {
                let ids =
                    |it: &[expert_memory::ExpertId]| it.iter().map(|id| id.expert.into()).collect();
                let layers: Vec<Vec<i64>> = layers.map(ids).collect();
                decoder.token(&Vec::from_iter(layers.iter().map(Vec::as_slice))).unwrap();
            } else {
                decode(&store, &Vec::from_iter(layers.flatten().copied()), 1);
            }
            store.settle().unwrap();
        }
        assert!(store.stats().swaps > 100);
        store.stats().hits as f64 / store.stats().lookups as f64
    };
    let (resolved, fetched) = (rate(true), rate(false));
    assert!((resolved - fetched).abs() < 0.01, "{resolved} and {fetched}");
}

#[test]
fn one_graph_stays_right_on_every_tier_through_swaps_loans_leases_and_resizing() {
    for (seed, layout) in (0..12).zip([Layout::MappedBanks, Layout::PlainBanks].into_iter().cycle())
    {
        let (sim, source) =
            (sim(SIZE), Source::new(&[vec![3000, 900], vec![7000], vec![3900]], 24));
        let mut config = cache_of(80 * KIB);
        layout.apply(&sim, &mut config);
        (config.resolve, config.ring_slots) = (true, 8.try_into().ok());
        (config.ram_budget, config.max_chunk) = (Some(180 << 10), Some(16 * KIB));
        (config.swaps.half_life, config.mirror) = (4.0, seed % 3 == 0);
        sim.refuse_pins(|pin| pin.pinned_bytes + pin.len > 260 * KIB);
        let store = Store::load(sim.clone(), source.clone(), &config).unwrap();
        let tiers = store.report().tiers;
        let counts = [tiers.vram, tiers.pinned, tiers.pageable, tiers.file].map(|it| it.experts);
        assert!(store.can_capture() && !counts.contains(&0), "{counts:?}");

        let mut decoder = Decoder::new(&sim, &store, 5, IdWidth::Bits32).unwrap();
        let (engine, mut rng) = (Engine::new(&sim), fastrand::Rng::with_seed(seed));
        let (mut loan, mut lease) = (None, None);
        for token in 0..150 {
            let mut route =
                || [(); 5].map(|()| (token / 8 + rng.i64(0..10).min(rng.i64(0..24))) % 24);
            let layers = [route(), route(), route()];
            decoder.token(&layers.each_ref().map(|it| &it[..])).unwrap();
            lease.iter().for_each(|lease| engine.compute(lease));
            let some = [(); 2].map(|()| id(rng.u32(..3), rng.u32(..24)));
            match rng.u8(..12) {
                0 if loan.take().is_none() => {
                    loan = store.lend(rng.u64(1..20 << 10), &engine.timeline).ok();
                    loan.iter().for_each(|loan| scribble(&engine, loan));
                }
                1 => match store.resize(rng.u64(30 << 10..120 << 10)) {
                    Ok(_) | Err(Error::Busy(_)) => {}
                    Err(error) => panic!("{error}"),
                },
                2 if lease.take().is_none() => lease = store.fetch(&some, &engine.timeline).ok(),
                3 => store.prefetch(&some[..1]).unwrap(),
                4 => engine.layer(&store, &some[..1]).unwrap(),
                _ => {}
            }
        }
        let stats = store.stats();
        assert!(stats.swaps > 20 && stats.staged_bytes > 0 && stats.hits > 200, "{stats:?}");
        drop((loan, lease));
        engine.verify(&store, &source.ids());
        drop((decoder, store, engine));
        assert_clean(&sim);
    }
}

#[test]
fn an_expert_larger_than_all_bounce_buffers_passes_through_them() {
    let (sim, source) = (sim(SIZE), Source::uniform(1, 4, MIB + 4096));
    let mut config = cache_of(0);
    (config.resolve, config.ram_budget, config.threads) = (true, Some(0), 4.try_into().ok());
    sim.refuse_pins(|pin| pin.len > 400 * KIB);
    let store = Store::load(sim.clone(), source, &config).unwrap();
    assert!(store.can_capture());
    Decoder::new(&sim, &store, 3, IdWidth::Bits32).unwrap().token(&[&[3, 0, 2]]).unwrap();
    assert_eq!(store.stats().staged_bytes, 3 * (MIB as u64 + 4096));
    drop(store);
    assert_clean(&sim);
}

#[test]
fn during_a_step_whatever_would_move_a_slot_is_refused_and_so_is_another_stream() {
    for way in WAYS {
        let scene = scene(way, |_, _| ());
        let (store, other) = (&scene.store, Engine::new(&scene.sim).timeline);
        let outside = "must be captured, or in a step and on that step's stream";
        let resolve = |timeline| store.resolve(0, &scene.decoder.routing(0), timeline).unwrap_err();
        assert!(resolve(scene.decoder.timeline()).to_string().contains(outside));

        let step = store.begin_step(scene.decoder.timeline()).unwrap();
        let answers = [
            store.begin_step(&other).map(drop),
            store.fetch(&[id(0, 9)], &other).map(drop),
            store.lease(&[id(0, 0)], &other).map(drop),
            store.prefetch(&[id(0, 9)]),
            store.lend(1, &other).map(drop),
            store.resize(0).map(drop),
            store.settle(),
            store.end_token(),
            store.begin_batch(),
        ];
        for answer in answers {
            assert!(matches!(answer, Err(Error::Busy(Busy::Step))), "{answer:?}");
        }
        assert!(resolve(&other).to_string().contains(outside));
        store.advance().unwrap();
        drop(step);
        assert_eq!(store.stats().tokens, 1);
        scene.end();
    }
}

#[test]
fn without_the_kernel_there_is_a_warning_and_a_capture_is_refused() {
    let no_alias = |sim: &Sim, _: &mut Config| {
        sim.set_kernels(true);
        sim.set_alias_offset(None);
    };
    for scene in [scene(Way::Host, |_, _| ()), scene(Way::Host, no_alias)] {
        assert_eq!(kinds(&scene.store.report()), [WarningKind::GraphsOff]);
        let timeline = scene.decoder.timeline();
        timeline.begin_capture().unwrap();
        let error = scene.store.resolve(0, &scene.decoder.routing(0), timeline).unwrap_err();
        assert!(error.to_string().contains("capturing a resolve that goes by the host"), "{error}");
        timeline.end_capture().unwrap();
        scene.end();
    }
}

#[test]
fn on_the_host_backend_slots_are_plain_memory_and_nothing_is_downgraded() {
    let mut config = cache_of(2 * SIZE);
    config.resolve = true;
    let store = Store::load(Host::new(), Source::uniform(1, 8, SIZE), &config).unwrap();
    assert_eq!((store.can_capture(), kinds(&store.report())), (false, vec![]));
    let (ids, mut slots, timeline) = ([7_i32, -1, 0], [9_i32; 3], HostTimeline::shared());
    let (from, to) = (ids.as_ptr().expose_provenance(), slots.as_mut_ptr().expose_provenance());
    // SAFETY: on this backend the arrays are device memory, and the work is over with each call.
    let routing = unsafe { Routing::new(from as u64, to as u64, 3, IdWidth::Bits32) }.unwrap();
    let step = store.begin_step(&timeline).unwrap();
    store.resolve(0, &routing, &timeline).unwrap();
    step.finish().unwrap();
    let lease = store.fetch(&[id(0, 7), id(0, 0)], &timeline).unwrap();
    assert!(lease.slots().eq([slots[0], slots[2]].map(|it| Some(it as u32))) && slots[1] == -1);
}

#[test]
fn threads_that_take_turns_with_steps_fail_none_of_each_others() {
    for way in WAYS {
        let scene = scene(way, |_, _| ());
        let take_turns = || {
            let timeline = Engine::new(&scene.sim).timeline;
            let steps = std::iter::repeat_with(|| scene.store.begin_step(&timeline)).flatten();
            steps.take(2000).for_each(|step| step.finish().unwrap());
        };
        thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(take_turns)));
        assert_eq!(scene.store.stats().tokens, 4000);
        scene.end();
    }
}

#[test]
fn the_cache_follows_free_vram_between_steps_that_never_pause() {
    let (sim, source) = (Sim::with_vram(256 << 20), Source::hollow(&[8 * MIB], 24));
    let mut config = config();
    (config.resolve, config.follow_free_vram) = (true, true);
    (config.vram_reserve, config.ring_slots) = (32 << 20, 1.try_into().ok());
    let backend: Arc<dyn Backend> = sim.clone();
    let store = Store::load(backend.clone(), source, &config).unwrap();
    let (stream, before) = (Queue::for_kernels(&backend).unwrap(), store.report().tiers.vram);
    let mut step = store.begin_step(stream.timeline()).unwrap();
    let free = backend.free_vram().unwrap().usable_bytes() as usize;
    let _other_program = DeviceBuffer::allocate(&backend, free - MIB).unwrap();
    while store.report().tiers.vram == before {
        thread::sleep(Duration::from_millis(20));
        step.finish().unwrap();
        step = store.begin_step(stream.timeline()).unwrap();
    }
    assert!(backend.free_vram().unwrap().usable_bytes() >= 32 << 20);
    drop(step);
    assert_eq!(tier(&store, id(0, 0)), Tier::Vram);
}

#[cfg(target_os = "linux")]
#[test]
fn between_steps_the_doorbells_thread_sleeps() {
    use std::{fs, sync::Mutex};
    static THREAD: Mutex<Option<std::path::PathBuf>> = Mutex::new(None);
    let mut scene = scene(Way::Kernel, |_, config| {
        (config.ram_budget, config.threads) = (Some(0), 1.try_into().ok());
        config.swaps.per_round = 0;
    });
    *scene.source.trap.lock() = |_| {
        *THREAD.lock().unwrap() = Some(fs::canonicalize("/proc/thread-self")?);
        Ok(())
    };
    scene.decoder.token(&[&[9], &[]]).unwrap();
    let thread = THREAD.lock().unwrap().take().unwrap();
    let read = |name| fs::read_to_string(thread.join(name)).unwrap();
    assert_eq!(read("comm"), "hostpin-misses\n");
    // A thread that polls or naps is never found asleep twice with no switch in between.
    let state = || {
        thread::sleep(Duration::from_millis(20));
        let status = read("status");
        Vec::from_iter(
            status
                .lines()
                .filter(|it| it.contains("State") || it.contains("ctxt"))
                .map(String::from),
        )
    };
    assert!((0..100).any(|_| {
        let first = state();
        first[0].contains("sleeping") && first == state()
    }));
}
