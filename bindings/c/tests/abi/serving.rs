//! A store at work, with kernels that run as late as they may.

use std::{
    ptr::null,
    slice,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use hostpin_c::{HostpinStatus::*, *};

use crate::rig::*;

/// Fetches `ids` and enqueues a kernel for each part, which counts itself if its bytes are right.
fn run(rig: &Rig, store: &Handle<HostpinStore>, ids: &[HostpinExpertId], right: &Arc<AtomicUsize>) {
    let lease = rig.fetch(store, ids).unwrap();
    for (position, &id) in ids.iter().enumerate() {
        for part in 0..2 {
            let (view, right) = (view(&lease, position, part), right.clone());
            assert_eq!((view.tier, view.host), (HostpinTier::Vram, null()));
            let kernel = move |bytes: &[u8]| {
                right.fetch_add(usize::from(bytes == weights(id, part)), Relaxed);
            };
            rig.stream.read(view.device_address, view.bytes as usize, kernel).unwrap();
        }
    }
}

fn tiers(rig: &Rig, store: &Handle<HostpinStore>, ids: &[HostpinExpertId]) -> Vec<HostpinTier> {
    let lease = rig.lease(store, ids).unwrap();
    (0..ids.len()).map(|position| view(&lease, position, HOSTPIN_WHOLE).tier).collect()
}

#[test]
fn kernels_read_the_right_bytes_while_the_cache_adapts_unless_it_is_fixed() {
    for (swaps_per_round, adapts) in [(config().swaps_per_round, true), (some(0), false)] {
        let (rig, right) = (Rig::new(), Arc::default());
        let store =
            rig.store(&HostpinConfig { swaps_per_round, ring_slots: 4, ..config() }).unwrap();
        for token in 0..20 {
            for layer in 0..2 {
                run(&rig, &store, &[id(layer, 7), id(layer, token % EXPERTS)], &right);
                ok(unsafe { hostpin_store_prefetch(store.get(), &id(1 - layer, 7), 1) });
                ok(hostpin_store_advance(store.get()));
            }
            ok(hostpin_store_end_token(store.get()));
        }
        ok(hostpin_store_settle(store.get()));
        rig.stream.synchronize();
        assert_eq!(right.load(Relaxed), 160);

        let stats = stats(&store);
        assert_eq!((stats.tokens, stats.lookups, stats.staged_bytes), (20, 80, 0));
        assert_eq!((stats.swaps > 0, stats.link_seconds > 0.0), (adapts, true));
        assert_eq!(stats.bytes_from_vram + stats.bytes_from_pinned, 80 * SIZE);
        assert!(stats.uploaded_bytes > stats.downloaded_bytes);
        assert_eq!(tiers(&rig, &store, &[id(0, 7)]) == [HostpinTier::Vram], adapts);
        drop(store);
        rig.assert_clean();
    }
}

#[test]
fn a_request_of_any_length_keeps_its_order() {
    let (rig, right) = (Rig::new(), Arc::default());
    let store = rig.store(&config()).unwrap();
    let ids: Vec<_> = all_ids().into_iter().rev().cycle().take(100).collect();
    for count in [0, 1, 32, 33, 100] {
        run(&rig, &store, &ids[..count], &right);
        rig.stream.synchronize();
        assert_eq!(right.swap(0, Relaxed), 2 * count);
    }
}

#[test]
fn a_lease_outlives_its_store_and_shows_each_tier_as_it_is() {
    let rig = Rig::new();
    let store = rig.store(&HostpinConfig { ram_budget: some(4 * SIZE), ..config() }).unwrap();
    let lease = rig.lease(&store, &[id(0, 0), id(0, 2), id(0, 7)]).unwrap();
    drop(store);
    let [cached, pinned, on_file] = [0, 1, 2].map(|position| view(&lease, position, 1));
    assert_eq!(rig.sim.peek(cached.device_address, PARTS[1]).unwrap(), weights(id(0, 0), 1));
    assert_eq!(
        unsafe { slice::from_raw_parts(pinned.host.cast::<u8>(), PARTS[1]) },
        weights(id(0, 2), 1)
    );
    assert_eq!((on_file.tier, on_file.bytes, on_file.host), (HostpinTier::File, 3000, null()));
    assert_eq!((on_file.device_address, on_file.device_alias), (0, 0));
    drop(lease);
    rig.assert_clean();
}

#[test]
fn a_full_ring_and_a_lost_device_have_their_own_statuses() {
    let rig = Rig::new();
    let store =
        rig.store(&HostpinConfig { ring_slots: 2, swaps_per_round: some(0), ..config() }).unwrap();
    fails(rig.fetch(&store, &[id(0, 5), id(0, 6), id(0, 7)]), RingTooSmall, "3 uncached experts");
    let held = rig.fetch(&store, &[id(0, 5), id(0, 6)]).unwrap();
    fails(rig.fetch(&store, &[id(0, 7)]), Busy, "busy");
    drop(held);
    rig.fetch(&store, &[id(0, 7)]).unwrap();
    rig.sim.lose_device();
    fails(rig.fetch(&store, &[id(1, 7)]), DeviceLost, "the device was lost");
}

#[test]
fn what_the_engine_writes_on_a_loan_never_reaches_a_kernel() {
    let (rig, right) = (Rig::new(), Arc::default());
    let store = rig.store(&HostpinConfig { lendable_bytes: 2 * SIZE, ..config() }).unwrap();
    let lend = || {
        Handle::make(hostpin_loan_release, |out| {
            hostpin_store_lend(store.get(), SIZE + 1, Some(&rig.timeline), out)
        })
    };
    let loan = lend().unwrap();
    fails(lend(), Busy, "another loan");
    let (mut range, mut count) = (null(), 0);
    ok(hostpin_loan_ranges(loan.get(), Some(&mut range), Some(&mut count)));
    let HostpinRange { device_address, bytes } = unsafe { *range };
    assert_eq!((count, bytes, figures(&store).vram.experts), (1, 2 * SIZE, 2));

    rig.stream.write(device_address, vec![0xEE; bytes as usize]).unwrap();
    run(&rig, &store, &all_ids(), &right);
    drop(loan);
    ok(hostpin_store_settle(store.get()));
    assert_eq!(figures(&store).vram.experts, 4);
    run(&rig, &store, &all_ids(), &right);
    rig.stream.synchronize();
    assert_eq!(right.load(Relaxed), 64);
}

#[test]
fn a_saved_profile_starts_the_next_store_warm() {
    let rig = Rig::new();
    let folder = tempfile::tempdir().unwrap();
    let path = c_path(&folder.path().join("profile.csv"));
    let open = || {
        Handle::make(hostpin_profile_release, |out| unsafe {
            hostpin_profile_open(rig.source.get(), path.as_ptr(), out)
        })
    };
    let load = |profile: Handle<HostpinProfile>| {
        rig.store(&HostpinConfig { profile: profile.get().unwrap(), ..config() }).unwrap()
    };
    fails(open(), NotFound, "profile.csv");

    let (told, used) = ([id(0, 6), id(0, 7)], [id(1, 4), id(1, 5)]);
    let create = |uses: [f64; 2]| {
        Handle::make(hostpin_profile_release, |out| unsafe {
            hostpin_profile_create(told.as_ptr(), uses.as_ptr(), 2, out)
        })
    };
    fails(create([1.0, -1.0]), Invalid, "expert 7 of layer 0");
    let store = load(create([3.0, 5.0]).unwrap());
    assert_eq!(tiers(&rig, &store, &used), [HostpinTier::Pinned; 2]);
    let learned =
        Handle::make(hostpin_profile_release, |out| hostpin_store_profile(store.get(), out));
    ok(unsafe { hostpin_profile_save(learned.unwrap().get(), path.as_ptr()) });
    assert_eq!(tiers(&rig, &load(open().unwrap()), &[told, used].concat()), [HostpinTier::Vram; 4]);
}

#[test]
fn a_store_holds_only_the_experts_that_it_is_given() {
    let (rig, share) = (Rig::new(), [id(1, 2), id(1, 3)]);
    let store = rig.store(&HostpinConfig { experts: share.as_ptr(), expert_count: 2, ..config() });
    let store = store.unwrap();
    assert_eq!(figures(&store).total.experts, 2);
    rig.fetch(&store, &share).unwrap();
    fails(rig.fetch(&store, &[id(0, 0)]), UnknownExpert, "expert 0 of layer 0");
}

#[test]
fn kernels_read_a_bank_by_slot_numbers_while_the_cache_changes_size() {
    let (rig, right) = (Rig::new(), Arc::new(AtomicUsize::new(0)));
    let flags = config().flags | HOSTPIN_CONFIG_BANKS | HOSTPIN_CONFIG_MIRROR;
    let store = rig.store(&HostpinConfig { flags, stride_multiple: 3, ..config() }).unwrap();
    let open = |layer| {
        Handle::make(hostpin_bank_release, |out| hostpin_store_bank(store.get(), layer, out))
    };
    fails(open(2), Invalid, "no expert of layer 2");
    let bank = open(1).unwrap();
    let parts = [0, 1].map(|part| get(|out| unsafe { hostpin_bank_view(bank.get(), part, out) }));
    assert_eq!((parts[1].stride, parts[1].bytes, parts[1].is_mapped), (4608, 3000, 1));
    fails(
        outcome(unsafe { hostpin_bank_view(bank.get(), 2, &mut init()) }),
        Invalid,
        "`part` is 2",
    );

    let ids = [id(1, 0), id(1, 7), id(1, 5)];
    for slots in [1, 9] {
        let mut size = 0;
        ok(hostpin_store_resize(store.get(), slots * 4608 + 1, Some(&mut size)));
        assert_eq!(size, slots * 4608);
        let (lease, mut slots) = (rig.fetch(&store, &ids).unwrap(), [-1; 3]);
        let mut write =
            |count| outcome(unsafe { hostpin_lease_slots(lease.get(), slots.as_mut_ptr(), count) });
        fails(write(2), Invalid, "`count` is 2");
        write(3).unwrap();
        for (id, slot) in ids.into_iter().zip(slots) {
            for (part, view) in (0..).zip(parts) {
                let right = right.clone();
                let kernel = move |bytes: &[u8]| {
                    right.fetch_add(usize::from(bytes == weights(id, part)), Relaxed);
                };
                let address = view.device_address + slot as u64 * view.stride;
                rig.stream.read(address, view.bytes as usize, kernel).unwrap();
            }
        }
    }
    rig.stream.synchronize();
    assert_eq!((right.load(Relaxed), stats(&store).downloaded_bytes), (12, 0));
    drop((store, bank));
    rig.assert_clean();
}

#[test]
fn each_part_has_an_array_of_its_own_by_a_flag_or_by_a_list() {
    let (by_part, arrays) = (config().flags | HOSTPIN_CONFIG_BANK_BY_PART, [7, 2]);
    let by_list = HostpinConfig { bank_layout_count: 2, bank_layout: arrays.as_ptr(), ..config() };
    for config in [HostpinConfig { flags: by_part, ..config() }, by_list] {
        let (rig, right) = (Rig::new(), Arc::new(AtomicUsize::new(0)));
        let store = rig.store(&config).unwrap();
        let open = |out: Option<&mut _>| hostpin_store_bank(store.get(), 1, out);
        let bank = Handle::make(hostpin_bank_release, open).unwrap();
        let (lease, mut slot) = (rig.fetch(&store, &[id(1, 7)]).unwrap(), -1);
        ok(unsafe { hostpin_lease_slots(lease.get(), &mut slot, 1) });
        let leased = |part| get(|out| unsafe { hostpin_lease_view(lease.get(), 0, part, out) });
        assert_eq!(leased(HOSTPIN_WHOLE).device_address, 0);
        for part in 0..2 {
            let view = get(|out| unsafe { hostpin_bank_view(bank.get(), part, out) });
            let address = view.device_address + slot as u64 * view.stride;
            assert_eq!((view.stride, address), (view.bytes, leased(part).device_address));
            let right = right.clone();
            let kernel = move |bytes: &[u8]| {
                right.fetch_add(usize::from(bytes == weights(id(1, 7), part)), Relaxed);
            };
            rig.stream.read(address, view.bytes as usize, kernel).unwrap();
        }
        rig.stream.synchronize();
        assert_eq!(right.load(Relaxed), 2);
    }
    let rig = Rig::new();
    fails(rig.store(&HostpinConfig { flags: by_part, ..by_list }), Invalid, "together");
    fails(rig.store(&HostpinConfig { bank_layout_count: 1, ..by_list }), Invalid, "for 1 parts");
}

#[test]
fn a_batch_evicts_nothing_and_a_store_without_banks_has_no_slot_numbers() {
    let rig = Rig::new();
    let store = rig.store(&config()).unwrap();
    ok(hostpin_store_begin_batch(store.get()));
    let (lease, mut slot) = (rig.fetch(&store, &[id(0, 7)]).unwrap(), 0);
    ok(unsafe { hostpin_lease_slots(lease.get(), &mut slot, 1) });
    assert_eq!((slot, stats(&store).swaps), (-1, 0));
}
