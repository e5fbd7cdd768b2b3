//! Bad ids, bad arguments, and sources and drivers that fail.

use super::*;

#[test]
fn a_bad_id_fails_its_step_and_no_other() {
    for way in WAYS {
        let mut scene = scene(way, |_, _| ());
        for (bad, message) in [
            (16, "there is no expert 16 of layer 1 here"),
            (-2, "there is no expert -2 of layer 1 here"),
            (1 << 32, "there is no expert 4294967296 of layer 1 here"),
            (i64::MIN, "there is no expert -9223372036854775808 of layer 1 here"),
        ] {
            let error = scene.decoder.token(&[&[0, 9], &[10, bad, 1]]).unwrap_err();
            assert_eq!(error.to_string(), message);
            scene.decoder.token(&[&[0, 9], &[10, 1]]).unwrap();
        }
        scene.end();
    }
}

#[test]
fn an_expert_of_another_rank_is_unknown() {
    for way in WAYS {
        let held = |_: &Sim, config: &mut Config| {
            config.experts = Some([block(0..2, 0..4), block(0..2, 8..12)].concat());
        };
        let mut scene = scene(way, held);
        scene.decoder.token(&[&[0, 11], &[8]]).unwrap();
        for other in [5, 13] {
            let error = scene.decoder.token(&[&[0, other], &[]]).unwrap_err();
            assert!(
                matches!(error, Error::UnknownExpert(it) if it == id(0, other as u32)),
                "{error}"
            );
        }
    }
}

#[test]
fn more_misses_than_the_ring_has_slots_fail_that_step() {
    for way in WAYS {
        let mut scene = scene(way, |_, _| ());
        let error = scene.decoder.token(&[&[8, 9, 10, 11, 12, 0], &[]]).unwrap_err();
        assert!(matches!(error, Error::RingTooSmall { misses: 5, slots: 4, .. }), "{error}");
        scene.decoder.token(&[&[8, 9, 10, 11, 11, 0], &[]]).unwrap();
        scene.end();
    }
}

#[test]
fn a_failed_read_is_the_steps_error_and_leaves_no_half_written_expert_cached() {
    for way in WAYS {
        let mut scene = scene(way, all_on_file);
        // The cached experts grow cold, so that the miss is given the slot of one.
        (0..4).for_each(|_| _ = scene.decoder.token(&[&[], &[]]).unwrap());
        *scene.source.trap.lock() =
            |it| if it == id(0, 9) { Err(io::Error::other("injected")) } else { Ok(()) };
        let error = scene.decoder.token(&[&[8, 9], &[10]]).unwrap_err();
        assert_eq!(error.to_string(), "reading expert 9 of layer 0: injected");
        *scene.source.trap.lock() = |_| Ok(());
        scene.decoder.token(&[&[8, 9], &[10]]).unwrap();
        scene.store.settle().unwrap();
        assert_eq!(scene.store.report().tiers.vram.experts, 8);
        scene.end();
    }
}

#[test]
fn a_source_that_panics_does_so_in_the_engines_thread() {
    let mut scene = scene(Way::Kernel, all_on_file);
    *scene.source.trap.lock() = |_| panic!("a fault in the source");
    assert!(panic::catch_unwind(AssertUnwindSafe(|| scene.decoder.token(&[&[9], &[]]))).is_err());
    *scene.source.trap.lock() = |_| Ok(());
    scene.end();
}

#[test]
fn a_read_that_hangs_times_out_and_its_late_bytes_go_nowhere() {
    static HANGS: AtomicBool = AtomicBool::new(true);
    let mut scene = scene(Way::Kernel, all_on_file);
    // The miss is given a slot, which the failure leaves empty and nobody must try to fill.
    (0..4).for_each(|_| _ = scene.decoder.token(&[&[], &[]]).unwrap());
    *scene.source.trap.lock() = |_| {
        while HANGS.load(Relaxed) {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    };
    let error = scene.decoder.token(&[&[9], &[10]]).unwrap_err();
    assert!(matches!(error, Error::Busy(Busy::SlowRead)), "{error}");
    // What needs no read goes on meanwhile.
    (0..2).for_each(|_| _ = scene.decoder.token(&[&[3], &[3]]).unwrap());
    // So does settling, whose own reads return.
    *scene.source.trap.lock() = |_| Ok(());
    scene.store.settle().unwrap();
    HANGS.store(false, Relaxed);
    scene.end();
}

#[test]
fn a_graph_that_is_launched_outside_a_step_writes_no_slot_and_is_reported() {
    let mut scene = scene(Way::Kernel, |_, _| ());
    scene.decoder.token(&[&[9, -1], &[10]]).unwrap();
    let before = scene.store.stats();
    assert_eq!(scene.decoder.launch_alone(&[&[11, -1, 0], &[]])[..3], [0, -1, 0]);
    let error = scene.decoder.token(&[&[], &[]]).unwrap_err();
    assert_eq!(error.to_string(), "a graph that resolves was launched outside a step");
    assert_eq!(scene.store.stats().lookups, before.lookups);
    scene.end();
}

#[test]
fn arrays_that_cannot_be_right_are_refused_and_so_is_a_foreign_stream() {
    // SAFETY: none of them is resolved.
    let refusal = |ids, slots, count| unsafe { Routing::new(ids, slots, count, IdWidth::Bits64) };
    for (routing, cause) in [
        (refusal(0, 64, 1), "null"),
        (refusal(4, 64, 1), "aligned to 8 bytes"),
        (refusal(64, 72, 2), "overlap"),
        (refusal(8, 1 << 40, usize::MAX), "more than the 16777216"),
    ] {
        assert!(routing.unwrap_err().to_string().contains(cause), "{cause}");
    }

    let scene = scene(Way::Kernel, |_, _| ());
    for foreign in [HostTimeline::shared(), Engine::new(&Sim::new()).timeline] {
        let error = scene.store.begin_step(&foreign).unwrap_err().to_string();
        assert!(error.contains("a stream of the store's own backend"), "{error}");
    }
    let error = scene.store.resolve(2, &scene.decoder.routing(0), scene.decoder.timeline());
    assert!(error.unwrap_err().to_string().contains("no expert of layer 2"));
    let plain = Store::load(scene.sim.clone(), scene.source.clone(), &cache_of(0)).unwrap();
    let error = plain.begin_step(scene.decoder.timeline()).unwrap_err();
    assert_eq!(error.to_string(), "the store was loaded without `resolve`");
    drop(plain);
    scene.end();
}

#[test]
fn a_step_whose_end_cannot_be_waited_for_is_ended_by_the_first_call_that_can() {
    let scene = scene(Way::Kernel, |_, _| ());
    let (store, timeline) = (&scene.store, scene.decoder.timeline());
    let step = store.begin_step(timeline).unwrap();
    scene.sim.fail_all(Call::Wait, driver_error);
    assert!(step.finish().unwrap_err().to_string().contains("injected"));
    assert!(matches!(store.resize(0), Err(Error::Busy(_))));
    scene.sim.heal();

    let step = store.begin_step(timeline).unwrap();
    timeline.begin_capture().unwrap();
    assert!(step.finish().unwrap_err().to_string().contains("being captured"));
    timeline.end_capture().unwrap();
    store.fetch(&[id(0, 9)], timeline).unwrap();
    scene.end();
}

#[test]
fn a_failed_step_ends_no_token_and_is_still_a_batch_when_it_is_run_again() {
    for way in WAYS {
        let mut scene = scene(way, |_, _| ());
        (0..4).for_each(|_| _ = scene.decoder.token(&[&[], &[]]).unwrap());
        scene.store.begin_batch().unwrap();
        scene.decoder.token(&[&[99], &[]]).unwrap_err();
        scene.decoder.token(&[&[9], &[]]).unwrap();
        assert_eq!((scene.store.stats().tokens, scene.store.stats().swaps), (5, 0));
        scene.end();
    }
}

#[test]
fn write_backs_that_fail_are_a_warning_and_fail_no_step() {
    for way in WAYS {
        let scene = scene(way, |_, config| config.swaps.per_round = 1);
        scene.sim.fail_all(Call::Download, driver_error);
        // The layers take turns to be the coldest.
        for layer in [0, 0, 0, 1, 1, 1] {
            scene.store.lease(&block(layer..layer + 1, 0..4), &HostTimeline::shared()).unwrap();
            scene.store.begin_step(scene.decoder.timeline()).unwrap().finish().unwrap();
        }
        assert!(kinds(&scene.store.report()).contains(&WarningKind::NotAdapting), "{way:?}");
        scene.sim.heal();
        scene.end();
    }
}

#[test]
fn a_failing_fence_on_a_ring_slot_costs_one_step_and_that_slot() {
    let mut scene = scene(Way::Kernel, |_, config| config.swaps.per_round = 0);
    let fails = Arc::new(AtomicBool::new(true));
    scene.store.fetch(&[id(0, 15)], &(Arc::new(Faulty(fails.clone())) as _)).unwrap();
    scene.decoder.token(&[&[0], &[]]).unwrap_err();
    scene.decoder.token(&[&[0, 8, 9, 10], &[]]).unwrap();
    fails.store(false, Relaxed);
    scene.decoder.token(&[&[8, 9, 10, 11], &[]]).unwrap();
    scene.end();
}

#[test]
fn a_ring_that_leases_hold_is_busy_and_not_too_small() {
    for way in WAYS {
        let mut scene = scene(way, |_, config| config.swaps.per_round = 0);
        let lease = scene.store.fetch(&block(0..1, 8..11), &HostTimeline::shared()).unwrap();
        scene.decoder.token(&[&[], &[8]]).unwrap();
        let error = scene.decoder.token(&[&[], &[9, 10]]).unwrap_err();
        assert!(matches!(error, Error::Busy(Busy::RingLeased)), "{error}");
        drop(lease);
        scene.end();
    }
}

#[test]
fn memory_that_another_backend_pinned_is_not_given_to_a_kernel() {
    let (ours, other) = (sim(SIZE), sim(SIZE) as Arc<dyn hal::HostPinAllocator>);
    let layers = vec![hal::resolve::Layer::new(0, 256, vec![(0, 0)])];
    let pin = |len| hal::HostBuffer::allocate(&other, len);
    let error = hal::resolve::Table::new(&(ours.clone() as _), layers, pin).err().unwrap();
    assert_eq!(error.to_string(), "a device alias is not supported");
    assert_clean(&ours);
}

#[test]
fn a_lost_device_fails_the_step_and_every_later_call() {
    let scene = scene(Way::Kernel, |_, _| ());
    let step = scene.store.begin_step(scene.decoder.timeline()).unwrap();
    scene.sim.lose_device();
    for answer in [step.finish(), scene.store.settle()] {
        assert!(matches!(answer, Err(Error::Backend(hal::Error::DeviceLost { .. }))), "{answer:?}");
    }
}

#[test]
fn any_one_failed_driver_call_fails_one_step_at_most() {
    let run = |nth: Option<u64>| {
        let mut scene = scene(Way::Kernel, |_, config| config.ram_budget = Some(14 * SIZE as u64));
        let first = scene.sim.calls();
        nth.into_iter().for_each(|nth| scene.sim.fail_nth(nth, driver_error()));
        let answers = [8, 8, 15, 12].map(|it| scene.decoder.token(&[&[it, it - 1], &[it]]));
        let failures: Vec<_> = answers.into_iter().filter_map(Result::err).collect();
        assert!(failures.len() <= 1, "{nth:?}: {failures:?}");
        assert!(
            failures.iter().all(|error| error.to_string().contains("injected")),
            "{failures:?}"
        );
        let calls = scene.sim.calls() - first;
        scene.sim.heal();
        scene.end();
        (calls, failures.len())
    };
    let reported: usize = (0..run(None).0).map(|nth| run(Some(nth)).1).sum();
    assert!(reported > 10);
}

#[test]
fn a_driver_call_that_fails_in_the_self_test_leaks_nothing() {
    let load = |sim: &Arc<Sim>| {
        let mut config = cache_of(0);
        config.resolve = true;
        Store::load(sim.clone(), Source::uniform(1, 2, SIZE), &config).map(|it| it.can_capture())
    };
    let counted = sim(SIZE);
    assert!(load(&counted).unwrap());
    let by_host = (0..counted.calls()).filter(|&nth| {
        let sim = sim(SIZE);
        sim.fail_nth(nth, driver_error());
        let loaded = load(&sim);
        assert_clean(&sim);
        matches!(loaded, Ok(false))
    });
    assert!(by_host.count() > 10);
}
