//! What a forked child inherits, and what it is told.

use std::{
    os::fd::AsRawFd,
    panic::{self, AssertUnwindSafe},
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use expert_memory::{
    Complement, Pins, Result, Store,
    hal::{Access, Backend, HostBuffer, HostTimeline, Region, Route, os},
};
use hostpin_backends::{host::Host, sim::Sim};

use crate::support::*;

/// Fails unless `check` returns in a forked child. The alarm ends one that hangs.
#[track_caller]
fn in_child(check: impl FnOnce()) {
    let mut status = 0;
    // SAFETY: the child leaves by `_exit`, and using our types there is what is under test.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(30);
            libc::_exit(panic::catch_unwind(AssertUnwindSafe(check)).is_err().into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0, "the child's status");
}

fn page_of(address: usize) -> *mut libc::c_void {
    ptr::without_provenance_mut(address / os::page_size() * os::page_size())
}

fn is_mapped(address: usize) -> bool {
    // SAFETY: the answer for one page is one byte.
    unsafe { libc::mincore(page_of(address), 1, &mut 0) == 0 }
}

#[track_caller]
fn assert_told<T>(result: Result<T, impl ToString>) {
    assert!(result.err().unwrap().to_string().ends_with("before this process was forked"));
}

#[test]
fn a_child_gets_no_copy_of_pinned_memory_and_never_unmaps_its_addresses() {
    for route in [Route::Allocate, Route::Register] {
        let mut config = config();
        config.route = Some(route);
        let source = Source::uniform(1, 4, MIB);
        let complement = Complement::load(sim(MIB), source, &config).unwrap();
        let address = complement.get(id(0, 2)).unwrap().host_bytes().unwrap().as_ptr().addr();
        in_child(move || {
            assert!(!is_mapped(address));
            assert_told(complement.get(id(0, 2)));
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            // SAFETY: the flag keeps it from replacing anything.
            unsafe { libc::mmap(page_of(address), 1, libc::PROT_READ, flags, -1, 0) };
            drop(complement);
            assert!(is_mapped(address), "the child's own memory at that address survives");
        });
    }
}

#[test]
fn an_engines_memory_is_withheld_while_it_is_pinned_but_its_neighbours_are_not() {
    let memory = Arc::new(HostBuffer::map(MIB, false).unwrap());
    let start = memory.start().addr().get();
    // SAFETY: the range is inside `memory`, which outlives the blocks.
    let region = unsafe { Region::new(memory.start().add(64), MIB - 128, Access::ReadWrite, None) };
    let blocks = Pins::new(sim(MIB), &config()).unwrap().pin_in_place(vec![region]).unwrap();
    let inherited = || [0, MIB / 2, MIB - 1].map(|offset| is_mapped(start + offset));
    in_child(|| assert_eq!(inherited(), [true, false, true]));
    drop(blocks);
    in_child(|| assert_eq!(inherited(), [true; 3]));
}

#[test]
fn a_private_mapping_of_a_file_is_withheld_once_its_pages_are_copies() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(MIB as u64).unwrap();
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping overlaps nothing, and this one is never unmapped.
    let region = unsafe {
        let start =
            libc::mmap(ptr::null_mut(), MIB, access, libc::MAP_PRIVATE, file.as_raw_fd(), 0);
        let start = NonNull::new(start.cast::<u8>()).unwrap();
        let region = Region::new(start, MIB, Access::ReadWrite, None);
        assert!(region.takes_ram());
        // A real driver's pin does this.
        start.write_bytes(1, MIB);
        region
    };
    let middle = region.addresses().start + MIB / 2;
    let _blocks = Pins::new(sim(MIB), &config()).unwrap().pin_in_place(vec![region]).unwrap();
    in_child(|| assert!(!is_mapped(middle)));
}

#[test]
fn shared_memory_stays_shared_with_a_child() {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping overlaps nothing, and this one is never unmapped.
    let (start, region) = unsafe {
        let start =
            NonNull::new(libc::mmap(ptr::null_mut(), MIB, access, flags, -1, 0).cast::<u8>())
                .unwrap();
        (start, Region::new(start, MIB, Access::ReadWrite, None))
    };
    let _blocks = Pins::new(sim(MIB), &config()).unwrap().pin_in_place(vec![region]).unwrap();
    // SAFETY: the byte is in the mapping, and the parent reads it after the child has ended.
    unsafe {
        in_child(|| start.add(MIB / 2).write_volatile(9));
        assert_eq!(start.add(MIB / 2).read_volatile(), 9);
    }
}

#[test]
fn a_child_forked_while_another_thread_serves_gets_errors_and_never_hangs() {
    let backends: [Arc<dyn Backend>; 3] = [Sim::new(), Host::new(), machine("windows-dual-gpu")];
    for backend in backends {
        let (source, timeline) = (Source::uniform(2, 16, 4 * KIB), HostTimeline::shared());
        let store = Store::load(backend.clone(), source.clone(), &cache_of(32 * KIB)).unwrap();
        let loan = store.lend(1, &timeline).unwrap();
        let lease = store.fetch(&[id(1, 15)], &timeline).unwrap();
        let mut pins = Pins::new(backend.clone(), &config()).unwrap();
        let mut inherited = Some((store.clone(), lease, loan));
        let done = AtomicBool::new(false);
        let serve = || {
            for expert in source.ids().into_iter().cycle().take_while(|_| !done.load(Relaxed)) {
                drop(store.fetch(&[expert], &timeline).unwrap());
                store.end_token().unwrap();
                drop(HostBuffer::allocate(&(backend.clone() as _), KIB).unwrap());
            }
        };
        let mut check = || {
            assert_told(store.fetch(&[id(0, 9)], &timeline));
            assert_told(store.lease(&[id(0, 0)], &timeline));
            assert_told(store.lend(1, &timeline));
            assert_told(store.profile());
            [store.prefetch(&[]), store.advance(), store.end_token(), store.settle()]
                .into_iter()
                .for_each(assert_told);
            assert_eq!((store.report().experts, store.stats().lookups), (32, 0));
            assert_told(pins.allocate(&[KIB]));
            assert_told(HostBuffer::allocate(&(backend.clone() as _), KIB));
            assert_told(backend.allocate_device(KIB));
            assert_told(backend.free_vram());
            assert_told(backend.create_queue());
            drop(inherited.take());
            HostBuffer::allocate(&(Host::new() as _), KIB).expect("a backend of its own works");
        };
        thread::scope(|scope| {
            scope.spawn(serve);
            let forks = panic::catch_unwind(AssertUnwindSafe(|| {
                (0..20).for_each(|_| in_child(&mut check))
            }));
            done.store(true, Relaxed);
            forks.unwrap();
        });
    }
}

#[test]
fn a_child_drops_a_store_with_banks_and_does_not_wait_for_the_thread_that_it_lacks() {
    let mut config = cache_of(32 * KIB);
    (config.banks, config.follow_free_vram) = (true, true);
    let store = Store::load(Sim::new(), Source::uniform(2, 16, 4 * KIB), &config).unwrap();
    let bank = store.bank(0).unwrap();
    in_child(move || {
        assert_told(store.bank(0));
        assert_told(store.resize(0));
        assert_told(store.begin_batch());
        drop((store, bank));
    });
}
