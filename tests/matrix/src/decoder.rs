//! An engine that resolves its experts in the best way that its backend has, and checks the digest
//! of every slot that it is given.

use std::{collections::HashMap, fmt, ops::Range, ptr::NonNull, sync::Arc};

use anyhow::{Result, ensure};
use expert_memory::{Bank, ExpertId, IdWidth, Routing, Store};
use hostpin_hal::{
    Backend, CopyQueue, Error, Graph, HostBuffer, Queue, RawCopy, Timeline,
    kernel::{self, Arrays},
};

use crate::replay::{LAYERS, Noise};

/// The ids of one layer.
pub const WIDTH: usize = 5;

pub type Ids = [[i64; WIDTH]; LAYERS as usize];

/// How a step runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Graph,
    Launches,
    Host,
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Graph => "as a graph",
            Self::Launches => "as plain launches",
            Self::Host => "by the host",
        })
    }
}

pub struct Decoder {
    /// First, because dropping it waits for the stream.
    arrays: Arrays,
    graph: Option<Box<dyn Graph>>,
    stream: Queue,
    /// Where no kernel runs, this brings the slots to the host.
    reader: Arc<dyn CopyQueue>,
    store: Store,
    banks: Vec<Bank>,
    source: Arc<Noise>,
    /// The digests that have been worked out so far.
    digests: HashMap<ExpertId, u32>,
}

fn entries(layer: usize) -> Range<usize> {
    layer * WIDTH..(layer + 1) * WIDTH
}

/// The bytes of a slot that are summed. Those between the parts are zeros, which add nothing.
fn summed_bytes(bank: &Bank) -> usize {
    bank.part_ranges().last().map_or(0, |part| part.end.next_multiple_of(16))
}

impl Decoder {
    pub fn new(backend: &Arc<dyn Backend>, store: &Store, source: &Arc<Noise>) -> Result<Self> {
        let stream =
            if store.can_capture() { Queue::for_kernels(backend) } else { Queue::new(backend) }?;
        let mut decoder = Self {
            arrays: Arrays::new(&stream, LAYERS as usize * WIDTH, IdWidth::Bits64)?,
            graph: None,
            stream,
            reader: backend.create_queue()?,
            store: store.clone(),
            banks: (0..LAYERS).map(|layer| store.bank(layer)).collect::<Result<_, _>>()?,
            source: source.clone(),
            digests: HashMap::new(),
        };
        if store.can_capture() {
            match decoder.timeline().begin_capture() {
                Err(Error::Unsupported(_)) => return Ok(decoder),
                begun => begun?,
            }
            let captured = decoder.enqueue();
            decoder.graph = Some(decoder.timeline().end_capture()?);
            captured?;
        }
        Ok(decoder)
    }

    pub fn way(&self) -> Way {
        match self.graph {
            Some(_) => Way::Graph,
            None if self.store.can_capture() => Way::Launches,
            None => Way::Host,
        }
    }

    pub fn timeline(&self) -> &Arc<dyn Timeline> {
        self.stream.timeline()
    }

    pub fn routing(&self, layer: usize) -> Result<Routing> {
        // SAFETY: the arrays wait for their stream, and the decoder has the store.
        Ok(unsafe { self.arrays.routing(entries(layer)) }?)
    }

    /// Runs a step. The inner result is the step's own; if that is good, every digest was right.
    pub fn step(&mut self, ids: &Ids) -> Result<expert_memory::Result<()>> {
        self.set(ids)?;
        let step = self.store.begin_step(self.timeline())?;
        let by_host = match self.way() {
            Way::Host => Some(self.resolve_and_read()?),
            _ => self.enqueue().map(|()| None)?,
        };
        if let Err(error) = step.finish() {
            return Ok(Err(error));
        }
        let (slots, by_kernel) = self.arrays.results()?;
        let found = slots.into_iter().zip(by_host.unwrap_or(by_kernel));
        for (at, (&id, (slot, sum))) in ids.as_flattened().iter().zip(found).enumerate() {
            let Ok(expert) = u32::try_from(id) else {
                ensure!(slot == -1, "the id {id} got slot {slot}");
                continue;
            };
            let expert = ExpertId::new((at / WIDTH) as u32, expert);
            let parts = self.banks[at / WIDTH].part_ranges().enumerate();
            let sums = parts.map(|(part, range)| {
                kernel::digest(&self.source.part(expert, part)[..range.len()], range.start)
            });
            let right =
                self.digests.entry(expert).or_insert_with(|| sums.fold(0, u32::wrapping_add));
            ensure!(sum == *right, "slot {slot} does not hold {expert}");
        }
        Ok(Ok(()))
    }

    pub fn set(&mut self, ids: &Ids) -> Result<()> {
        Ok(self.arrays.set(ids.as_flattened())?)
    }

    /// Enqueues the kernels of a step.
    pub fn enqueue(&self) -> Result<()> {
        if let Some(graph) = &self.graph {
            // SAFETY: the decoder has the arrays, the banks and the store, and awaits its stream.
            return Ok(unsafe { graph.launch() }?);
        }
        for (layer, bank) in self.banks.iter().enumerate() {
            self.store.resolve(layer as u32, &self.routing(layer)?, self.timeline())?;
            let (address, size) = (bank.address(), summed_bytes(bank));
            let digest = self.arrays.digest(entries(layer), address, bank.stride(), size)?;
            // SAFETY: as above.
            unsafe { self.timeline().launch(&digest) }?;
        }
        Ok(())
    }

    /// Does the work of a step with no kernel, and returns the digests.
    fn resolve_and_read(&mut self) -> Result<Vec<u32>> {
        let mut sums = Vec::new();
        for (layer, bank) in self.banks.iter().enumerate() {
            self.store.resolve(layer as u32, &self.routing(layer)?, self.timeline())?;
            self.reader.wait_for(&self.timeline().record()?)?;
            for &slot in &self.arrays.results()?.0[entries(layer)] {
                let mut bytes = HostBuffer::map(summed_bytes(bank), false)?;
                if let Ok(slot) = u64::try_from(slot) {
                    let from = bank.address() + slot * bank.stride() as u64;
                    let copy = RawCopy::new(NonNull::from(&mut *bytes).cast(), from, bytes.len());
                    // SAFETY: the slot holds until the next resolve, and the copy is waited for.
                    let enqueued = unsafe { self.reader.download(&[copy]) };
                    self.reader.record()?.wait().and(enqueued)?;
                }
                sums.push(kernel::digest(&bytes, 0));
            }
        }
        Ok(sums)
    }
}
