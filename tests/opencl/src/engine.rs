//! A store on one backend, and all that can be seen of its steps.

use std::sync::Arc;

use anyhow::{Result, ensure};
use expert_memory::{Bank, Config, IdWidth, Stats, Store};
use hostpin_hal::{Backend, Queue, kernel::Arrays};

use crate::model::Model;

pub struct Engine {
    /// First, because dropping it waits for the stream.
    arrays: Arrays,
    stream: Queue,
    banks: Vec<Bank>,
    pub store: Store,
}

pub struct Seen {
    pub outcome: expert_memory::Result<()>,
    pub slots: Vec<i64>,
    pub digests: Vec<u32>,
    pub stats: Stats,
}

impl Engine {
    /// An engine whose steps have `count` ids in all layers together.
    pub fn new(
        backend: &Arc<dyn Backend>,
        model: &Arc<Model>,
        config: &Config,
        count: usize,
        width: IdWidth,
    ) -> Result<Self> {
        let store = Store::load(backend.clone(), model.clone(), config)?;
        ensure!(store.can_capture(), "the kernel is not used: {:?}", store.report().warnings);
        let layers = 0..store.catalog().layers().len() as u32;
        let banks = layers.map(|layer| store.bank(layer)).collect::<Result<_, _>>()?;
        let stream = Queue::for_kernels(backend)?;
        Ok(Self { arrays: Arrays::new(&stream, count, width)?, stream, banks, store })
    }

    /// Each layer has an equal share of `ids`.
    pub fn step(&mut self, ids: &[i64]) -> Result<Seen> {
        let (timeline, each) = (self.stream.timeline(), ids.len() / self.banks.len());
        self.arrays.set(ids)?;
        let step = self.store.begin_step(timeline)?;
        for (layer, bank) in self.banks.iter().enumerate() {
            let (part, size) = (layer * each..(layer + 1) * each, bank.parts()[0].bytes);
            let digest = self.arrays.digest(part.clone(), bank.address(), bank.stride(), size)?;
            // SAFETY: this is the arrays' stream and the step's, and the step waits for it.
            unsafe {
                self.store.resolve(layer as u32, &self.arrays.routing(part)?, timeline)?;
                timeline.launch(&digest)?;
            }
        }
        let outcome = step.finish();
        let (slots, digests) = self.arrays.results()?;
        Ok(Seen { outcome, slots, digests, stats: self.store.stats() })
    }
}
