//! The ladder's invariants, over random drivers and expert sizes.

use expert_memory::{
    Complement, ExpertSource, ExpertView, Profile, Stop, Tier, WarningKind,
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
    fn any_driver_gets_the_hottest_experts_that_it_takes_in_disjoint_chunks(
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

        let min_chunk = sim.policy().min_chunk;
        let is_passed_over = |view: &&ExpertView| view.tier() == Tier::Pageable && view.size() > min_chunk * 3 / 4;
        let tiers: Vec<_> = views.iter().filter(|view| !is_passed_over(view)).map(ExpertView::tier).collect();
        prop_assert!(tiers.is_sorted(), "the tiers follow the ranking, but for large experts");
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
        // Each refusal of a large expert takes a quarter off the size that is still asked for.
        let largest = views.iter().map(ExpertView::size).max().unwrap().next_multiple_of(os::page_size());
        let quarters = (largest as f64 / min_chunk as f64).log(4.0 / 3.0).ceil().max(0.0) as usize;
        prop_assert!(report.refusals.len() <= halvings + 1 + quarters);
        prop_assert!(report.ram.complement_bytes <= budget.unwrap_or(u64::MAX));

        let pinned: u64 = report.chunks.iter().map(|chunk| chunk.bytes).sum();
        prop_assert_eq!((report.chunks.len(), pinned), (pins.len(), sim.live().pinned_bytes() as u64));
        prop_assert_eq!(report.chunks.iter().map(|chunk| chunk.experts).sum::<usize>(), report.tiers.pinned.experts);
        prop_assert_eq!(kinds(report).iter().all(|&kind| kind == WarningKind::RouteChanged), report.stop == Stop::Complete);
        if let Some(coldest) = views.iter().rfind(|view| view.tier() == Tier::Pageable) {
            let asked = coldest.size().next_multiple_of(os::page_size()) * 4 / 3 + 4;
            let last = report.refusals.last().unwrap().bytes as usize;
            let is_stopped = views.iter().rfind(|view| view.tier() != Tier::File).unwrap().tier() != Tier::Pinned;
            prop_assert!(!is_stopped || last <= asked.max(min_chunk * 4 / 3 + 4), "it stopped only at a small request");
        }
        drop(complement);
        assert_clean(&sim);
    }
}
