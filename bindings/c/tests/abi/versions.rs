//! A program and a library of different ages.

use std::mem::offset_of;

use hostpin_c::{HostpinStatus::*, *};

use crate::rig::*;

/// A struct of a later version.
#[derive(Clone, Copy)]
#[repr(C)]
struct Longer<T>(T, [u64; 3]);

#[test]
fn the_fields_that_an_older_config_lacks_take_their_defaults() {
    let rig = Rig::new();
    let full = HostpinConfig { ring_slots: 3, ..config() };
    assert_eq!(figures(&rig.store(&full).unwrap()).ring_slots, 3);

    // In an allocation of its own size, so that Miri and sanitizers see any read past the end.
    let struct_size = offset_of!(HostpinConfig, ring_slots);
    let older = HostpinConfig { struct_size, ..full };
    let words =
        unsafe { std::slice::from_raw_parts((&raw const older).cast::<u64>(), struct_size / 8) };
    let exact = words.to_vec();
    for config in [exact.as_ptr().cast(), &raw const older] {
        let figures = figures(&rig.store(config).unwrap());
        assert_eq!((figures.vram.experts, figures.ring_slots), (4, 16));
    }
}

#[test]
fn a_newer_config_works_until_it_sets_a_field_that_the_library_lacks() {
    let rig = Rig::new();
    let struct_size = size_of::<Longer<HostpinConfig>>();
    let mut newer = Longer(HostpinConfig { struct_size, ..config() }, [0; 3]);
    assert_eq!(figures(&rig.store((&raw const newer).cast()).unwrap()).vram.experts, 4);
    newer.1[2] = 1 << 63;
    fails(rig.store((&raw const newer).cast()), Unsupported, "`config` sets a field that is newer");
    fails(
        rig.store(&HostpinConfig { flags: 1 << 30 | 1, ..config() }),
        Unsupported,
        "`flags` has 0x40000000,",
    );
    fails(rig.store(&HostpinConfig { route: 4, ..config() }), Unsupported, "`route` is 4,");
}

#[test]
fn an_output_is_filled_as_far_as_it_goes_and_is_zero_where_it_is_newer() {
    let rig = Rig::new();
    let store = rig.store(&config()).unwrap();
    drop(rig.lease(&store, &[id(0, 0), id(0, 7)]).unwrap());
    const X: u64 = u64::MAX;
    let filled = |size| {
        let mut words = [X; 18];
        words[0] = size;
        ok(unsafe { hostpin_store_stats(store.get(), words.as_mut_ptr().cast()) });
        words
    };
    assert_eq!(filled(24)[..5], [24, 0, 2, X, X]);
    assert_eq!(filled(64)[..10], [64, 0, 2, 1, 0, 0, 0, 0, X, X]);
    assert_eq!(size_of::<HostpinStats>(), 120);
    assert_eq!(filled(136)[15..], [0, 0, X]);
}

#[test]
fn a_size_that_was_never_set_is_refused() {
    let rig = Rig::new();
    let store = rig.store(&config()).unwrap();
    for struct_size in [0, 1, 20, 4104, usize::MAX] {
        fails(rig.store(&HostpinConfig { struct_size, ..config() }), Invalid, "HOSTPIN_INIT");
        let mut stats = HostpinStats { struct_size, ..init() };
        fails(
            outcome(unsafe { hostpin_store_stats(store.get(), &mut stats) }),
            Invalid,
            "HOSTPIN_INIT",
        );
    }
}
