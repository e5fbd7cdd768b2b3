//! The owning types keep memory valid whatever safe code and the driver do. These run under Miri.

#![allow(clippy::unwrap_used)]

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Once},
    thread,
};

use hostpin_backends::sim::{Call, POISON, Sim};
use hostpin_hal::{
    Backend, CopyOp, DeviceBuffer, Error, Hold, HostBuffer, HostMemory, HostPinAllocator,
    HostTimeline, Queue, Timeline, Transfer, os,
};

struct Rig {
    sim: Arc<Sim>,
    backend: Arc<dyn Backend>,
    pins: Arc<dyn HostPinAllocator>,
    queue: Queue,
}

impl Rig {
    fn new() -> Self {
        let sim = Sim::new();
        let backend: Arc<dyn Backend> = sim.clone();
        Self { queue: Queue::new(&backend).unwrap(), pins: sim.clone(), sim, backend }
    }

    fn pinned(&self, bytes: &[u8]) -> HostBuffer {
        let mut buffer = HostBuffer::allocate(&self.pins, bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    fn source(&self, bytes: &[u8]) -> Arc<HostBuffer> {
        Arc::new(self.pinned(bytes))
    }

    fn slot(&self, len: usize) -> Transfer<DeviceBuffer> {
        Transfer::new(DeviceBuffer::allocate(&self.backend, len).unwrap())
    }

    fn uploading(&self, bytes: &[u8]) -> Transfer<DeviceBuffer> {
        let mut slot = self.slot(bytes.len());
        self.queue.upload([CopyOp::new(&self.source(bytes), &mut slot)]).unwrap();
        slot
    }

    /// Pinned chunks and device allocations.
    fn live(&self) -> (usize, usize) {
        let live = self.sim.live();
        (live.pins.len(), live.device.len())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        assert!(
            thread::panicking() || self.sim.violations().is_empty(),
            "{:?}",
            self.sim.violations()
        );
    }
}

fn fault() -> Error {
    Error::Driver { call: "test", code: 1 }
}

fn invalid<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Invalid(_)))
}

#[test]
fn a_copy_owns_its_source_until_its_fence_has_passed() {
    let rig = Rig::new();
    let (mut source, mut slot) = (rig.source(b"abcd"), rig.slot(4));
    let hold = rig.queue.upload([CopyOp::new(&source, &mut slot)]).unwrap();
    assert!(!hold.poll().unwrap());
    assert!(Arc::get_mut(&mut source).is_none());
    while !slot.poll().unwrap() {}
    assert!(hold.is_released());
    Arc::get_mut(&mut source).unwrap().fill(0);
    assert_eq!(rig.sim.peek(slot.address(), 4).unwrap(), b"abcd");
}

#[test]
fn dropping_a_copy_waits_and_then_frees() {
    let rig = Rig::new();
    let slot = rig.uploading(b"abcd");
    assert_eq!(rig.live(), (1, 1));
    drop(slot);
    assert_eq!(rig.live(), (0, 0));
}

#[test]
fn forgetting_a_copy_leaks_both_ends() {
    let rig = Rig::new();
    let slot = rig.uploading(b"abcd");
    let address = slot.address();
    mem::forget(slot);
    let source = Arc::new(rig.uploading(b"efgh").finish().unwrap());
    let mut target = Transfer::new(HostBuffer::map(4, false).unwrap());
    mem::forget(rig.queue.download([CopyOp::new(&source, &mut target)]).unwrap());
    mem::forget(target);
    drop(source);
    rig.sim.run_all();
    assert_eq!(rig.live(), (1, 2));
    assert_eq!(rig.sim.peek(address, 4).unwrap(), b"abcd");
}

#[test]
fn a_copy_whose_end_cannot_be_known_is_leaked() {
    for call in [Call::Wait, Call::Record] {
        let rig = Rig::new();
        rig.sim.fail_all(call, fault);
        assert!(rig.uploading(b"abcd").finish().is_err());
        assert_eq!(rig.live(), (1, 1));
        rig.sim.run_all();
    }
}

#[test]
fn a_backend_that_panics_frees_nothing_in_flight() {
    let rig = Rig::new();
    let panics_at = |call, step: &dyn Fn()| {
        let first = Once::new();
        rig.sim.fail_all(call, move || {
            first.call_once_force(|state| assert!(state.is_poisoned(), "a fault in the backend"));
            fault()
        });
        assert!(panic::catch_unwind(AssertUnwindSafe(step)).is_err());
        rig.sim.heal();
    };
    let hold = || Hold::new(rig.queue.timeline().clone(), vec![rig.source(b"abcd")]);
    panics_at(Call::Record, &|| drop(hold()));
    assert_eq!(rig.live(), (1, 0));
    panics_at(Call::Wait, &|| drop(hold()));
    assert_eq!(rig.live(), (2, 0));
    panics_at(Call::Wait, &|| drop(rig.uploading(b"abcd")));
    assert_eq!(rig.live(), (3, 1));
    rig.sim.run_all();
}

#[test]
fn a_lost_device_fails_the_wait_and_frees_nothing_in_flight() {
    let rig = Rig::new();
    let slot = rig.uploading(b"abcd");
    rig.sim.lose_device();
    assert!(matches!(slot.finish(), Err(Error::DeviceLost { .. })));
    assert_eq!(rig.live(), (1, 1));
}

#[test]
fn any_one_failed_call_ends_in_the_right_bytes_or_an_error_and_leaks_nothing() {
    let round_trip = |rig: &Rig| -> Result<Vec<u8>, Error> {
        let mut pages = HostBuffer::map(os::page_size(), false)?;
        pages[..4].copy_from_slice(b"abcd");
        let source = Arc::new(pages.register_front(&rig.pins, os::page_size())?);
        let mut device = DeviceBuffer::allocate(&rig.backend, 8)?;
        let mut slots = [device.split_front(4)?, device].map(Transfer::new);
        Queue::new(&rig.backend)?.zero(&mut slots[1])?;
        rig.queue.upload(slots.iter_mut().map(|slot| CopyOp::new(&source, slot).only(0..4)))?;
        let [_, slot] = slots;
        let mut target = Transfer::new(HostBuffer::allocate(&rig.pins, 4)?);
        rig.queue.download([CopyOp::new(&Arc::new(slot.finish()?), &mut target)])?;
        Ok(target.wait()?.to_vec())
    };
    let clean = Rig::new();
    assert_eq!(round_trip(&clean).unwrap(), b"abcd");
    let mut errors = 0;
    for n in 0..clean.sim.calls() {
        let rig = Rig::new();
        rig.sim.fail_nth(n, fault());
        match round_trip(&rig) {
            Ok(bytes) => assert_eq!(bytes, b"abcd", "call {n}"),
            Err(_) => errors += 1,
        }
        assert_eq!(rig.live(), (0, 0), "call {n}");
    }
    assert!(errors >= 10, "{errors}");
}

#[test]
fn a_write_from_a_second_queue_comes_after_the_first() {
    let rig = Rig::new();
    let mut slot = rig.uploading(b"abcd");
    let second = Queue::new(&rig.backend).unwrap();
    let hold = second.upload([CopyOp::new(&rig.source(b"XY"), &mut slot).at(1)]).unwrap();
    assert_eq!(rig.sim.calls_of(Call::Wait), 0, "the host blocked");
    hold.wait().unwrap();
    assert_eq!(rig.sim.peek(slot.address(), 4).unwrap(), b"aXYd");
}

#[test]
fn an_engine_sees_a_copy_only_if_it_is_ordered_after_it() {
    let rig = Rig::new();
    let (slot, stream) = (rig.uploading(b"abcd"), rig.sim.stream());
    let (seen, reads) = std::sync::mpsc::channel();
    let launch = || {
        let seen = seen.clone();
        stream.read(slot.address(), 4, move |bytes| seen.send(bytes.to_vec()).unwrap()).unwrap();
    };
    launch();
    slot.order_before(&(stream.clone() as Arc<dyn Timeline>)).unwrap();
    launch();
    stream.synchronize();
    assert_eq!(reads.try_iter().collect::<Vec<_>>(), [[POISON; 4], *b"abcd"]);
}

#[test]
fn an_engine_on_the_cpu_waits_by_blocking() {
    let rig = Rig::new();
    let slot = rig.uploading(b"abcd");
    slot.order_before(&HostTimeline::shared()).unwrap();
    assert_eq!(rig.sim.peek(slot.address(), 4).unwrap(), b"abcd");
}

#[test]
fn a_hold_keeps_memory_for_a_kernel_that_reads_it_by_alias() {
    let rig = Rig::new();
    let (mut chunk, stream) = (rig.pinned(b"abcd"), rig.sim.stream());
    drop(chunk.split_front(1).unwrap());
    let (seen, reads) = std::sync::mpsc::channel();
    let report = move |bytes: &[u8]| seen.send(bytes.to_vec()).unwrap();
    stream.read(chunk.device_alias().unwrap(), 3, report).unwrap();
    let hold = Hold::new(stream, vec![Arc::new(chunk)]);
    drop(hold.clone());
    assert_eq!(rig.live(), (1, 0));
    drop(hold);
    assert_eq!((reads.try_recv().unwrap(), rig.live()), (b"bcd".to_vec(), (0, 0)));
}

#[test]
fn only_neighbours_of_one_allocation_join() {
    let rig = Rig::new();
    let mut rest = rig.pinned(b"abcdef");
    let [mut first, second] = [(); 2].map(|()| rest.split_front(2).unwrap());
    let rest = first.join(rest).unwrap_err();
    assert!(first.join(second).is_ok() && first.join(rest).is_ok());
    assert_eq!(&*first, b"abcdef");
    assert!(invalid(first.split_front(7)));

    let mut back = DeviceBuffer::allocate(&rig.backend, 8).unwrap();
    let front = back.split_front(3).unwrap();
    assert_eq!((back.address() - front.address(), back.len()), (3, 5));
    let mut front = back.join(front).unwrap_err();
    assert!(front.join(back).is_ok());
    assert_eq!(front.len(), 8);
    assert!(invalid(front.split_front(9)));
}

#[test]
fn adjacent_registrations_stay_separate_chunks() {
    let (rig, page) = (Rig::new(), os::page_size());
    let mut pages = HostBuffer::map(3 * page, false).unwrap();
    let [mut first, second] = [(); 2].map(|()| pages.register_front(&rig.pins, page).unwrap());
    assert_eq!((second.memory(), pages.memory()), (HostMemory::Pinned, HostMemory::Pageable));
    let mut second = first.join(second).unwrap_err();
    drop((first, second.join(pages).unwrap_err()));
    second.fill(1);
    assert_eq!(rig.live(), (1, 0));
}

#[test]
fn only_whole_pageable_pages_reach_the_driver() {
    let (rig, page) = (Rig::new(), os::page_size());
    let mut pages = HostBuffer::map(3 * page, false).unwrap();
    let mut pinned = pages.register_front(&rig.pins, page).unwrap();
    assert!(invalid(pinned.register_front(&rig.pins, page)) && invalid(pinned.lock_front(page)));
    assert!([0, 1, 3 * page].iter().all(|&len| invalid(pages.register_front(&rig.pins, len))));
    pages.split_front(1).unwrap();
    assert!(invalid(pages.register_front(&rig.pins, page)));
    assert_eq!(rig.sim.calls_of(Call::Register), 1);
}

#[test]
fn a_refused_registration_leaves_the_buffer_as_it_was() {
    let (rig, page) = (Rig::new(), os::page_size());
    rig.sim.refuse_pins(move |pin| pin.len > page);
    let mut pages = HostBuffer::map(2 * page, false).unwrap();
    pages[0] = 7;
    assert!(pages.register_front(&rig.pins, 2 * page).is_err_and(|error| error.is_refusal()));
    assert_eq!((pages.len(), pages.memory()), (2 * page, HostMemory::Pageable));
    assert_eq!(pages.register_front(&rig.pins, page).unwrap()[0], 7);
}

#[test]
fn memory_without_an_alias_is_still_pinned() {
    let rig = Rig::new();
    rig.sim.set_alias_offset(None);
    let chunk = rig.pinned(b"a");
    assert_eq!((chunk.memory(), chunk.device_alias()), (HostMemory::Pinned, None));
}

#[test]
fn a_bad_or_empty_request_never_reaches_the_driver() {
    let (rig, other) = (Rig::new(), Rig::new());
    let (source, mut slot, mut foreign) = (rig.source(b"abcd"), rig.slot(6), other.slot(6));
    for (at, len) in [(3, 4), (0, 5), (usize::MAX, 4), (7, 0)] {
        assert!(invalid(rig.queue.upload([CopyOp::new(&source, &mut slot).at(at).only(0..len)])));
    }
    let batch = [CopyOp::new(&source, &mut slot), CopyOp::new(&source, &mut foreign)];
    assert!(invalid(rig.queue.upload(batch)) && invalid(rig.queue.zero(&mut foreign)));
    rig.queue.upload([CopyOp::new(&source, &mut slot).only(0..0)]).unwrap();
    rig.queue.zero(&mut Transfer::new(slot.wait().unwrap().split_front(0).unwrap())).unwrap();
    let (device, mut small) = (Arc::new(slot.finish().unwrap()), Transfer::new(rig.pinned(b"a")));
    assert!(invalid(rig.queue.download([CopyOp::new(&device, &mut small)])));
    assert!(invalid(HostBuffer::allocate(&rig.pins, 0)) && invalid(HostBuffer::map(0, false)));
    assert!(invalid(DeviceBuffer::allocate(&rig.backend, 0)));
    assert!(invalid(HostBuffer::map(usize::MAX, true)));
    assert_eq!(
        [Call::Upload, Call::Download, Call::Zero].map(|call| rig.sim.calls_of(call)),
        [0; 3]
    );
}

#[test]
fn a_buffer_keeps_its_backend_alive() {
    let rig = Rig::new();
    let (sim, slot) = (Arc::downgrade(&rig.sim), rig.uploading(b"abcd"));
    drop(rig);
    let buffer = slot.finish().unwrap();
    assert_eq!(sim.upgrade().unwrap().peek(buffer.address(), 4).unwrap(), b"abcd");
    drop(buffer);
    assert!(sim.upgrade().is_none());
}

#[test]
fn threads_write_pieces_of_one_chunk_through_one_queue() {
    let rig = Rig::new();
    let mut chunk = rig.pinned(&[0; 12]);
    thread::scope(|scope| {
        for value in 1..=3 {
            let (rig, mut piece) = (&rig, Transfer::new(chunk.split_front(4).unwrap()));
            scope.spawn(move || {
                let source = Arc::new(rig.uploading(&[value; 4]).finish().unwrap());
                rig.queue.download([CopyOp::new(&source, &mut piece)]).unwrap();
                assert_eq!(**piece.wait().unwrap(), [value; 4]);
            });
        }
    });
}

#[test]
#[cfg_attr(miri, ignore = "Miri cannot lock memory")]
fn locked_memory_is_not_pinned() {
    let mut pages = HostBuffer::map(2 * os::page_size(), false).unwrap();
    pages[0] = 7;
    let locked = pages.lock_front(os::page_size()).unwrap();
    assert_eq!((locked.memory(), locked.device_alias(), locked[0]), (HostMemory::Locked, None, 7));
}
