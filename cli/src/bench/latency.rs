//! What the store adds to a token.

use std::{cell::Cell, hint::black_box, num::NonZeroUsize};

use anyhow::{Result, ensure};
use expert_memory::{ExpertId, ExpertSource, Replay, Stats, Tier, Trace};

use super::{
    link::USUAL_EXPERT,
    plan::Plan,
    race::{race, seconds},
    row::{
        Bound::AtMost,
        Role::{Baseline, Ceiling, Hostpin},
        Row,
    },
};
use crate::{engine::Engine, memory_source::MemorySource, terminal::percent};

const MICROSECONDS: &str = "µs";
const TOP_K: usize = 10;

/// The geometry and the three size classes of Qwen3.8-Flash-Next, with a quarter cached. The
/// experts are tiny, since these rows time bookkeeping.
fn large_store(plan: &Plan) -> Result<Engine> {
    let layers: Vec<_> = (0..48).map(|layer| 256 * (1 + layer % 3)).collect();
    let source = MemorySource::filled(&layers, 512)?;
    let config = plan.with_cache(source.catalog().bytes() / 4);
    Engine::load(&plan.backend, source, &config, false)
}

pub fn lease(plan: &Plan) -> Result<Row> {
    const LEASES: usize = 10_000;
    let engine = large_store(plan)?;
    let (store, timeline) = engine.first();
    let all: Vec<_> = store.catalog().experts().iter().map(|expert| expert.id).collect();
    let mut resident: Vec<ExpertId> = (store.lease(&all, timeline)?.experts())
        .filter_map(|view| (view.tier() == Tier::Vram).then_some(view.expert().id))
        .collect();
    ensure!(resident.len() >= TOP_K, "the cache holds only {} experts", resident.len());
    fastrand::Rng::with_seed(0).shuffle(&mut resident);

    let each = |step: &dyn Fn(&[ExpertId]) -> Result<()>| {
        let mut routes = resident.chunks_exact(TOP_K).cycle().take(LEASES);
        let seconds = seconds(|| routes.try_for_each(step))?;
        engine.wait().map(|()| seconds * 1e6 / LEASES as f64)
    };
    // The timeline is a queue of the device, so dropping a lease records a real fence.
    let lease = |experts: &[ExpertId]| {
        for expert in store.lease(experts, timeline)?.experts() {
            black_box(expert.device_address());
        }
        Ok(())
    };
    let contenders = vec![
        Hostpin.by("hostpin", || each(&lease)),
        Ceiling.by("the fence alone", || each(&|_| Ok(timeline.record().map(drop)?))),
    ];
    let title = "lease ten resident experts and drop the lease".into();
    Ok(race(plan, Row::new(plan, "lease", title, MICROSECONDS), contenders)?.target(AtMost(5.0)))
}

pub fn choose(plan: &Plan) -> Result<Row> {
    // Two half-lives, so that the warm-up leaves counts like those of a long run.
    const TOKENS: usize = 64;
    let engine = large_store(plan)?;
    let (store, timeline) = engine.first();
    let trace = Trace::synthetic(store.catalog(), TOKENS * (1 + plan.repeats), TOP_K, 0)?;
    let mut tokens = trace.tokens();
    let end_tokens = || {
        let mut total = 0.0;
        for mut layers in tokens.by_ref().take(TOKENS) {
            layers.try_for_each(|experts| store.lease(experts, timeline).map(drop))?;
            total += seconds(|| Ok(store.end_token()?))?;
            store.settle()?;
        }
        Ok(total * 1e6 / TOKENS as f64)
    };
    let title = "choose and begin a token's swaps among 48 x 512 experts".into();
    let row = Row::new(plan, "choose", title, MICROSECONDS);
    let row = race(plan, row, vec![Hostpin.by("hostpin", end_tokens)])?;
    let Stats { swaps, tokens, .. } = store.stats();
    Ok(row.target(AtMost(100.0)).note(format!("{:.1} swaps a token", swaps as f64 / tokens as f64)))
}

pub fn replay(plan: &Plan) -> Result<Row> {
    const OFF: &str = "hostpin, swaps off";
    const PER_LAYER: usize = 32;
    let layers = (plan.link_bytes / USUAL_EXPERT / PER_LAYER).max(1);
    let source = MemorySource::filled(&vec![USUAL_EXPERT; layers], PER_LAYER)?;
    let (tokens, top_k) = (if plan.is_gpu { 96 } else { 32 }, 8);
    let trace = Trace::synthetic(source.catalog(), tokens, top_k, 0)?;
    let mut on = plan.with_cache(source.catalog().bytes() / 4);
    // In so small a model, the default ring would be a second cache.
    on.ring_slots = NonZeroUsize::new(2 * top_k);
    let mut off = on.clone();
    off.swaps.per_round = 0;

    // Each sample starts afresh, so it pays for the swaps that warm the cache.
    let replay = |config, hit_rate: &Cell<f64>| {
        let mut engine = Engine::load(&plan.backend, source.clone(), config, false)?;
        let (played, stats) = (engine.replay(&trace)?, engine.group.stats());
        hit_rate.set(percent(stats.hits, stats.lookups));
        Ok(played.seconds * 1e3 / tokens as f64)
    };
    let (hits_on, hits_off) = Default::default();
    let contenders = vec![
        Hostpin.by("hostpin", || replay(&on, &hits_on)),
        Baseline.by(OFF, || replay(&off, &hits_off)),
    ];
    let title = format!("a token of {layers} x {PER_LAYER} experts, a quarter of them cached");
    let row = race(plan, Row::new(plan, "replay", title, "ms"), contenders)?;
    let hits = format!("{:.1}% hit with swaps, {:.1}% without", hits_on.get(), hits_off.get());
    Ok(row.against(OFF, AtMost(1.0)).note(hits))
}
