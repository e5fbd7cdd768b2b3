//! An engine whose step is one graph, and that checks what each resolved slot held.

use std::sync::Arc;

use expert_memory::{
    Bank, IdWidth, Result, Routing, Store,
    hal::{
        Backend, Graph, Queue, Timeline,
        kernel::{self, Arrays},
    },
};
use hostpin_backends::sim::Sim;

use crate::support::{id, part_bytes};

pub struct Decoder {
    arrays: Arrays,
    /// Missing where the store cannot capture.
    graph: Option<Box<dyn Graph>>,
    stream: Queue,
    store: Store,
    banks: Vec<Bank>,
    /// The ids of each layer.
    width: usize,
}

impl Decoder {
    pub fn new(sim: &Arc<Sim>, store: &Store, width: usize, ids: IdWidth) -> Result<Self> {
        // The simulator's queues run the engine's kernels, whatever it lets the store load.
        let stream = Queue::new(&(sim.clone() as Arc<dyn Backend>))?;
        let layers = 0..store.catalog().layers().len() as u32;
        let banks: Vec<Bank> = layers.map(|layer| store.bank(layer)).collect::<Result<_>>()?;
        let arrays = Arrays::new(&stream, banks.len() * width, ids)?;
        let mut decoder = Self { arrays, graph: None, stream, store: store.clone(), banks, width };
        if store.can_capture() {
            decoder.timeline().begin_capture()?;
            decoder.enqueue()?;
            decoder.graph = Some(decoder.timeline().end_capture()?);
        }
        Ok(decoder)
    }

    pub fn timeline(&self) -> &Arc<dyn Timeline> {
        self.stream.timeline()
    }

    pub fn routing(&self, layer: usize) -> Routing {
        // SAFETY: the arrays wait for their stream, and the simulator polices the rest.
        unsafe { self.arrays.routing(layer * self.width..(layer + 1) * self.width) }.unwrap()
    }

    /// Runs a step with these ids for each layer, and returns their slots.
    #[track_caller]
    pub fn token(&mut self, layers: &[&[i64]]) -> Result<Vec<i64>> {
        let ids = self.set(layers)?;
        let step = self.store.begin_step(self.timeline())?;
        self.enqueue()?;
        step.finish()?;
        let (slots, sums) = self.arrays.results()?;
        for (at, (&expert, sum)) in ids.iter().zip(sums).enumerate().filter(|it| *it.1.0 >= 0) {
            let expert = id((at / self.width) as u32, expert as u32);
            let parts = self.banks[at / self.width].part_ranges().enumerate();
            let sums =
                parts.map(|(n, it)| kernel::digest(&part_bytes(expert, n, it.len()), it.start));
            assert_eq!(sum, sums.fold(0, u32::wrapping_add), "{expert} in slot {}", slots[at]);
        }
        Ok(slots)
    }

    /// Launches the graph with no step around it, and returns the slots.
    pub fn launch_alone(&mut self, layers: &[&[i64]]) -> Vec<i64> {
        self.set(layers).and_then(|_| self.enqueue()).unwrap();
        self.arrays.results().unwrap().0
    }

    fn set(&mut self, layers: &[&[i64]]) -> Result<Vec<i64>> {
        let padded = |ids: &&[i64]| [ids, &vec![-1; self.width - ids.len()][..]].concat();
        let ids: Vec<i64> = layers.iter().flat_map(padded).collect();
        self.arrays.set(&ids)?;
        Ok(ids)
    }

    fn enqueue(&self) -> Result<()> {
        if let Some(graph) = &self.graph {
            // SAFETY: the decoder has the arrays, the banks and the store.
            return Ok(unsafe { graph.launch() }?);
        }
        for (layer, bank) in self.banks.iter().enumerate() {
            self.store.resolve(layer as u32, &self.routing(layer), self.timeline())?;
            let size = bank.part_ranges().last().unwrap().end.next_multiple_of(16);
            let part = layer * self.width..(layer + 1) * self.width;
            let digest = self.arrays.digest(part, bank.address(), bank.stride(), size)?;
            // SAFETY: as above.
            unsafe { self.timeline().launch(&digest) }?;
        }
        Ok(())
    }
}
