//! Pins over an engine's own blocks: allocated, filled, or mapped from a file.

use std::{io, ops::ControlFlow, sync::Arc};

use expert_memory::{
    Block, Config, Error, Pins, Stop,
    Tier::{self, *},
    WarningKind::*,
    hal::{self, Access, HostBuffer, HostPinAllocator, Region, Route, os},
};
use hostpin_backends::sim::{Call, Sim};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::support::*;

const MIN_CHUNK: usize = 32 * KIB;

fn tiers(blocks: &[Block]) -> Vec<Tier> {
    blocks.iter().map(Block::tier).collect()
}

/// Regions of one mapping, each given by its offset and its length.
fn regions(places: &[(usize, usize)], access: Access) -> Vec<Region> {
    let len = places.iter().map(|(offset, len)| offset + len).max().unwrap();
    let mut memory = HostBuffer::map(len, false).unwrap();
    if access == Access::ReadWrite {
        memory.fill(1);
    }
    let memory = Arc::new(memory);
    // SAFETY: each range is inside `memory`, which the region keeps alive.
    let region = |&(offset, len): &(usize, usize)| unsafe {
        Region::new(memory.start().add(offset), len, access, Some(memory.clone()))
    };
    places.iter().map(region).collect()
}

/// Regions of these sizes, with a page between each and the next.
fn apart(sizes: &[usize], access: Access) -> Vec<Region> {
    let mut end = 0;
    let place = |&size: &usize| {
        let start = end;
        end = (start + size).next_multiple_of(os::page_size()) + os::page_size();
        (start, size)
    };
    regions(&sizes.iter().map(place).collect::<Vec<_>>(), access)
}

type Place = fn(&mut Pins, &[usize]) -> Result<Vec<Block>, Error>;

/// Runs `check` on blocks that are allocated by each route, filled, and mapped.
fn every_way(check: impl Fn(&Arc<Sim>, Config, Place)) {
    let ways: [(Route, Place); 4] = [
        (Route::Allocate, |pins, sizes| pins.allocate(sizes)),
        (Route::Register, |pins, sizes| pins.allocate(sizes)),
        (Route::Register, |pins, sizes| pins.pin_in_place(apart(sizes, Access::ReadWrite))),
        (Route::Allocate, |pins, sizes| pins.pin_in_place(apart(sizes, Access::ReadOnly))),
    ];
    for (route, place) in ways {
        let (sim, mut config) = (sim(MIN_CHUNK), config());
        (config.route, config.max_chunk) = (Some(route), Some(128 * KIB));
        check(&sim, config, place);
        assert_clean(&sim);
        assert_eq!(sim.ledger().bytes(), 0);
    }
}

#[test]
fn an_oversized_block_is_passed_over_and_smaller_ones_go_on() {
    every_way(|sim, config, place| {
        limit_pins(sim, MIB);
        let mut pins = Pins::new(sim.clone(), &config).unwrap();
        let blocks = place(&mut pins, &[1100, 200, 1100, 200].map(|it| it * KIB)).unwrap();
        assert_eq!(tiers(&blocks), [Pageable, Pinned, Pageable, Pinned]);
        let report = pins.finish();
        assert_eq!((report.stop, report.refusals.len()), (Stop::Refused, 1));
        assert_eq!(
            report.warnings[0].message,
            "The driver pinned 400.0 KiB of 2.5 MiB, so copies from the rest are several times slower."
        );
    });
}

#[test]
fn calls_share_one_ladder_and_the_reserve_is_left_at_the_end() {
    every_way(|sim, mut config, place| {
        limit_pins(sim, 512 * KIB);
        config.pin_reserve = Some(128 * KIB);
        let mut pins = Pins::new(sim.clone(), &config).unwrap();
        let blocks: Vec<_> = (0..50).flat_map(|_| place(&mut pins, &[64 * KIB]).unwrap()).collect();
        assert_eq!(tiers(&blocks), [[Pinned; 6].as_slice(), &[Pageable; 44]].concat());
        let report = pins.finish();
        assert_eq!((report.experts, report.chunks.len(), report.refusals.len()), (50, 6, 1));
        HostBuffer::allocate(&(sim.clone() as _), 128 * KIB).unwrap();
    });
}

#[test]
fn a_budget_leaves_out_the_blocks_that_do_not_fit() {
    every_way(|sim, mut config, place| {
        config.ram_budget = Some(200 * KIB as u64);
        let mut pins = Pins::new(sim.clone(), &config).unwrap();
        let blocks = place(&mut pins, &[128 * KIB, 128 * KIB, 64 * KIB]).unwrap();
        let pinned: Vec<_> = blocks.iter().map(|block| block.tier() == Pinned).collect();
        assert_eq!((pinned, pins.budget_left()), (vec![true, false, true], 8 * KIB as u64));
        let report = pins.finish();
        assert_eq!((report.stop, kinds(&report)), (Stop::RamBudget, vec![OnFile]));
        assert_eq!(
            report.warnings[0].message,
            "128.0 KiB is left out, because the RAM budget is 200.0 KiB."
        );
    });
}

#[test]
fn the_automatic_budget_counts_a_mapping_but_not_memory_that_has_its_ram() {
    let sim = sim(MIN_CHUNK);
    sim.set_available_ram(256 * KIB as u64);
    let pin = |access| {
        let mut pins = Pins::new(sim.clone(), &config()).unwrap();
        tiers(&pins.pin_in_place(apart(&[128 * KIB; 3], access)).unwrap())
    };
    assert_eq!(pin(Access::ReadWrite), [Pinned; 3]);
    assert_eq!(pin(Access::ReadOnly), [Pinned, File, File]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_automatic_budget_counts_writable_memory_that_was_never_written() {
    let sim = sim(MIN_CHUNK);
    sim.set_available_ram(256 * KIB as u64);
    let untouched =
        |_| Region::of(Arc::new(HostBuffer::map(128 * KIB, false).unwrap()), Access::ReadWrite);
    let blocks = Pins::new(sim, &config()).unwrap().pin_in_place((0..3).map(untouched).collect());
    assert_eq!(tiers(&blocks.unwrap()), [Pinned, Pageable, Pageable]);
}

#[test]
fn pinning_a_mapping_stops_when_ram_runs_low() {
    let sim = sim(MIN_CHUNK);
    let mut pins = Pins::new(sim.clone(), &config()).unwrap();
    pins.on_progress(|now| {
        sim.set_available_ram(if now.done_bytes > 0 { 0 } else { 1 << 40 });
        ControlFlow::Continue(())
    });
    let blocks = pins.pin_in_place(apart(&[64 * KIB; 3], Access::ReadOnly)).unwrap();
    assert_eq!((tiers(&blocks), pins.finish().stop), (vec![Pinned, File, File], Stop::RamLow));
}

#[test]
fn a_call_that_strict_mode_fails_leaves_room_for_a_smaller_one() {
    every_way(|sim, mut config, place| {
        limit_pins(sim, 128 * KIB);
        config.require_pinned = true;
        let mut pins = Pins::new(sim.clone(), &config).unwrap();
        let _kept = place(&mut pins, &[64 * KIB]).unwrap();
        let error = place(&mut pins, &[64 * KIB; 3]).unwrap_err().to_string();
        let expected =
            "not all of the blocks could be pinned: the driver granted 64.0 KiB of 192.0 KiB.";
        assert!(error.starts_with(expected), "{error}");
        assert_eq!(tiers(&place(&mut pins, &[64 * KIB]).unwrap()), [Pinned]);
        assert_eq!(pins.finish().chunks.len(), 2);
    });
}

#[test]
fn cancelling_releases_that_call_and_keeps_the_earlier_ones() {
    every_way(|sim, config, place| {
        let mut seen = Vec::new();
        let mut pins = Pins::new(sim.clone(), &config).unwrap();
        pins.on_progress(|now| {
            seen.push((now.done_bytes, now.total_bytes));
            ControlFlow::Continue(())
        });
        let _kept = place(&mut pins, &[128 * KIB; 2]).unwrap();
        pins.on_progress(|_| match sim.live().pins.len() {
            ..4 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        });
        assert!(matches!(place(&mut pins, &[128 * KIB; 8]), Err(Error::Cancelled)));
        let report = pins.finish();
        assert_eq!((report.experts, report.chunks.len(), sim.live().pins.len()), (2, 2, 2));
        assert!(seen.is_sorted() && seen.last() == Some(&(256 << 10, 256 << 10)), "{seen:?}");
    });
}

#[test]
fn any_failing_driver_call_is_an_error_that_leaks_nothing() {
    every_way(|sim, config, place| {
        let run =
            || place(&mut Pins::new(sim.clone(), &config)?, &[100 * KIB; 3]).map(|it| tiers(&it));
        let before = sim.calls();
        run().unwrap();
        let mut errors = 0;
        for call in 0..sim.calls() - before {
            sim.fail_nth(call, driver_error());
            match run() {
                Ok(tiers) => assert_eq!(tiers, [Pinned; 3], "only a release may fail in silence"),
                Err(_) => errors += 1,
            }
            sim.heal();
            assert_clean(sim);
        }
        assert!(errors >= 6, "each chunk takes a pin and an alias");
    });
}

#[test]
fn blocks_have_their_exact_sizes_and_hold_what_was_filled_in() {
    for route in [Route::Allocate, Route::Register] {
        let (sim, mut config) = (sim(MIN_CHUNK), config());
        config.route = Some(route);
        let sizes = [1, 70_001, 255, 4097];
        let mut pins = Pins::new(sim.clone(), &config).unwrap();
        let blocks = pins.allocate_filled(&sizes, |block, bytes| {
            bytes.fill(block as u8 + 1);
            Ok(())
        });
        for (position, block) in blocks.unwrap().iter().enumerate() {
            let expected = vec![position as u8 + 1; sizes[position]];
            assert_eq!(block.bytes().unwrap(), expected);
            assert_eq!(sim.peek(block.device_alias().unwrap(), block.size()).unwrap(), expected);
            assert!(block.start().unwrap().addr().get().is_multiple_of(256));
        }
        let failing = |block, _: &mut [u8]| {
            if block == 2 { Err(io::Error::other("no disk")) } else { Ok(()) }
        };
        let error = pins.allocate_filled(&sizes, failing).unwrap_err();
        assert_eq!(error.to_string(), "filling block 2: no disk");
        assert_clean(&sim);
    }
}

#[test]
fn neighbours_that_share_a_page_are_one_chunk_unless_the_driver_pins_bytes() {
    let page = os::page_size();
    for (granule, expected) in [(page, [0..3 * page, 0..3 * page]), (1, [5000..9000, 32..5000])] {
        let (sim, mut config) = (sim(1), config());
        let mut policy = sim.policy();
        policy.granule = granule;
        sim.set_policy(policy);
        config.max_chunk = Some(page);
        let regions = regions(&[(5000, 4000), (32, 4968)], Access::ReadOnly);
        let base = regions[1].addresses().start - 32;
        let blocks = Pins::new(sim.clone(), &config).unwrap().pin_in_place(regions).unwrap();
        let chunks = blocks.iter().map(|block| block.chunk().unwrap());
        assert!(chunks.map(|chunk| chunk.start - base..chunk.end - base).eq(expected));
    }
}

#[test]
fn memory_that_is_pinned_already_never_reaches_the_driver_again() {
    let sim = sim(MIN_CHUNK);
    let [first, second] =
        regions(&[(0, 5000), (5000, 5000)], Access::ReadWrite).try_into().unwrap();
    let mut pins = Pins::new(sim.clone(), &config()).unwrap();
    let held = pins.pin_in_place(vec![first]).unwrap();
    let error = pins.pin_in_place(vec![second.clone()]).unwrap_err().to_string();
    assert!(error.contains("is pinned already"), "{error}");
    drop(held);
    assert_eq!(tiers(&pins.pin_in_place(vec![second]).unwrap()), [Pinned]);
    assert_clean(&sim);
}

#[test]
fn a_driver_that_cannot_pin_in_place_says_so_beforehand() {
    let sim = sim(MIN_CHUNK);
    let mut pins = Pins::new(sim.clone(), &config()).unwrap();
    sim.set_registering_read_only(false);
    pins.check_in_place(Access::ReadWrite).unwrap();
    let error = pins.check_in_place(Access::ReadOnly).unwrap_err();
    assert_eq!(error.to_string(), "registering read-only memory is not supported");
    let pinned = pins.pin_in_place(apart(&[MIB], Access::ReadOnly));
    assert!(matches!(pinned, Err(Error::Backend(hal::Error::Unsupported(_)))));
    sim.set_registering(false);
    assert!(pins.check_in_place(Access::ReadWrite).is_err());
}

#[test]
fn an_engines_memory_lives_until_it_is_unpinned_and_for_good_if_that_fails() {
    for (fails, owners) in [(false, 1), (true, 2)] {
        let (sim, memory) = (sim(MIN_CHUNK), Arc::new(vec![7_u8; MIB]));
        let mut pins = Pins::new(sim.clone(), &config()).unwrap();
        let blocks =
            pins.pin_in_place(vec![Region::of(memory.clone(), Access::ReadWrite)]).unwrap();
        assert_eq!(sim.peek(blocks[0].device_alias().unwrap(), MIB).unwrap(), *memory);
        if fails {
            sim.fail_all(Call::Unregister, driver_error);
        }
        drop(blocks);
        assert_eq!(Arc::strong_count(&memory), owners);
    }
}

#[test]
fn sizes_that_cannot_be_blocks_are_refused_by_position() {
    let mut pins = Pins::new(sim(MIN_CHUNK), &config()).unwrap();
    assert_eq!(pins.allocate(&[8, 0]).unwrap_err().to_string(), "block 1 is empty");
    assert!(pins.allocate(&[8, usize::MAX]).unwrap_err().to_string().starts_with("block 1 takes"));
    assert!(pins.allocate(&[]).unwrap().is_empty());
    assert!(pins.pin_in_place(Vec::new()).unwrap().is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_block_is_ever_partly_pinned(
        gaps_and_sizes in prop::collection::vec((prop_oneof![Just(0), 0..12 * KIB], 1..80 * KIB), 1..40),
        pins_bytes: bool,
        largest in 0..MIB,
        total in 0..2 * MIB,
        budget in prop::option::weighted(0.3, 0..MIB as u64),
        seed: u64,
    ) {
        let (sim, mut config) = (sim(MIN_CHUNK), config());
        let mut policy = sim.policy();
        policy.granule = if pins_bytes { 1 } else { os::page_size() };
        sim.set_policy(policy);
        sim.refuse_pins(move |pin| pin.len > largest || pin.pinned_bytes + pin.len > total);
        (config.max_chunk, config.ram_budget) = (Some(256 * KIB), budget);
        let mut end = 0;
        let place = |&(gap, size): &(usize, usize)| {
            end += gap + size;
            (end - size, size)
        };
        let mut places: Vec<_> = gaps_and_sizes.iter().map(place).collect();
        if seed.is_multiple_of(2) {
            fastrand::Rng::with_seed(seed).shuffle(&mut places);
        }

        let mut pins = Pins::new(sim.clone(), &config).unwrap();
        let blocks = pins.pin_in_place(regions(&places, Access::ReadOnly)).unwrap();
        let (report, live) = (pins.finish(), sim.live());
        for block in &blocks {
            let start = block.start().unwrap().addr().get();
            let end = start + block.size();
            let touched: Vec<_> = live.pins.iter().filter(|pin| pin.start < end && start < pin.end).cloned().collect();
            prop_assert_eq!(&touched, &Vec::from_iter(block.chunk()));
            prop_assert_eq!(touched.iter().any(|pin| pin.start <= start && end <= pin.end), block.tier() == Pinned);
        }
        prop_assert!(live.pinned_bytes() as u64 <= budget.unwrap_or(u64::MAX));
        prop_assert_eq!(report.ram.complement_bytes, live.pinned_bytes() as u64);
        prop_assert_eq!(report.warnings.is_empty(), blocks.iter().all(|block| block.tier() == Pinned));
        // Three halvings, the last rung, and a quarter at a time from 4 MiB.
        prop_assert!(report.refusals.len() <= 3 + 1 + 17);
        drop(blocks);
        assert_clean(&sim);
    }
}
