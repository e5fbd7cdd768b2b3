//! The same seeded steps on two stores, which must agree in everything.

use std::{collections::BTreeSet, fmt::Debug, sync::Arc};

use anyhow::{Context, Result, ensure};
use expert_memory::{Config, Error, ExpertId, IdWidth};
use fastrand::Rng;
use hostpin_backends::{machine::Machine, sim::Sim};
use hostpin_decoder::Decoder;
use hostpin_hal::Backend;

use crate::{
    engine::{Engine, StepResult},
    model::{Layer, Model},
};

/// A model, and budgets that put some of it in every tier.
pub struct Scenario {
    pub name: &'static str,
    layers: &'static [Layer],
    /// The ids of one call.
    count: usize,
    ring_slots: usize,
    cache_kib: u64,
    ram_kib: u64,
    /// All that can be pinned, the doorbell and the staging buffers included.
    pins_kib: u64,
    steps: u32,
}

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "decoding from three banks",
        layers: &[(24, 4096), (33, 7008), (70, 4096), (100, 1040)],
        count: 14,
        ring_slots: 11,
        cache_kib: 160,
        ram_kib: 400,
        pins_kib: 1150,
        steps: 120,
    },
    Scenario {
        name: "batches of 700 ids in layers of 4,096 experts",
        layers: &[(4096, 256), (4096, 256)],
        count: 700,
        ring_slots: 400,
        cache_kib: 400,
        ram_kib: 1100,
        pins_kib: 1100,
        steps: 24,
    },
    Scenario {
        name: "experts of several bounce buffers",
        layers: &[(32, 600_016)],
        count: 5,
        ring_slots: 3,
        cache_kib: 4000,
        ram_kib: 9000,
        pins_kib: 23_500,
        steps: 48,
    },
];

impl Scenario {
    /// Returns a summary of what was compared.
    pub fn compare(&self, opencl: &Arc<dyn Backend>, width: IdWidth) -> Result<String> {
        let (sim, model) = (Sim::new(), Arc::new(Model::new(self.layers)?));
        sim.set_policy(opencl.policy());
        sim.set_mapping(false);
        // A CPU's copies are over at once, and which experts RAM keeps depends on when they are.
        sim.set_slow_polls(0);
        let mut real = self.engine(opencl.clone(), &model, width)?;
        let mut simulated = self.engine(sim.clone(), &model, width)?;

        let (mut rng, mut endings) = (Rng::with_seed(width.bytes() as u64), BTreeSet::new());
        for number in 0..self.steps {
            let mut ids = self.route(number, &mut rng);
            let unreadable = self.inject_fault(number, &mut ids, width, &mut rng);
            let step = |engine: &mut Engine| {
                *model.unreadable.lock() = unreadable;
                let result = engine.step(&Vec::from_iter(ids.chunks(self.count)));
                *model.unreadable.lock() = None;
                // What has landed by the next step must not depend on time.
                engine.store.settle()?;
                sim.run_all();
                result
            };
            let (found, expected) = (step(&mut real)?, step(&mut simulated)?);
            agree(&found, &expected, &mut real.decoder, &model)
                .context(format!("step {number}"))?;
            endings.insert(match found.outcome {
                Ok(()) => "right",
                Err(Error::UnknownExpert(_) | Error::Invalid(_)) => "a bad id",
                Err(Error::RingTooSmall { .. }) => "too many misses",
                Err(Error::Read { .. }) => "a failed read",
                Err(other) => return Err(other.into()),
            });
        }

        let stats = real.store.stats();
        let tiers = [stats.bytes_from_pinned, stats.bytes_from_pageable, stats.bytes_from_file];
        let took_every_path = endings.len() == 4 && !tiers.contains(&0) && stats.swaps > 0;
        ensure!(took_every_path, "not every path was taken: {endings:?}, {stats:?}");
        ensure!(sim.violations().is_empty(), "{:?}", sim.violations());
        Ok(format!("{} steps, {} lookups, {} swaps", stats.tokens, stats.lookups, stats.swaps))
    }

    fn engine(&self, on: Arc<dyn Backend>, model: &Arc<Model>, width: IdWidth) -> Result<Engine> {
        let mut config = Config::default();
        (config.resolve, config.ring_slots) = (true, self.ring_slots.try_into().ok());
        config.vram_budget = Some(self.cache_kib << 10);
        config.ram_budget = Some(self.ram_kib << 10);
        (config.max_chunk, config.pin_reserve) = (Some(self.ram_kib as usize * 128), Some(0));
        (config.vram_reserve, config.lock, config.swaps.half_life) = (0, false, 4.0);
        // With more threads, what is staged before a read fails would depend on timing.
        config.threads = 1.try_into().ok();
        let limit = format!("format = 1\npins.regions = ['{} KiB']", self.pins_kib);
        let backend = Machine::parse("few pins", &limit)?.lay_over(on);
        Engine::new(&backend, model, &config, self.count, width)
    }

    /// Ids with repeats and padding, skewed towards a window that drifts. In every eighth step they
    /// are all different, which is too many misses, or else a batch.
    fn route(&self, step: u32, rng: &mut Rng) -> Vec<i64> {
        let mut ids = Vec::new();
        for &(experts, _) in self.layers {
            let (spread, drift) = (rng.u32(..experts), step * experts / self.steps);
            ids.extend((0..self.count as u32).map(|at| {
                let rank = (rng.f32().powi(6) * experts as f32) as u32;
                match rng.u8(..10) {
                    _ if step % 8 == 7 => ((spread + at) % experts).into(),
                    0 => -1,
                    _ => i64::from(experts - 1 - (drift + rank) % experts),
                }
            }));
        }
        ids
    }

    /// Gives some steps a bad id, and returns for others an expert to make unreadable. A step has
    /// only one fault, since any thread of a kernel may be the first to report.
    fn inject_fault(
        &self,
        step: u32,
        ids: &mut [i64],
        width: IdWidth,
        rng: &mut Rng,
    ) -> Option<ExpertId> {
        let at = rng.usize(..ids.len());
        let (layer, experts) = (at / self.count, self.layers[at / self.count].0);
        match step % 8 {
            1 | 3 => {
                let expert = rng.u32(..experts);
                ids[at] = expert.into();
                return Some(ExpertId::new(layer as u32, expert));
            }
            5 => {
                let far = if width == IdWidth::Bits64 { 1 << 32 } else { i32::MIN.into() };
                ids[at] = [experts.into(), -2, far][step as usize / 8 % 3];
            }
            _ => {}
        }
        None
    }
}

fn agree(
    found: &StepResult,
    expected: &StepResult,
    decoder: &mut Decoder,
    model: &Model,
) -> Result<()> {
    let outcome =
        |result: &StepResult| [result.outcome.as_ref().map_err(ToString::to_string).copied()];
    let slots =
        |result: &StepResult| Vec::from_iter(result.lookups.iter().map(|lookup| lookup.slot));
    same("outcome", &outcome(found), &outcome(expected))?;
    same("slot", &slots(found), &slots(expected))?;
    same("statistics", &[found.stats], &[expected.stats])?;
    // What the slots of a failed step hold is not specified.
    if found.outcome.is_ok() {
        same("lookup", &found.lookups, &expected.lookups)?;
        for lookup in &found.lookups {
            decoder.check(lookup, model).context("both have the same wrong bytes")?;
        }
    }
    Ok(())
}

fn same<T: PartialEq + Debug>(what: &str, found: &[T], expected: &[T]) -> Result<()> {
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        ensure!(found == expected, "{what} {at} is {found:?}, and on the simulator {expected:?}");
    }
    Ok(())
}
