//! Which row an expert has, and where the table's arrays lie.

use std::ops::Range;

use crate::{
    Error, Result,
    kernel::abi::{self, Bank, Span, Step, Target, Uses},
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
    /// The most ranges of addresses that an expert's bytes have in one slot.
    pub ranges: usize,
    /// A call with more distinct ids keeps the rest of its step from evicting anything.
    pub widest: usize,
    /// Each expert's id, which is below 4,096, and the small number by which the store knows it.
    pub experts: Vec<(u32, usize)>,
}

impl Layer {
    /// A layer in bank 0 whose slots are one range each, and that no call is too wide for.
    pub fn new(number: u32, size: usize, experts: Vec<(u32, usize)>) -> Self {
        Self { number, bank: 0, size, ranges: 1, widest: experts.len(), experts }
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
    pub sections: Sections,
}

/// Offsets in the table, which starts with the word that says whether a step is open. Everything
/// from `step` on comes back after a step.
pub(super) struct Sections {
    pub places: Range<usize>,
    pub scores: Range<usize>,
    pub sources: Range<usize>,
    pub step: Range<usize>,
    pub banks: Range<usize>,
    pub uses: Range<usize>,
    /// The step's targets, and right after them their spans.
    pub targets: Range<usize>,
}

impl Layout {
    pub fn new(mut layers: Vec<Layer>) -> Result<Self> {
        layers.sort_by_key(|layer| layer.number);
        let (mut placed, mut rows, mut experts, mut slot_sizes) = (vec![], vec![], vec![], vec![]);
        for layer in layers {
            let ids = layer.experts.iter().map(|&(id, _)| id as usize + 1).max().unwrap_or(0);
            if ids > abi::MAX_EXPERTS {
                return Err(Error::Unsupported("a layer of more than 4096 experts"));
            } else if layer.size == 0 || !layer.size.is_multiple_of(abi::VECTOR) {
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
        let ranges = placed.iter().map(|(layer, _)| layer.ranges).max().unwrap_or(1);
        let sections = Sections::new(experts.len(), slot_sizes.len(), ranges);
        Ok(Self { layers: placed, rows, experts, slot_sizes, sections })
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

impl Sections {
    fn new(rows: usize, banks: usize, ranges: usize) -> Self {
        let target_bytes = size_of::<Target>() + ranges * size_of::<Span>();
        let mut end = abi::LINE;
        let mut next = |len: usize| {
            let start = end;
            end += len.next_multiple_of(abi::LINE);
            start..start + len
        };
        Self {
            places: next(rows * size_of::<i32>()),
            scores: next(rows * size_of::<f32>()),
            sources: next(rows * size_of::<u64>()),
            step: next(size_of::<Step>()),
            banks: next(banks * size_of::<Bank>()),
            uses: next(rows * size_of::<Uses>()),
            // A row is the victim of one target at most.
            targets: next((rows + banks * abi::MAX_MISSES) * target_bytes),
        }
    }
}
