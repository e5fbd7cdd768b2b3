//! The ladder's invariants, over random drivers and expert sizes.

use expert_memory::{
    Complement, ExpertSource, Profile, Stop, Tier,
    hal::{HostPinAllocator, Route, os},
};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::support::*;

const MIN_CHUNK: usize = 32 * KIB;

/// A driver that refuses by size, by total, by count, and now and then for no reason.
#[derive(Clone, Debug)]
struct Driver {
    largest: usize,
    total: usize,
    chunks: usize,
    whim: Option<u64>,
}

fn drivers() -> impl Strategy<Value = Driver> {
    (0..MIB, 0..3 * MIB, 0..60_usize, prop::option::weighted(0.3, any::<u64>()))
        .prop_map(|(largest, total, chunks, whim)| Driver { largest, total, chunks, whim })
}

/// Most experts are far below the smallest chunk, and some are above it.
fn layers() -> impl Strategy<Value = Vec<Vec<usize>>> {
    let part = prop_oneof![4 => 1..6 * KIB, 1 => MIN_CHUNK..2 * MIN_CHUNK];
    prop::collection::vec(prop::collection::vec(part, 1..4), 1..6)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_driver_gets_a_prefix_of_the_ranking_in_disjoint_chunks(
        driver in drivers(),
        layers in layers(),
        per_layer in 1..24_u32,
        route in prop_oneof![Just(Route::Allocate), Just(Route::Register)],
        halvings in 0..6_usize,
        budget in prop::option::weighted(0.3, 0..2 * MIB as u64),
        seed: u64,
    ) {
        let (sim, source) = (sim(MIN_CHUNK), Source::new(&layers, per_layer));
        let Driver { largest, total, chunks, whim } = driver;
        let mut whims = whim.map(fastrand::Rng::with_seed);
        sim.refuse_pins(move |pin| {
            let on_a_whim = whims.as_mut().is_some_and(|rng| rng.u8(..5) == 0);
            on_a_whim || pin.len > largest || pin.pinned_bytes + pin.len > total || pin.pinned_chunks >= chunks
        });
        let (mut config, mut rng) = (config(), fastrand::Rng::with_seed(seed));
        config.profile = Profile::from_counts(source.ids().into_iter().map(|id| (id, rng.f64()))).unwrap();
        (config.route, config.max_chunk, config.ram_budget) = (Some(route), Some(MIN_CHUNK << halvings), budget);

        let complement = Complement::load(sim.clone(), source.clone(), &config).unwrap();
        let (report, pins) = (complement.report(), sim.live().pins);
        let ranking = config.profile.rank(source.catalog()).unwrap();
        let views: Vec<_> = ranking.iter().map(|&id| complement.get(id).unwrap()).collect();

        prop_assert!(views.is_sorted_by_key(|view| view.tier()), "the tiers follow the ranking");
        for view in views.iter().filter(|view| view.tier() != Tier::File) {
            let bytes = view.host_bytes().unwrap();
            let (start, end) = (bytes.as_ptr_range().start.addr(), bytes.as_ptr_range().end.addr());
            let touched = pins.iter().filter(|pin| pin.start < end && start < pin.end).count();
            let inside = pins.iter().filter(|pin| pin.start <= start && end <= pin.end).count();
            let expected = usize::from(view.tier() == Tier::Pinned);
            prop_assert_eq!((touched, inside), (expected, expected));
            prop_assert!(start.is_multiple_of(256) && bytes == image(view));
        }
        prop_assert!(pins.iter().all(|pin| (pin.start | pin.end).is_multiple_of(os::page_size())));
        prop_assert!(pins.windows(2).all(|pair| pair[0].end <= pair[1].start));
        prop_assert!(report.refusals.len() <= halvings + 1);
        prop_assert!(report.ram.complement_bytes <= budget.unwrap_or(u64::MAX));

        let pinned: u64 = report.chunks.iter().map(|chunk| chunk.bytes).sum();
        prop_assert_eq!((report.chunks.len(), pinned), (pins.len(), sim.live().pinned_bytes() as u64));
        prop_assert_eq!(report.chunks.iter().map(|chunk| chunk.experts).sum::<usize>(), report.tiers.pinned.experts);
        prop_assert_eq!(report.warnings.is_empty(), report.stop == Stop::Complete);
        if report.stop == Stop::Refused {
            let next = views[report.tiers.pinned.experts].size().next_multiple_of(os::page_size());
            let last = report.refusals.last().unwrap().bytes as usize;
            prop_assert!(last <= next.max(sim.policy().min_chunk), "it stopped only at the smallest request");
        }
        drop(complement);
        assert_clean(&sim);
    }
}
