//! A store that gets every expert from the model's file.

use std::{path::Path, sync::Arc};

use expert_memory::{
    Config, IdWidth, Model, Result, Store,
    hal::{Backend, HostTimeline, Queue, Route, kernel::Arrays},
};
use hostpin_backends::sim::Sim;

use crate::support::id;

/// A store whose experts are all on disk or all pinned in place, and one way to ask it.
pub struct Scene {
    store: Store,
    sim: Arc<Sim>,
    resolves: bool,
}

impl Scene {
    /// Whether the experts are in place, and whether they are resolved.
    pub const ALL: [(bool, bool); 4] = [(false, false), (false, true), (true, false), (true, true)];

    pub fn load(path: &Path, (is_in_place, resolves): (bool, bool)) -> Result<Self> {
        let (sim, mut config) = (Sim::new(), Config::default());
        (config.vram_budget, config.resolve) = (Some(0), resolves);
        match is_in_place {
            true => config.route = Some(Route::InPlace),
            false => config.ram_budget = Some(0),
        }
        let store = Store::load(sim.clone(), Arc::new(Model::open(path)?), &config)?;
        assert_eq!(store.report().ram.in_place_bytes > 0, is_in_place);
        Ok(Self { store, sim, resolves })
    }

    /// Asks for an expert of layer 1.
    pub fn ask(&self, expert: u32) -> Result<()> {
        if !self.resolves {
            return self.store.fetch(&[id(1, expert)], &HostTimeline::shared()).map(drop);
        }
        let stream = Queue::new(&(self.sim.clone() as Arc<dyn Backend>))?;
        let mut arrays = Arrays::new(&stream, 1, IdWidth::Bits32)?;
        arrays.set(&[expert.into()])?;
        // SAFETY: the arrays wait for their stream.
        let routing = unsafe { arrays.routing(0..1) }?;
        let step = self.store.begin_step(stream.timeline())?;
        self.store.resolve(1, &routing, stream.timeline())?;
        step.finish().map(drop)
    }
}
