//! An engine whose routing stays on the device: a token is one launch of one graph.

use std::{collections::HashMap, ops::Range, sync::Arc};

use anyhow::{Context, Result, ensure};
use expert_memory::{Bank, ExpertId, ExpertSource, IdWidth, Store, Trace};
use hostpin_hal::{
    self as hal, Graph, Queue, Timeline,
    kernel::{self, Arrays, Launch},
};

/// A token's work, which is the same for every token.
pub struct Program {
    /// Without it the calls are made anew for each token.
    graph: Option<Box<dyn Graph>>,
    timeline: Arc<dyn Timeline>,
    calls: Vec<Call>,
}

pub enum Call {
    Resolve(Store, u32, expert_memory::Routing),
    Kernel(Launch),
}

impl Program {
    /// # Safety
    ///
    /// All memory that the kernels name stays allocated until the last run is over.
    pub unsafe fn new(timeline: &Arc<dyn Timeline>, calls: Vec<Call>) -> Self {
        Self { graph: None, timeline: timeline.clone(), calls }
    }

    /// Makes it a graph, if that can be.
    pub fn captured(mut self) -> Result<Self> {
        let is_by_host = |call: &Call| matches!(call, Call::Resolve(it, ..) if !it.can_capture());
        if self.calls.iter().any(is_by_host) {
            return Ok(self);
        }
        match self.timeline.begin_capture() {
            Err(hal::Error::Unsupported(_)) => return Ok(self),
            begun => begun?,
        }
        let captured = self.run();
        self.graph = Some(self.timeline.end_capture()?);
        captured.map(|()| self)
    }

    pub fn is_graph(&self) -> bool {
        self.graph.is_some()
    }

    /// Enqueues the work.
    pub fn run(&self) -> Result<()> {
        if let Some(graph) = &self.graph {
            // SAFETY: the promise made to `new`.
            return Ok(unsafe { graph.launch() }?);
        }
        self.calls.iter().try_for_each(|call| match call {
            Call::Resolve(store, layer, routing) => {
                Ok(store.resolve(*layer, routing, &self.timeline)?)
            }
            // SAFETY: as above.
            Call::Kernel(launch) => Ok(unsafe { self.timeline.launch(launch) }?),
        })
    }
}

/// Decodes a trace's tokens through `resolve`.
pub struct Captured {
    /// First, because dropping it waits for the stream.
    arrays: Arrays,
    program: Program,
    store: Store,
    /// The most ids of one layer. Each layer has so many entries.
    width: usize,
    /// The store's own, in order.
    layers: Vec<u32>,
    banks: Vec<Bank>,
    /// With it, a kernel sums up each expert that was resolved.
    checker: Option<Checker>,
}

struct Checker {
    source: Arc<dyn ExpertSource>,
    known: HashMap<ExpertId, u32>,
}

impl Captured {
    /// A layer that is wider than `ring_slots` is resolved in parts. `checked` is the source to
    /// compare every resolved expert with.
    pub fn new(
        store: &Store,
        layers: Vec<u32>,
        stream: &Queue,
        trace: &Trace,
        ring_slots: usize,
        checked: Option<Arc<dyn ExpertSource>>,
    ) -> Result<Self> {
        let width = trace.tokens().flatten().map(<[_]>::len).max().unwrap_or(0).max(1);
        let banks = layers.iter().map(|&layer| store.bank(layer)).collect::<Result<Vec<_>, _>>()?;
        let arrays = Arrays::new(stream, layers.len() * width, IdWidth::Bits32)?;
        let checked = checked.filter(|_| store.can_capture());
        let mut calls = Vec::new();
        for (position, (&layer, bank)) in layers.iter().zip(&banks).enumerate() {
            let Range { start, end } = entries(position, width);
            for part in (start..end).step_by(ring_slots).map(|at| at..end.min(at + ring_slots)) {
                // SAFETY: `decode` runs it in a step of this stream, and waits for that.
                let routing = unsafe { arrays.routing(part.clone()) }?;
                calls.push(Call::Resolve(store.clone(), layer, routing));
                if checked.is_some() {
                    calls.push(Call::Kernel(digest(&arrays, part, bank)?));
                }
            }
        }
        // SAFETY: the arrays and the banks are kept beside it.
        let program = unsafe { Program::new(stream.timeline(), calls) }.captured()?;
        let checker = checked.map(|source| Checker { source, known: HashMap::new() });
        Ok(Self { arrays, program, store: store.clone(), width, layers, banks, checker })
    }

    pub fn is_graph(&self) -> bool {
        self.program.is_graph()
    }

    /// Runs a step over those of a token's `layers` that are this store's.
    pub fn decode(&mut self, layers: &[&[ExpertId]]) -> Result<()> {
        let mut routed = vec![None; self.banks.len() * self.width];
        for &experts in layers.iter().filter(|experts| !experts.is_empty()) {
            let Ok(position) = self.layers.binary_search(&experts[0].layer) else { continue };
            let entries = routed[entries(position, self.width)].iter_mut();
            entries.zip(experts).for_each(|(entry, &id)| *entry = Some(id));
        }
        let ids = routed.iter().map(|id| id.map_or(-1, |id| id.expert.into()));
        self.arrays.set(&Vec::from_iter(ids))?;
        let step = self.store.begin_step(&self.program.timeline)?;
        self.program.run()?;
        step.finish()?;

        let Some(checker) = &mut self.checker else { return Ok(()) };
        for (at, (id, sum)) in routed.into_iter().zip(self.arrays.results()?.1).enumerate() {
            let Some(id) = id else { continue };
            let expected = checker.sum(id, &self.banks[at / self.width])?;
            ensure!(sum == expected, "{id} is wrong on the device: its bytes have another sum");
        }
        Ok(())
    }
}

impl Checker {
    fn sum(&mut self, id: ExpertId, bank: &Bank) -> Result<u32> {
        if let Some(&sum) = self.known.get(&id) {
            return Ok(sum);
        }
        let mut sum = 0_u32;
        for (part, range) in bank.part_ranges().enumerate() {
            let mut bytes = vec![0; range.len()];
            self.source.read(id, part, 0, &mut bytes).with_context(|| format!("reading {id}"))?;
            sum = sum.wrapping_add(kernel::digest(&bytes, range.start));
        }
        self.known.insert(id, sum);
        Ok(sum)
    }
}

/// The entries of the layer at `position`, where each has `width` of them.
pub fn entries(position: usize, width: usize) -> Range<usize> {
    position * width..(position + 1) * width
}

/// A kernel that reads all of each expert in a `part` of the slots.
pub fn digest(arrays: &Arrays, part: Range<usize>, bank: &Bank) -> Result<Launch> {
    let size = bank.part_ranges().last().map_or(0, |part| part.end).next_multiple_of(16);
    Ok(arrays.digest(part, bank.address(), bank.stride(), size)?)
}
