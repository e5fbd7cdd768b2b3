//! The simulator is as strict and as lazy as it says, through the raw traits.

#![allow(clippy::unwrap_used, clippy::undocumented_unsafe_blocks)]

use hostpin_backends::sim::{Call, POISON, Sim};
use hostpin_hal::{Backend, Error, HostPinAllocator, RawCopy, os};

#[test]
fn a_fence_runs_only_the_work_that_it_depends_on() {
    let sim = Sim::new();
    let [a, b, c] = [(); 3].map(|()| sim.create_queue().unwrap());
    let device = sim.allocate_device(4).unwrap();
    unsafe { a.zero(device, 1) }.unwrap();
    b.wait_for(&a.record().unwrap()).unwrap();
    unsafe { a.zero(device + 1, 1) }.unwrap();
    unsafe { b.zero(device + 2, 1) }.unwrap();
    unsafe { c.zero(device + 3, 1) }.unwrap();
    let fence = b.record().unwrap();
    assert_eq!([(); 3].map(|()| fence.is_done().unwrap()), [false; 3]);
    assert_eq!(sim.peek(device, 4).unwrap(), [POISON; 4]);
    assert!(fence.is_done().unwrap());
    assert_eq!(sim.peek(device, 4).unwrap(), [0, POISON, 0, POISON]);
}

#[test]
fn with_no_slow_polls_the_first_one_runs_the_work() {
    let sim = Sim::new();
    sim.set_slow_polls(0);
    let (queue, device) = (sim.create_queue().unwrap(), sim.allocate_device(1).unwrap());
    unsafe { queue.zero(device, 1) }.unwrap();
    assert!(queue.record().unwrap().is_done().unwrap());
    assert_eq!(sim.peek(device, 1).unwrap(), [0]);
}

#[test]
fn the_copies_of_a_batch_have_no_order() {
    let sim = Sim::new();
    let (host, device) = (sim.allocate(2).unwrap(), sim.allocate_device(1).unwrap());
    let queue = sim.create_queue().unwrap();
    unsafe { host.write(1) };
    let winners: Vec<u8> = (0..16)
        .map(|_| {
            let batch = [0, 1].map(|at| RawCopy::new(unsafe { host.add(at) }, device, 1));
            unsafe { queue.upload(&batch) }.unwrap();
            sim.run_all();
            sim.peek(device, 1).unwrap()[0]
        })
        .collect();
    assert!(winners.contains(&0) && winners.contains(&1));
}

#[test]
fn every_breach_of_the_contract_fails_and_is_kept() {
    let (sim, page) = (Sim::new(), os::page_size());
    let pages = os::Mapping::new(4 * page, false).unwrap();
    let at = |offset| unsafe { pages.start().add(offset) };
    let (queue, device) = (sim.create_queue().unwrap(), sim.allocate_device(page).unwrap());
    let upload = |host, device, len| unsafe { queue.upload(&[RawCopy::new(host, device, len)]) };
    let mut count = 0;
    let mut breach = |result: Result<(), Error>, words: &str| {
        assert!(matches!(result, Err(Error::Invalid(_))), "{words}");
        assert!(sim.violations()[count].contains(words), "{:?}", sim.violations());
        count += 1;
    };
    unsafe {
        sim.register(at(page), page).and(sim.register(at(2 * page), page)).unwrap();
        breach(sim.allocate(0).map(drop), "zero");
        breach(upload(at(0), device, 0), "zero");
        breach(sim.register(at(0), 2 * page), "overlap");
        breach(sim.register(at(1), page), "whole pages");
        for edge in 1..=3 {
            breach(upload(at(edge * page - 1), device, 2), "edge");
        }
        breach(upload(at(page), device + 1, page), "not inside one device allocation");
        breach(sim.free(at(page), page), "no allocated chunk");
        upload(at(page), device, 1).unwrap();
        breach(sim.unregister(at(page), page), "work pending");
        breach(sim.free_device(device, page), "work pending");
        sim.run_all();

        let freed = sim.allocate(page).unwrap();
        upload(freed, device, 1).unwrap();
        sim.run_all();
        sim.free(freed, page).unwrap();
        assert_eq!([freed.read(), freed.add(1).read()], [POISON, 0]);
        breach(upload(freed, device, 1), "freed memory");
        breach(sim.free(freed, page), "no allocated chunk");
        sim.free_device(device, page).unwrap();
        breach(sim.free_device(device, page), "no allocation");
    }
    assert_eq!((sim.live().pinned_bytes(), sim.live().queues), (2 * page, 1));
}

#[test]
fn the_chosen_calls_fail_and_no_others() {
    let sim = Sim::new();
    sim.fail_nth(1, Error::Unsupported("once"));
    assert_eq!([(); 3].map(|()| sim.free_vram().is_ok()), [true, false, true]);
    sim.fail_all(Call::FreeVram, || Error::Unsupported("always"));
    assert!(sim.free_vram().is_err() && sim.free_vram().is_err() && sim.create_queue().is_ok());
    sim.heal();
    assert!(sim.free_vram().is_ok());
    sim.lose_device();
    assert!(matches!(sim.allocate(1), Err(Error::DeviceLost { .. })));
    assert_eq!((sim.calls(), sim.calls_of(Call::FreeVram)), (8, 6));
}

#[test]
fn a_terabyte_of_zeroed_vram_takes_no_ram() {
    let sim = Sim::with_vram(1 << 40);
    let device = sim.allocate_device(1 << 40).unwrap();
    unsafe { sim.create_queue().unwrap().zero(device, 1 << 40) }.unwrap();
    sim.run_all();
    assert_eq!(sim.peek(device + (1 << 39), 2).unwrap(), [0; 2]);
    assert!(sim.allocate_device(1).is_err_and(|error| error.is_refusal()));
}
