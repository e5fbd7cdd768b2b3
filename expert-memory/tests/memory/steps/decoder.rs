//! The stand-in engine on the simulator, which panics if a resolved slot held the wrong bytes.

use std::{io, sync::Arc};

use expert_memory::{
    Catalog, ExpertId, ExpertSource, IdWidth, Result, Routing, Store,
    hal::{Backend, Queue, Timeline},
};
use hostpin_backends::sim::Sim;
use hostpin_decoder::Options;

use crate::support::part_bytes;

pub struct Decoder {
    inner: hostpin_decoder::Decoder,
    expected: Expected,
}

/// The bytes of every test's source, without that source's injected faults and count of reads.
struct Expected(Catalog);

impl ExpertSource for Expected {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn read(&self, id: ExpertId, part: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        into.copy_from_slice(&part_bytes(id, part, offset + into.len())[offset..]);
        Ok(())
    }
}

impl Decoder {
    pub fn new(sim: &Arc<Sim>, store: &Store, width: usize, ids: IdWidth) -> Result<Self> {
        // The simulator's queues run the engine's kernels, whatever it lets the store load.
        let stream = Queue::new(&(sim.clone() as Arc<dyn Backend>))?;
        let mut inner =
            hostpin_decoder::Decoder::new(store, &stream, Options::new(store, width, ids))?;
        inner.capture()?;
        assert_eq!(inner.is_graph(), store.can_capture());
        Ok(Self { inner, expected: Expected(store.catalog().clone()) })
    }

    pub fn timeline(&self) -> &Arc<dyn Timeline> {
        self.inner.timeline()
    }

    pub fn routing(&self, layer: usize) -> Routing {
        // SAFETY: the decoder waits for its stream, and the simulator polices the rest.
        unsafe { self.inner.routing(layer) }.unwrap()
    }

    /// Runs a step with these ids for each layer, and returns their slots.
    #[track_caller]
    pub fn token(&mut self, layers: &[&[i64]]) -> Result<Vec<i64>> {
        self.inner.start_step(layers)?.finish()?;
        let mut slots = Vec::new();
        for lookup in self.inner.lookups()? {
            self.inner.check(&lookup, &self.expected).unwrap();
            slots.push(lookup.slot);
        }
        Ok(slots)
    }

    /// Launches the graph with no step around it, and returns the slots.
    pub fn launch_alone(&mut self, layers: &[&[i64]]) -> Vec<i64> {
        self.inner.set_ids(layers).unwrap();
        self.inner.enqueue().unwrap();
        self.inner.lookups().unwrap().iter().map(|lookup| lookup.slot).collect()
    }
}
