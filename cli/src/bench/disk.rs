//! Misses from a cold file, with RAM for a quarter of the model.

use std::{cell::Cell, sync::Arc};

use anyhow::{Result, ensure};
use expert_memory::{Model, Tier, Trace};

use super::{
    Skipped,
    direct_reads::DirectReads,
    plain_reads::PlainReads,
    plan::Plan,
    race::race,
    row::{
        GB_PER_SECOND,
        Role::{Ceiling, Hostpin},
        Row,
    },
};
use crate::engine::Engine;

const TOP_K: usize = 8;
const TOKENS: usize = 2;
const DEPTHS: [(&str, usize); 3] = [
    ("direct reads, 4 at a time", 4),
    ("direct reads, 16 at a time", 16),
    ("direct reads, 64 at a time", 64),
];

pub fn rows(plan: &Plan) -> Result<Vec<Row>> {
    let model = Arc::new(Model::open(plan.model()?)?);
    let files = PlainReads::new(&model, plan.threads)?;
    files.cool()?;
    ensure!(files.has_direct_reads(), Skipped("this file system has no direct reads"));
    let rows = [("disk", "fetch", false), ("disk-resolve", "resolve", true)];
    let row = |(name, verb, resolves)| {
        let title = format!("{verb} {TOP_K} misses a layer from a cold file");
        let row = measure(plan, &model, resolves, Row::new(plan, name, title, GB_PER_SECOND))?;
        let cached = 100.0 * files.cached_share().unwrap_or(0.0);
        Ok(row
            .of_ceiling(0.8)
            .note(format!("the page cache holds {cached:.1}% of the file afterwards")))
    };
    rows.into_iter().map(row).collect()
}

fn measure(plan: &Plan, model: &Arc<Model>, resolves: bool, row: Row) -> Result<Row> {
    let (catalog, mut config) = (model.catalog(), plan.config.clone());
    (config.ram_budget, config.require_pinned) = (Some(catalog.bytes() / 4), false);
    config.resolve = resolves;
    let mut engine = Engine::load(&plan.backend, model.clone(), &config, false)?;

    let ((store, timeline), mut random) = (engine.first(), fastrand::Rng::with_seed(0));
    let mut layers = Vec::new();
    for experts in catalog.layers() {
        let lease = store.lease(&Vec::from_iter(experts.iter().map(|it| it.id)), timeline)?;
        let on_file = lease.experts().filter(|view| view.tier() == Tier::File);
        let mut ids = Vec::from_iter(on_file.map(|view| view.expert().id));
        random.shuffle(&mut ids);
        layers.push(ids);
    }
    // Each sample reads other experts than the last, which a virtual disk's host may still have
    // cached.
    let next = Cell::new(0);
    let next_tokens = || {
        let mut trace = Trace::empty(catalog);
        for _ in 0..TOKENS {
            let first = next.replace(next.get() + TOP_K);
            let route = |ids: &'_ Vec<_>| {
                Vec::from_iter(ids.iter().cycle().skip(first).take(TOP_K.min(ids.len())).copied())
            };
            trace.push_token(&Vec::from_iter(layers.iter().flat_map(route)))?;
        }
        anyhow::Ok(trace)
    };

    let mut contenders = vec![Hostpin.by("hostpin", || {
        let before = engine.group.stats().bytes_from_file;
        let seconds = engine.replay(&next_tokens()?)?.seconds;
        Ok((engine.group.stats().bytes_from_file - before) as f64 / 1e9 / seconds)
    })];
    for (name, depth) in DEPTHS {
        let (mut reads, next_tokens) = (DirectReads::new(model, depth)?, &next_tokens);
        contenders.push(
            Ceiling.by(name, move || reads.rate(next_tokens()?.tokens().flatten().flatten())),
        );
    }
    race(plan, row, contenders)
}
