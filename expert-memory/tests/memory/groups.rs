//! One model over several devices.

use std::{io, ops::ControlFlow, sync::Arc};

use expert_memory::{
    Complement, Error, Member, Profile, Progress, StoreGroup, WarningKind,
    hal::{Backend, DeviceInfo, DeviceKind, HostBuffer, Route},
};
use hostpin_backends::{
    machine::Machine,
    sim::{Call, Sim},
};

use crate::support::*;

const SIZE: usize = 8 * KIB;

fn source() -> Arc<Source> {
    Source::uniform(8, 16, SIZE)
}

fn members(sims: &[Arc<Sim>]) -> Vec<Member> {
    sims.iter().map(|sim| Member::new(sim.clone())).collect()
}

fn two_cards() -> [Arc<Sim>; 2] {
    [sim(SIZE), sim(SIZE)]
}

fn layers(group: &StoreGroup) -> Vec<Vec<u32>> {
    group.report().devices.into_iter().map(|device| device.layers).collect()
}

fn end(group: StoreGroup, sims: &[Arc<Sim>]) {
    for layer in 0..8 {
        let engine = Engine::new(&sims[group.position_of(layer).unwrap()]);
        engine.verify(group.store_of(layer).unwrap(), &block(layer..layer + 1, 0..16));
    }
    drop(group);
    sims.iter().for_each(|sim| assert_clean(sim));
}

#[test]
fn layers_go_by_free_vram_or_as_the_user_says() {
    let sims = [Sim::with_vram(13 << 30), Sim::with_vram(5 << 30)];
    let divided = |change: &dyn Fn(&mut [Member])| {
        let mut members = members(&sims);
        change(&mut members);
        let group = StoreGroup::load(&members, source(), &config()).unwrap();
        let layers = layers(&group);
        end(group, &sims);
        layers
    };
    assert_eq!(divided(&|_| {}), [vec![0, 1, 2, 3, 4, 5], vec![6, 7]]);
    assert_eq!(divided(&|it| it[0].vram_budget = Some(4 << 30))[0], [0, 1, 2, 3]);
    assert_eq!(divided(&|it| it[0].vram_reserve = Some(14 << 30))[0], [0]);
    assert_eq!(divided(&|it| (it[0].weight, it[1].weight) = (Some(3.0), Some(5.0)))[0], [0, 1, 2]);
    let named = |it: &mut [Member]| {
        (it[0].layers, it[1].layers) = (Some(vec![7, 1, 99, 1]), Some(vec![0, 2, 3, 4, 5, 6]));
    };
    assert_eq!(divided(&named)[0], [1, 7]);
}

#[test]
fn a_division_that_cannot_be_is_refused_with_its_cause() {
    let sims = two_cards();
    let cause = |count: usize, change: &dyn Fn(&mut [Member])| {
        let mut members = vec![Member::new(sims[0].clone()); count];
        change(&mut members);
        StoreGroup::load(&members, source(), &config()).unwrap_err().to_string()
    };
    let named = |a: std::ops::Range<u32>, b: std::ops::Range<u32>| {
        cause(2, &|it| {
            (it[0].layers, it[1].layers) = (Some(a.clone().collect()), Some(b.clone().collect()))
        })
    };
    assert_eq!(named(0..5, 4..8), "layer 4 is given to devices 0 and 1");
    assert_eq!(named(0..4, 5..8), "layer 4 is given to no device");
    assert_eq!(named(0..8, 8..9), "no layer that device 1 is given has experts");
    assert!(cause(2, &|it| it[0].weight = Some(1.0)).starts_with("give every device"));
    for weight in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert!(cause(1, &|it| it[0].weight = Some(weight)).contains("positive number"));
    }
    assert_eq!(cause(9, &|_| {}), "9 devices are more than the layers with experts, 8");
    assert_eq!(cause(0, &|_| {}), "a group has 1 to 64 devices, not 0");
    assert_clean(&sims[0]);
}

#[test]
fn one_ram_budget_is_divided_by_need_whether_it_is_set_or_found() {
    for is_set in [true, false] {
        let (sims, mut config) = (two_cards(), cache_of(0));
        let mut members = members(&sims);
        (members[0].weight, members[1].weight) = (Some(3.0), Some(1.0));
        match is_set {
            true => config.ram_budget = Some(56 * SIZE as u64),
            // An eighth is the headroom.
            false => sims.iter().for_each(|sim| sim.set_available_ram(64 * SIZE as u64)),
        }
        let group = StoreGroup::load(&members, source(), &config).unwrap();
        let report = group.report();
        let pinned = report.devices.iter().map(|device| device.report.tiers.pinned.experts);
        assert_eq!(Vec::from_iter(pinned), [42, 14]);
        assert_eq!((report.total.experts, report.total.tiers.file.experts), (128, 72));
        assert_eq!(report.total.ram.budget_bytes, 56 * SIZE as u64);
        assert_eq!(kinds(&report.total), [WarningKind::OnFile; 2]);
        assert!(report.total.warnings[1].message.starts_with("Device 1 (sim 0): 18 experts"));
        end(group, &sims);
    }
}

#[test]
fn one_pin_limit_is_shared_in_proportion_and_leaves_one_reserve() {
    for route in [Route::Allocate, Route::Register] {
        let machine = Machine::parse("m", "pins.regions = ['40 MiB']").unwrap();
        let cards = machine.lay_over_all(two_cards().map(|sim| sim as Arc<dyn Backend>));
        let mut members = Vec::from_iter(cards.iter().cloned().map(Member::new));
        (members[0].weight, members[1].weight) = (Some(3.0), Some(1.0));
        let mut config = cache_of(MIB);
        (config.route, config.max_chunk, config.pin_reserve) =
            (Some(route), Some(128 * KIB), Some(4 * MIB));
        let group =
            StoreGroup::load(&members, Source::hollow(&[64 * KIB; 8], 128), &config).unwrap();

        let report = group.report();
        for device in &report.devices {
            let share = device.report.tiers.pinned.bytes as f64 / device.report.expert_bytes as f64;
            assert!((0.4..0.65).contains(&share), "{route:?}: {share}");
            assert_eq!(kinds(&device.report), [WarningKind::PinRefused]);
        }
        assert!(report.total.tiers.pinned.bytes >= 33 << 20, "{:?}", report.total.tiers);
        HostBuffer::allocate(&(cards[0].clone() as _), 4 * MIB).unwrap();
    }
}

#[test]
fn a_load_has_come_only_as_far_as_its_pins_however_far_its_readers_are() {
    let sim = sim(128 * KIB);
    let mut config = cache_of(MIB);
    (config.route, config.max_chunk, config.pin_reserve) =
        (Some(Route::Register), Some(128 * KIB), Some(0));
    let mut lead = 0;
    let watch = |progress: Progress| {
        lead = lead.max((progress.done_bytes as usize).saturating_sub(sim.live().pinned_bytes()));
        ControlFlow::Continue(())
    };
    let source = Source::hollow(&[64 * KIB; 2], 128);
    Complement::load_with_progress(sim.clone(), source, &config, watch).unwrap();
    assert_eq!(lead, 128 * KIB, "one chunk");
}

#[test]
fn a_small_pin_limit_is_shared_although_one_chunk_could_take_it_all() {
    let machine = Machine::parse("m", "pins.regions = ['16 MiB']").unwrap();
    let cards = machine.lay_over_all(two_cards().map(|sim| sim as Arc<dyn Backend>));
    let members = Vec::from_iter(cards.into_iter().map(Member::new));
    let group =
        StoreGroup::load(&members, Source::hollow(&[64 * KIB; 8], 64), &cache_of(0)).unwrap();
    let pinned =
        Vec::from_iter(group.report().devices.iter().map(|it| it.report.tiers.pinned.bytes));
    assert!(pinned.iter().all(|&bytes| bytes >= 6 << 20), "{pinned:?}");
}

#[test]
fn pinning_in_place_leaves_the_reserve_whichever_store_is_first() {
    let folder = tempfile::tempdir().unwrap();
    let model = write_model(&folder.path().join("m"), &vec![vec![SIZE]; 8], 16);
    let mut config = cache_of(0);
    (config.route, config.pin_reserve) = (Some(Route::InPlace), Some(256 * KIB));
    for _ in 0..20 {
        let machine = Machine::parse("m", "pins.regions = ['1300 KiB']").unwrap();
        let cards = machine.lay_over_all(two_cards().map(|sim| sim as Arc<dyn Backend>));
        let members = Vec::from_iter(cards.iter().cloned().map(Member::new));
        let _group = StoreGroup::load(&members, model.clone(), &config).unwrap();
        HostBuffer::allocate(&(cards[0].clone() as _), 256 * KIB).unwrap();
    }
}

#[test]
fn a_cache_in_ram_takes_only_its_share_of_the_budget() {
    let info = DeviceInfo::new("sim", "Integrated", DeviceKind::Integrated, 8 << 30);
    let (sims, mut config) = ([Sim::with_info(info), sim(SIZE)], config());
    let mut members = members(&sims);
    members.iter_mut().for_each(|member| member.weight = Some(1.0));
    (members[1].vram_budget, config.ram_budget) = (Some(0), Some(64 * SIZE as u64));
    config.ring_slots = 2.try_into().ok();
    let report = StoreGroup::load(&members, source(), &config).unwrap().report();
    assert!(report.devices[1].report.tiers.pinned.experts >= 20, "{report:?}");
    assert!(report.total.tiers.file.experts >= 64, "{report:?}");
}

#[test]
fn two_stores_on_one_card_share_its_vram() {
    let (card, mut config) = (Sim::with_vram(256 << 20), config());
    (config.vram_reserve, config.ring_slots) = (64 << 20, 2.try_into().ok());
    let source = Source::hollow(&[MIB; 8], 64);
    let group = StoreGroup::load(&members(&[card.clone(), card.clone()]), source, &config).unwrap();
    let cached =
        Vec::from_iter(group.report().devices.iter().map(|it| it.report.tiers.vram.experts));
    assert!(cached.iter().all(|experts| (40..=80).contains(experts)), "{cached:?}");
    assert!(card.free_vram().unwrap().usable_bytes() >= 64 << 20);
}

#[test]
fn counts_and_the_profile_are_the_whole_models() {
    let (sims, mut config) = (two_cards(), cache_of(16 * SIZE));
    config.profile = Profile::from_counts([(id(0, 1), 5.0), (id(7, 2), 3.0)]).unwrap();
    let group = StoreGroup::load(&members(&sims), source(), &config).unwrap();
    for layer in [0, 7] {
        let engine = Engine::new(&sims[group.position_of(layer).unwrap()]);
        engine.layer(group.store_of(layer).unwrap(), &[id(layer, 2)]).unwrap();
        engine.finish();
    }
    group.end_token().unwrap();
    assert_eq!((group.stats().tokens, group.stats().lookups), (1, 2));
    let counts = Vec::from_iter(group.profile().unwrap().counts().filter(|it| it.1 > 0.0));
    assert_eq!(counts, [(id(0, 1), 5.0), (id(0, 2), 1.0), (id(7, 2), 4.0)]);
    assert!(group.store_of(8).is_err());
}

#[test]
fn progress_is_of_all_and_a_failure_or_a_cancellation_releases_all() {
    let (sims, config, mut seen) = (two_cards(), cache_of(16 * SIZE), Vec::new());
    let watched = StoreGroup::load_with_progress(&members(&sims), source(), &config, |at| {
        seen.push((at.done_bytes, at.total_bytes));
        ControlFlow::Continue(())
    });
    drop(watched.unwrap());
    assert!(seen.is_sorted() && seen.ends_with(&[(128 * SIZE as u64, 128 * SIZE as u64)]));

    let cancelled = StoreGroup::load_with_progress(&members(&sims), source(), &config, |_| {
        ControlFlow::Break(())
    });
    assert!(matches!(cancelled, Err(Error::Cancelled)));
    let unreadable = source();
    *unreadable.trap.lock() =
        |id| if id.layer == 6 { Err(io::Error::other("gone")) } else { Ok(()) };
    assert!(matches!(
        StoreGroup::load(&members(&sims), unreadable, &config),
        Err(Error::Read { .. })
    ));
    sims[1].fail_all(Call::CreateQueue, driver_error);
    assert!(matches!(StoreGroup::load(&members(&sims), source(), &config), Err(Error::Backend(_))));
    sims.iter().for_each(|sim| assert_clean(sim));
}
