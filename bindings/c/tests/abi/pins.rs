//! Pins over an engine's own blocks.

use std::{
    ffi::{c_int, c_void},
    ptr::{null, null_mut},
    slice,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use hostpin_backends::sim::Call;
use hostpin_c::{HostpinStatus::*, HostpinTier as Tier, *};

use crate::rig::*;

const MIB: u64 = 1 << 20;

type Blocks = Result<Handle<HostpinBlocks>, Failure>;

fn begin(rig: &Rig, config: HostpinConfig) -> Handle<HostpinPins> {
    let begin =
        |out: Option<&mut _>| unsafe { hostpin_pins_begin(Some(&rig.backend), &config, out) };
    Handle::make(hostpin_pins_release, begin).unwrap()
}

fn allocate(pins: &Handle<HostpinPins>, sizes: &[u64], fill: HostpinFillFn) -> Blocks {
    Handle::make(hostpin_blocks_release, |out| unsafe {
        hostpin_pins_allocate(pins.get(), sizes.as_ptr(), sizes.len(), fill, null_mut(), out)
    })
}

/// Counts the keep-alive's releases in `released`.
fn pin(
    pins: &Handle<HostpinPins>,
    regions: &[HostpinRegion],
    flags: u32,
    released: &AtomicU32,
) -> Blocks {
    unsafe extern "C-unwind" fn count(released: *mut c_void) {
        unsafe { &*released.cast::<AtomicU32>() }.fetch_add(1, SeqCst);
    }
    let keep_alive = HostpinKeepAlive { user_data: released.as_ptr().cast(), release: Some(count) };
    Handle::make(hostpin_blocks_release, |out| unsafe {
        hostpin_pins_pin_in_place(
            pins.get(),
            regions.as_ptr(),
            regions.len(),
            flags,
            Some(&keep_alive),
            out,
        )
    })
}

fn block(blocks: &Handle<HostpinBlocks>, position: usize) -> HostpinBlockView {
    get(|out| unsafe { hostpin_blocks_view(blocks.get(), position, out) })
}

fn finish(pins: &Handle<HostpinPins>) -> Result<HostpinFigures, Failure> {
    let report = Handle::make(hostpin_report_release, |out| hostpin_pins_finish(pins.get(), out))?;
    Result::Ok(get(|out| unsafe { hostpin_report_figures(report.get(), out) }))
}

/// The first half of each 2 MiB, so that no two are one chunk.
fn apart(memory: &[u8]) -> Vec<HostpinRegion> {
    let region = |it: &[u8]| HostpinRegion { start: it.as_ptr().cast(), bytes: MIB };
    memory.chunks(2 << 20).map(region).collect()
}

unsafe extern "C-unwind" fn fill(
    _: *mut c_void,
    position: usize,
    into: *mut c_void,
    bytes: usize,
) -> c_int {
    unsafe { into.cast::<u8>().write_bytes(position as u8 + 1, bytes) };
    if bytes == 13 { -7 } else { 0 }
}

#[test]
fn allocated_blocks_are_filled_within_the_budget_and_outlive_the_pins() {
    let rig = Rig::new();
    let pins = begin(&rig, HostpinConfig { ram_budget: some(2 * MIB), ..config() });
    let blocks = allocate(&pins, &[MIB, 2 * MIB, 1001], Some(fill)).unwrap();
    let mut left = 0;
    ok(hostpin_pins_budget_left(pins.get(), Some(&mut left)));
    assert!((MIB / 2..=MIB - 1001).contains(&left), "{left}");
    let figures = finish(&pins).unwrap();
    assert_eq!(figures.pinned, HostpinTally { experts: 2, bytes: MIB + 1001 });
    assert_eq!((figures.stop, figures.warning_count), (HostpinStop::RamBudget, 1));
    fails(finish(&pins), Invalid, "`pins` is finished");
    fails(allocate(&pins, &[1], None), Invalid, "`pins` is finished");
    drop(pins);

    let (missing, last) = (block(&blocks, 1), block(&blocks, 2));
    assert_eq!((missing.tier, missing.host, missing.chunk), (Tier::File, null_mut(), null()));
    assert_eq!((last.tier, last.bytes), (Tier::Pinned, 1001));
    assert_eq!(unsafe { slice::from_raw_parts(last.host.cast::<u8>(), 1001) }, [3; 1001]);
    assert_eq!(rig.sim.peek(last.device_alias, 1001).unwrap(), [3; 1001]);
    drop(blocks);
    rig.assert_clean();
}

#[test]
fn a_failed_fill_names_its_block_and_releases_the_call() {
    let rig = Rig::new();
    let pins = begin(&rig, config());
    let cause = "filling block 1: the fill callback returned -7";
    fails(allocate(&pins, &[MIB, 13], Some(fill)), Io, cause);
    rig.assert_clean();
    assert_eq!(block(&allocate(&pins, &[13], None).unwrap(), 0).tier, Tier::Pinned);
}

#[test]
fn memory_is_pinned_in_place_hottest_first_and_kept_alive_until_it_is_unpinned() {
    for flags in [0, HOSTPIN_PIN_READ_ONLY] {
        let (rig, memory, released) = (Rig::new(), vec![9; 4 << 20], AtomicU32::new(0));
        rig.sim.refuse_pins(|pin| pin.pinned_bytes + pin.len > 3 << 19);
        let (pins, regions) = (begin(&rig, config()), apart(&memory));
        ok(hostpin_pins_check_in_place(pins.get(), flags));
        let blocks = pin(&pins, &regions, flags, &released).unwrap();
        drop(pins);

        let (hot, cold) = (block(&blocks, 0), block(&blocks, 1));
        assert_eq!((hot.tier, hot.host.cast_const()), (Tier::Pinned, regions[0].start));
        assert_eq!((cold.tier, cold.host.cast_const()), (Tier::Pageable, regions[1].start));
        let chunk = hot.chunk.addr()..hot.chunk.addr() + hot.chunk_bytes as usize;
        assert_eq!(rig.sim.live().pins, [chunk]);
        assert_eq!((cold.chunk, cold.chunk_bytes, cold.device_alias), (null(), 0, 0));
        assert_eq!(rig.sim.peek(hot.device_alias, 8).unwrap(), [9; 8]);
        assert_eq!(released.load(SeqCst), 0);
        drop(blocks);
        assert_eq!(released.load(SeqCst), 1);
        rig.assert_clean();
    }
}

#[test]
fn a_failed_registration_leaves_the_engines_memory_alone() {
    unsafe extern "C-unwind" fn cancel(_: *mut c_void, done: u64, _: u64) -> c_int {
        (done > 0).into()
    }
    let strict = HostpinConfig { flags: HOSTPIN_CONFIG_REQUIRE_PINNED, ..config() };
    let check = |config, flaw: fn(&Rig), status, cause| {
        let (rig, memory, released) = (Rig::new(), vec![9; 4 << 20], AtomicU32::new(0));
        let pins = begin(&rig, config);
        flaw(&rig);
        fails(pin(&pins, &apart(&memory), 0, &released), status, cause);
        assert_eq!((released.load(SeqCst), finish(&pins).unwrap().total.experts), (1, 0));
        assert!(memory == vec![9; 4 << 20]);
        rig.assert_clean();
    };
    check(config(), |rig| rig.sim.set_registering(false), Unsupported, "not supported");
    check(
        config(),
        |rig| {
            rig.sim.fail_all(Call::Register, || hostpin_hal::Error::Driver {
                call: "the pin",
                code: 999,
            })
        },
        System,
        "999",
    );
    check(strict, |rig| rig.sim.refuse_pins(|pin| pin.pinned_bytes > 0), NotPinned, "granted");
    check(HostpinConfig { progress: Some(cancel), ..config() }, |_| (), Cancelled, "cancelled");
}

#[test]
fn a_driver_that_cannot_pin_read_only_memory_says_so_beforehand() {
    let rig = Rig::new();
    rig.sim.set_registering_read_only(false);
    let pins = begin(&rig, config());
    let check = |flags| outcome(hostpin_pins_check_in_place(pins.get(), flags));
    check(0).unwrap();
    fails(check(HOSTPIN_PIN_READ_ONLY), Unsupported, "read-only");
    fails(check(2), Unsupported, "`flags` has 0x2");
}

#[test]
fn a_block_that_cannot_be_is_refused_by_its_position() {
    let (rig, released) = (Rig::new(), AtomicU32::new(0));
    let pins = begin(&rig, config());
    let good = HostpinRegion { start: c"bytes".as_ptr().cast(), bytes: 5 };
    let second = |region| pin(&pins, &[good, region], 0, &released);
    fails(second(HostpinRegion { start: null(), ..good }), Invalid, "`regions[1]` starts at null");
    fails(second(HostpinRegion { bytes: u64::MAX, ..good }), Invalid, "`regions[1]` ends past");
    fails(second(HostpinRegion { bytes: 0, ..good }), Invalid, "block 1 is empty");
    assert_eq!(released.load(SeqCst), 3);
    fails(allocate(&pins, &[8, 0], None), Invalid, "block 1 is empty");
    let none = allocate(&pins, &[], None).unwrap();
    let view = outcome(unsafe { hostpin_blocks_view(none.get(), 0, &mut init()) });
    fails(view, Invalid, "`position` is 0, and there are 0");
}
