//! The program that resolves and sums every layer of a store, and its check.

use std::{collections::HashMap, io, ops::Range, ptr::NonNull, sync::Arc};

use expert_memory::{Bank, ExpertId, ExpertSource, IdWidth, Result, Routing, Step, Store};
use hostpin_hal::{CopyQueue, Hold, HostBuffer, Queue, RawCopy, Timeline, kernel};

use crate::{PADDING, Program, slot_arrays, slots::expected_sum};

/// How the sum of each resolved slot is taken.
#[derive(Clone)]
pub enum Sums {
    /// No slot is read, so there is nothing to check.
    Skipped,
    /// By a kernel on the decoder's stream.
    ByKernel,
    /// By the host, which downloads each slot on this queue. For a backend without kernels.
    ByHost(Arc<dyn CopyQueue>),
}

/// The shape of a [`Decoder`]'s step.
#[derive(Clone)]
pub struct Options {
    /// The model's numbers of the layers to resolve, in order.
    pub layers: Vec<u32>,
    /// The most ids of one layer.
    pub ids_per_layer: usize,
    /// A layer with more ids than this is resolved in several calls. It is not 0.
    pub ids_per_call: usize,
    /// The width of the ids and the slots on the device.
    pub id_width: IdWidth,
    /// How the slots are read.
    pub sums: Sums,
}

impl Options {
    /// Every layer of `store`, each resolved in one call and summed by a kernel.
    pub fn new(store: &Store, ids_per_layer: usize, id_width: IdWidth) -> Self {
        let layers = store.catalog().layers().map(|experts| experts[0].id.layer).collect();
        Self { layers, ids_per_layer, ids_per_call: usize::MAX, id_width, sums: Sums::ByKernel }
    }
}

/// What became of one id in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The model's number of the layer.
    pub layer: u32,
    /// The id as it was given.
    pub id: i64,
    /// The slot that the id got.
    pub slot: i64,
    /// The sum of what the slot held.
    pub sum: u32,
}

/// Why a [`Lookup`] is not known to be right.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    /// The slot held other bytes than the source has.
    #[error("{0} is wrong on the device: the bytes in slot {1} have another sum")]
    WrongSum(ExpertId, i64),
    /// An id that names no expert got a slot, or a sum.
    #[error("an id that names no expert was served: {0:?}")]
    NoExpert(Lookup),
    /// The source failed.
    #[error("reading {0}")]
    Read(ExpertId, #[source] io::Error),
}

/// Runs a store's steps, and checks what each resolved slot held.
pub struct Decoder {
    /// The first field, because dropping it waits for the kernels that read the banks.
    program: Program,
    store: Store,
    options: Options,
    /// One for each of the layers.
    banks: Vec<Bank>,
    /// The ids of the last step, by entry.
    ids: Vec<i64>,
    /// The sums of the last step by entry, with [`Sums::ByHost`].
    host_sums: Option<Vec<u32>>,
    expected_sums: HashMap<ExpertId, u32>,
}

impl Decoder {
    /// A decoder on `stream`, which makes its calls one by one until it is [captured](Self::capture).
    pub fn new(store: &Store, stream: &Queue, options: Options) -> Result<Self> {
        let banks = options.layers.iter().map(|&layer| store.bank(layer));
        let banks = banks.collect::<Result<Vec<_>>>()?;
        let entries = banks.len() * options.ids_per_layer;
        let mut decoder = Self {
            program: Program::new(stream, entries, options.id_width)?,
            store: store.clone(),
            options,
            banks,
            ids: vec![PADDING; entries],
            host_sums: None,
            expected_sums: HashMap::new(),
        };
        for (position, entries) in decoder.calls() {
            let Self { program, options, banks, .. } = &mut decoder;
            program.push_resolve(store, options.layers[position], entries.clone())?;
            if let Sums::ByKernel = options.sums {
                // SAFETY: the decoder keeps the banks for longer than the program, and a resolve
                // has just given these entries their slots.
                unsafe { program.push_sums(&slot_arrays(&banks[position]), entries) }?;
            }
        }
        Ok(decoder)
    }

    /// See [`Program::capture`].
    pub fn capture(&mut self) -> Result<()> {
        self.program.capture()
    }

    /// Whether a step is one launch of a graph.
    pub fn is_graph(&self) -> bool {
        self.program.is_graph()
    }

    /// The timeline of the decoder's stream.
    pub fn timeline(&self) -> &Arc<dyn Timeline> {
        self.program.timeline()
    }

    /// The ids and slots of the layer at `position`, to resolve them apart from the decoder.
    ///
    /// # Safety
    ///
    /// As for [`Program::routing`].
    pub unsafe fn routing(&self, position: usize) -> Result<Routing> {
        // SAFETY: the caller's promise.
        unsafe { self.program.routing(self.entries(position)) }
    }

    /// Enqueues setting the ids of each layer, in the order of [`Options::layers`]. The entries
    /// that are left get [`PADDING`].
    ///
    /// # Panics
    ///
    /// If there are more layers, or more ids in a layer, than the options allow.
    pub fn set_ids(&mut self, layers: &[impl AsRef<[i64]>]) -> Result<()> {
        self.ids.fill(PADDING);
        for (position, ids) in layers.iter().enumerate() {
            let (entries, ids) = (self.entries(position), ids.as_ref());
            self.ids[entries][..ids.len()].copy_from_slice(ids);
        }
        self.program.set_ids(&self.ids)
    }

    /// Begins a step with these ids, and enqueues its work. The caller finishes the step.
    pub fn start_step(&mut self, layers: &[impl AsRef<[i64]>]) -> Result<Step> {
        self.set_ids(layers)?;
        let step = self.store.begin_step(self.timeline())?;
        self.enqueue()?;
        Ok(step)
    }

    /// Enqueues a step's work, and begins no step.
    pub fn enqueue(&mut self) -> Result<()> {
        let Sums::ByHost(queue) = &self.options.sums else { return self.program.enqueue() };
        let mut sums = Vec::new();
        for (position, entries) in self.calls() {
            // SAFETY: it is resolved on the program's stream, and the decoder keeps the store.
            let routing = unsafe { self.program.routing(entries.clone()) }?;
            self.store.resolve(self.options.layers[position], &routing, self.timeline())?;
            queue.wait_for(&self.timeline().record()?)?;
            let (slots, _) = self.program.results()?;
            for &slot in &slots[entries] {
                sums.push(sum_by_host(queue, &self.banks[position], slot)?);
            }
        }
        self.host_sums = Some(sums);
        Ok(())
    }

    /// Waits for the stream, and returns what became of every id of the last step, padding included.
    pub fn lookups(&mut self) -> Result<Vec<Lookup>> {
        let (slots, kernel_sums) = self.program.results()?;
        let sums = self.host_sums.as_ref().unwrap_or(&kernel_sums);
        let lookup = |entry: usize| Lookup {
            layer: self.options.layers[entry / self.options.ids_per_layer],
            id: self.ids[entry],
            slot: slots[entry],
            sum: sums[entry],
        };
        Ok((0..self.ids.len()).map(lookup).collect())
    }

    /// Compares one of [`lookups`](Self::lookups) with `source`, which is read once for each expert.
    pub fn check(&mut self, lookup: &Lookup, source: &dyn ExpertSource) -> Result<(), CheckError> {
        if (lookup.id, lookup.slot, lookup.sum) == (PADDING, PADDING, 0) {
            return Ok(());
        }
        let position = self.options.layers.binary_search(&lookup.layer);
        let (Ok(position), Ok(expert)) = (position, u32::try_from(lookup.id)) else {
            return Err(CheckError::NoExpert(*lookup));
        };
        let id = ExpertId::new(lookup.layer, expert);
        let expected = match self.expected_sums.get(&id) {
            Some(&sum) => sum,
            None => expected_sum(&self.banks[position], source, id)
                .map_err(|cause| CheckError::Read(id, cause))?,
        };
        self.expected_sums.insert(id, expected);
        if lookup.sum == expected { Ok(()) } else { Err(CheckError::WrongSum(id, lookup.slot)) }
    }

    /// The entries of the layer at `position`.
    fn entries(&self, position: usize) -> Range<usize> {
        position * self.options.ids_per_layer..(position + 1) * self.options.ids_per_layer
    }

    /// The layer's position and the entries of each call of `resolve` in a step.
    fn calls(&self) -> Vec<(usize, Range<usize>)> {
        let ids_per_call = self.options.ids_per_call;
        let mut calls = Vec::new();
        for position in 0..self.banks.len() {
            let entries = self.entries(position);
            for start in entries.clone().step_by(ids_per_call) {
                calls.push((position, start..start + ids_per_call.min(entries.end - start)));
            }
        }
        calls
    }
}

/// Downloads a slot that was just resolved, and sums it up as the kernel would.
fn sum_by_host(queue: &Arc<dyn CopyQueue>, bank: &Bank, slot: i64) -> Result<u32> {
    let Ok(slot) = u64::try_from(slot) else { return Ok(0) };
    let mut sum = 0_u32;
    for array in slot_arrays(bank) {
        let mut bytes = HostBuffer::map(array.bytes, false)?;
        let address = array.address + slot * array.stride as u64;
        let copy = RawCopy::new(NonNull::from(&mut *bytes).cast(), address, array.bytes);
        let bytes = Arc::new(bytes);
        // SAFETY: the slot stays as it is until the next resolve, and the hold keeps the buffer
        // until the copy is over.
        let enqueued = unsafe { queue.download(&[copy]) };
        Hold::new(queue.clone(), vec![bytes.clone()]).wait().and(enqueued)?;
        sum = sum.wrapping_add(kernel::digest(&bytes, 0));
    }
    Ok(sum)
}

#[cfg(test)]
mod tests {
    use expert_memory::{Config, SyntheticModel};
    use hostpin_backends::sim::Sim;
    use hostpin_hal::Backend;

    use super::*;

    #[test]
    fn the_check_passes_the_stores_own_source_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let [model, other] = [1, 2].map(|seed| {
            let model = SyntheticModel::new(vec![vec![1000, 300]; 2], 4).seed(seed);
            Arc::new(model.write(folder.path().join(format!("{seed}.safetensors"))).unwrap())
        });
        let backend: Arc<dyn Backend> = Sim::new();
        let mut config = Config::default();
        (config.resolve, config.vram_budget) = (true, Some(0));
        let store = Store::load(backend.clone(), model.clone(), &config).unwrap();
        let stream = Queue::for_kernels(&backend).unwrap();

        for sums in [Sums::ByKernel, Sums::ByHost(backend.create_queue().unwrap())] {
            for (source, expected_failures) in [(&model, 0), (&other, 4)] {
                let whole = Options::new(&store, 3, IdWidth::Bits32);
                let options = Options { sums: sums.clone(), ids_per_call: 2, ..whole };
                let mut decoder = Decoder::new(&store, &stream, options).unwrap();
                decoder.start_step(&[vec![3, 0, 1], vec![2]]).unwrap().finish().unwrap();
                let lookups = decoder.lookups().unwrap();
                let failures = lookups.iter().filter(|it| decoder.check(it, &**source).is_err());
                assert_eq!(failures.count(), expected_failures);
                assert!(decoder.check(&Lookup { slot: 0, ..lookups[5] }, &**source).is_err());
            }
        }
    }
}
