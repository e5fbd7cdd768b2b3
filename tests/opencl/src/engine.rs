//! A store on one backend, and all that can be seen of its steps.

use std::sync::Arc;

use anyhow::{Result, ensure};
use expert_memory::{Config, IdWidth, Stats, Store};
use hostpin_decoder::{Decoder, Lookup, Options};
use hostpin_hal::{Backend, Queue};

use crate::model::Model;

pub struct Engine {
    pub decoder: Decoder,
    pub store: Store,
}

pub struct StepResult {
    pub outcome: expert_memory::Result<()>,
    pub lookups: Vec<Lookup>,
    pub stats: Stats,
}

impl Engine {
    pub fn new(
        backend: &Arc<dyn Backend>,
        model: &Arc<Model>,
        config: &Config,
        ids_per_layer: usize,
        id_width: IdWidth,
    ) -> Result<Self> {
        let store = Store::load(backend.clone(), model.clone(), config)?;
        ensure!(store.can_capture(), "the kernel is not used: {:?}", store.report().warnings);
        let options = Options::new(&store, ids_per_layer, id_width);
        let decoder = Decoder::new(&store, &Queue::for_kernels(backend)?, options)?;
        Ok(Self { decoder, store })
    }

    pub fn step(&mut self, layers: &[&[i64]]) -> Result<StepResult> {
        let outcome = self.decoder.start_step(layers)?.finish();
        Ok(StepResult { outcome, lookups: self.decoder.lookups()?, stats: self.store.stats() })
    }
}
