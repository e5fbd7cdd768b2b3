//! Which row an expert has, and where the table's arrays lie.

use std::ops::Range;

use crate::{
    Error, Result,
    kernel::abi::{self, Bank, Head, Offer, Uses},
};

/// The experts that one call of the kernel can name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// What the engine calls it.
    pub number: u32,
    /// Layers with the same bank share their slots. Banks are counted from zero.
    pub bank: usize,
    /// The bytes of each expert, a multiple of 16.
    pub size: usize,
    /// A call with more distinct ids keeps the rest of its step from evicting anything.
    pub widest: usize,
    /// Each expert's id, which is below 4,096, and the small number by which the store knows it.
    pub experts: Vec<(u32, usize)>,
}

impl Layer {
    /// A layer in bank 0 that no call is too wide for.
    pub fn new(number: u32, size: usize, experts: Vec<(u32, usize)>) -> Self {
        Self { number, bank: 0, size, widest: experts.len(), experts }
    }
}

pub(super) struct Layout {
    /// By number, each with its rows.
    layers: Vec<(Layer, Range<u32>)>,
    /// By expert.
    rows: Vec<Option<u32>>,
    /// By row: the expert and its size.
    experts: Vec<Option<(usize, usize)>>,
    /// By bank: the size of its largest expert.
    pub slot_sizes: Vec<usize>,
    pub parts: Parts,
}

/// Offsets in the table, which starts with the word that says whether a step is open. Everything
/// from `head` on comes back after a step.
pub(super) struct Parts {
    pub places: Range<usize>,
    pub bids: Range<usize>,
    pub sources: Range<usize>,
    pub head: Range<usize>,
    pub banks: Range<usize>,
    pub uses: Range<usize>,
    pub offers: Range<usize>,
}

impl Layout {
    pub fn new(mut layers: Vec<Layer>) -> Result<Self> {
        layers.sort_by_key(|layer| layer.number);
        let (mut placed, mut rows, mut experts, mut slot_sizes) = (vec![], vec![], vec![], vec![]);
        for layer in layers {
            let ids = layer.experts.iter().map(|&(id, _)| id as usize + 1).max().unwrap_or(0);
            if ids > abi::MAX_EXPERTS {
                return Err(Error::Unsupported("a layer of more than 4096 experts"));
            } else if layer.size == 0 || !layer.size.is_multiple_of(16) {
                return Err(Error::Invalid(format!("experts of {} bytes", layer.size)));
            }
            let first = experts.len();
            experts.resize(first + ids, None);
            for &(id, expert) in &layer.experts {
                rows.resize(rows.len().max(expert + 1), None);
                rows[expert] = Some(first as u32 + id);
                experts[first + id as usize] = Some((expert, layer.size));
            }
            slot_sizes.resize(slot_sizes.len().max(layer.bank + 1), 0);
            slot_sizes[layer.bank] = layer.size.max(slot_sizes[layer.bank]);
            placed.push((layer, first as u32..experts.len() as u32));
        }
        let parts = Parts::new(experts.len(), slot_sizes.len());
        Ok(Self { layers: placed, rows, experts, slot_sizes, parts })
    }

    pub fn layer(&self, number: u32) -> Result<&(Layer, Range<u32>)> {
        match self.layers.binary_search_by_key(&number, |(layer, _)| layer.number) {
            Ok(at) => Ok(&self.layers[at]),
            Err(_) => Err(Error::Invalid(format!("there is no expert of layer {number} here"))),
        }
    }

    pub fn row_count(&self) -> usize {
        self.experts.len()
    }

    /// By expert.
    pub fn rows(&self) -> &[Option<u32>] {
        &self.rows
    }

    pub fn row_of(&self, expert: usize) -> Result<u32> {
        let row = self.rows.get(expert).copied().flatten();
        row.ok_or_else(|| Error::Invalid(format!("the table has no expert {expert}")))
    }

    /// The expert in a row, and its size.
    pub fn expert_in(&self, row: u32) -> Option<(usize, usize)> {
        self.experts.get(row as usize).copied().flatten()
    }
}

impl Parts {
    fn new(rows: usize, banks: usize) -> Self {
        let mut end = 16;
        let mut next = |len: usize| {
            let start = end;
            end += len.next_multiple_of(16);
            start..start + len
        };
        Self {
            places: next(rows * size_of::<i32>()),
            bids: next(rows * size_of::<f32>()),
            sources: next(rows * size_of::<u64>()),
            head: next(size_of::<Head>()),
            banks: next(banks * size_of::<Bank>()),
            uses: next(rows * size_of::<Uses>()),
            // A row is offered once at most, and so is a slot of each ring.
            offers: next((rows + banks * abi::MAX_MISSES) * size_of::<Offer>()),
        }
    }
}
