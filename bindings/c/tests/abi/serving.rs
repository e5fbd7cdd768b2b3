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
        assert_eq!((stats.swaps > 0, stats.downloaded_bytes), (adapts, stats.swaps * SIZE));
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
    let store = rig.store(&HostpinConfig { ring_slots: 2, ..config() }).unwrap();
    fails(rig.fetch(&store, &[id(0, 5), id(0, 6), id(0, 7)]), RingTooSmall, "3 misses");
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
