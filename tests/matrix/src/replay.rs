//! Fetching a trace as an engine would, and checking every byte that it is given.

use std::{fs, io, path::Path, ptr::NonNull, sync::Arc};

use anyhow::{Context, Result, ensure};
use expert_memory::{
    Catalog, Config, Expert, ExpertId, ExpertSource, Model, Part, Store, SyntheticModel, Trace,
};
use hostpin_hal::{Backend, CopyQueue, HostBuffer, RawCopy, Route, Timeline};

use crate::rig::Rig;

pub const LAYERS: u32 = 4;
pub const EXPERTS: u32 = 64;
pub const TOP_K: usize = 4;
/// Room for any one expert.
const CELL: usize = 128 << 10;

/// 25 MB of random experts in two sizes, with parts that need padding.
pub struct Noise {
    catalog: Catalog,
    bytes: Vec<u8>,
}

impl Noise {
    pub fn new() -> Result<Arc<Self>> {
        let expert = |index: u32| {
            let down = if index.is_multiple_of(LAYERS) { 90_001 } else { 70_003 };
            let parts = vec![Part::new("down", down), Part::new("up", 20_000)];
            Expert::new(ExpertId::new(index % LAYERS, index / LAYERS), parts)
        };
        let mut bytes = vec![0; 2 * CELL];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        Ok(Arc::new(Self {
            catalog: Catalog::new((0..EXPERTS * LAYERS).map(expert).collect())?,
            bytes,
        }))
    }

    /// The same experts as a model's file, in which their parts start at odd bytes.
    pub fn write(&self, path: &Path) -> Result<Model> {
        let sizes = |layer: &[Expert]| Vec::from_iter(layer[0].parts.iter().map(|part| part.bytes));
        let model =
            SyntheticModel::new(self.catalog.layers().map(sizes).collect(), EXPERTS).write(path)?;
        let mut bytes = fs::read(path)?;
        for Expert { id, parts, .. } in self.catalog.experts() {
            for (number, &Part { bytes: len, .. }) in parts.iter().enumerate() {
                let offset = model.location(*id, number)?.offset as usize;
                bytes[offset..][..len].copy_from_slice(&self.part(*id, number)[..len]);
            }
        }
        // Windows lets nobody write to a model that is open.
        drop(model);
        fs::write(path, bytes)?;
        Ok(Model::open(path)?)
    }

    /// Each part starts at its own place in the same random bytes.
    pub fn part(&self, id: ExpertId, part: usize) -> &[u8] {
        &self.bytes[(id.expert * LAYERS + id.layer) as usize * 64 + part * 32..]
    }
}

impl ExpertSource for Noise {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn read(&self, id: ExpertId, part: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        into.copy_from_slice(&self.part(id, part)[offset..][..into.len()]);
        Ok(())
    }
}

/// A quarter of the experts cached.
pub fn config() -> Config {
    let mut config = Config::default();
    (config.vram_budget, config.pin_reserve, config.lock) = (Some(6 << 20), Some(0), false);
    config
}

/// An engine whose kernels are downloads on its own stream.
pub struct Engine {
    queue: Arc<dyn CopyQueue>,
    seen: HostBuffer,
}

impl Engine {
    pub fn new(backend: &Arc<dyn Backend>) -> Result<Self> {
        let seen = HostBuffer::allocate(&(backend.clone() as _), LAYERS as usize * TOP_K * CELL)?;
        Ok(Self { queue: backend.create_queue()?, seen })
    }

    /// Replays a trace, then every expert. The engine waits only at the end of a token, so its
    /// reads are pending while the store moves on.
    pub fn replay(&mut self, store: &Store, source: &Noise) -> Result<()> {
        for token in Trace::synthetic(&source.catalog, 100, TOP_K, 1)?.tokens() {
            self.token(store, source, token)?;
        }
        let all: Vec<_> = source.catalog.experts().iter().map(|expert| expert.id).collect();
        for token in all.chunks(LAYERS as usize * TOP_K) {
            self.token(store, source, token.chunks(TOP_K))?;
        }
        let stats = store.stats();
        ensure!(stats.swaps > 0 && 0 < stats.hits && stats.hits < stats.lookups, "{stats:?}");
        Ok(())
    }

    /// Fetches these layers' experts, ends the token, and checks them.
    pub fn token<'a>(
        &mut self,
        store: &Store,
        source: &Noise,
        layers: impl Iterator<Item = &'a [ExpertId]>,
    ) -> Result<()> {
        let timeline: Arc<dyn Timeline> = self.queue.clone();
        let (start, mut routed) = (NonNull::from(&mut *self.seen).cast::<u8>(), Vec::new());
        let enqueue = || -> Result<()> {
            for layer in layers {
                for view in store.fetch(layer, &timeline)?.experts() {
                    let address = view.device_address().context("not on the device")?;
                    // SAFETY: each expert has a cell of its own, read only after the wait below.
                    // Dropping the lease keeps its slots until this copy is over.
                    unsafe {
                        let cell = start.add(routed.len() * CELL);
                        self.queue.download(&[RawCopy::new(cell, address, view.size())])?;
                    }
                    routed.push((view.expert().id, view.part_ranges().collect::<Vec<_>>()));
                }
                store.advance()?;
            }
            Ok(store.end_token()?)
        };
        let enqueued = enqueue();
        timeline.record()?.wait()?;
        enqueued?;
        for ((id, ranges), cell) in routed.into_iter().zip(self.seen.chunks(CELL)) {
            for (part, range) in ranges.into_iter().enumerate() {
                ensure!(source.part(id, part).starts_with(&cell[range]), "wrong bytes in {id}");
            }
        }
        Ok(())
    }
}

/// Loads the noise and replays it.
pub fn run(backend: &Arc<dyn Backend>, config: &Config) -> Result<Store> {
    let (mut engine, source) = (Engine::new(backend)?, Noise::new()?);
    let store = Store::load(backend.clone(), source.clone(), config)?;
    engine.replay(&store, &source)?;
    Ok(store)
}

/// By both routes, with so little to pin and so little RAM that every tier is in use.
pub fn every_tier(rig: &mut Rig) -> Result<()> {
    rig.limit_to("pins.regions = ['12 MiB']")?;
    for route in [Route::Allocate, Route::Register] {
        let mut config = config();
        (config.route, config.max_chunk) = (Some(route), Some(1 << 20));
        config.ram_budget = Some(14 << 20);
        let store = run(&rig.open()?, &config)?;
        let (tiers, stats) = (store.report().tiers, store.stats());
        let used = [tiers.vram, tiers.pinned, tiers.pageable, tiers.file].map(|it| it.experts > 0);
        ensure!(used == [true; 4], "{tiers:?}");
        ensure!(0 < stats.staged_bytes && stats.staged_bytes < stats.uploaded_bytes, "{stats:?}");
    }
    Ok(())
}
