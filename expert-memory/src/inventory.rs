//! The experts that one load holds, their ranking, and the layout of each in memory.
//!
//! An expert has the same layout on the host and on the device, so it moves as one copy. Inside
//! the crate an expert is its index in the catalog.

use std::{ops::Range, sync::Arc};

use crate::{Config, Error, Expert, ExpertId, ExpertSource, Result, Warning};

/// Each part starts on a multiple of this, as GPU kernels expect of a tensor.
pub(crate) const PART_ALIGNMENT: usize = 256;

/// Whether bytes read from the source will be asked for again.
#[derive(Clone, Copy)]
pub(crate) enum Reading {
    Once,
    Repeatedly,
}

pub(crate) struct Inventory {
    source: Arc<dyn ExpertSource>,
    tail_padding: usize,
    /// Bytes in memory, padding included. Zero for an expert outside the chosen subset.
    sizes: Vec<usize>,
    largest: usize,
    /// The chosen experts, hottest first.
    ranking: Vec<usize>,
    warnings: Vec<Warning>,
}

impl Inventory {
    pub fn new(source: Arc<dyn ExpertSource>, config: &Config) -> Result<Self> {
        config.validate()?;
        let catalog = source.catalog();
        let mut sizes = vec![0; catalog.experts().len()];
        let chosen: Vec<usize> = match &config.experts {
            Some(ids) => ids.iter().map(|&id| catalog.index_of(id)).collect::<Result<_>>()?,
            None => (0..sizes.len()).collect(),
        };
        if chosen.is_empty() {
            return Err(Error::Invalid("the subset of experts to hold is empty".into()));
        }
        for index in chosen {
            let parts = catalog.experts()[index].parts.iter();
            sizes[index] = parts.map(|part| stride(part.bytes, config.tail_padding)).sum();
        }
        let ranking = config.profile.rank(catalog)?.into_iter().map(|id| catalog.index_of(id));
        let mut ranking = ranking.collect::<Result<Vec<_>>>()?;
        ranking.retain(|&index| sizes[index] > 0);
        let warnings = catalog.warnings.iter().chain(&config.profile.warning).cloned().collect();
        let largest = sizes.iter().copied().max().unwrap_or(0);
        Ok(Self { source, tail_padding: config.tail_padding, sizes, largest, ranking, warnings })
    }

    /// What was logged when the model and the profile were opened, for the load's report.
    pub fn warnings(&self) -> Vec<Warning> {
        self.warnings.clone()
    }

    pub fn source(&self) -> &Arc<dyn ExpertSource> {
        &self.source
    }

    pub fn ranking(&self) -> &[usize] {
        &self.ranking
    }

    /// One more than the largest index.
    pub fn capacity(&self) -> usize {
        self.sizes.len()
    }

    pub fn index_of(&self, id: ExpertId) -> Result<usize> {
        let index = self.source.catalog().index_of(id)?;
        if self.sizes[index] == 0 { Err(Error::UnknownExpert(id)) } else { Ok(index) }
    }

    /// One of the held experts of `layer`.
    pub fn any_of_layer(&self, layer: u32) -> Result<usize> {
        let experts = self.source.catalog().experts();
        let from_first = experts.partition_point(|expert| expert.id.layer < layer)..experts.len();
        let mut of_layer = from_first.take_while(|&index| self.layer(index) == layer);
        let held = of_layer.find(|&index| self.sizes[index] > 0);
        held.ok_or_else(|| Error::Invalid(format!("there is no expert of layer {layer} here")))
    }

    pub fn expert(&self, index: usize) -> &Expert {
        &self.source.catalog().experts()[index]
    }

    pub fn layer(&self, index: usize) -> u32 {
        self.expert(index).id.layer
    }

    pub fn size(&self, index: usize) -> usize {
        self.sizes[index]
    }

    pub fn sizes(&self, experts: &[usize]) -> Vec<usize> {
        experts.iter().map(|&index| self.sizes[index]).collect()
    }

    pub fn largest(&self) -> usize {
        self.largest
    }

    pub fn total(&self) -> u64 {
        self.sizes.iter().map(|&size| size as u64).sum()
    }

    /// Where each part lies in the expert's memory.
    pub fn parts(&self, index: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let mut next = 0;
        self.expert(index).parts.iter().map(move |part| {
            let start = next;
            next += stride(part.bytes, self.tail_padding);
            start..start + part.bytes
        })
    }

    /// Fills `into` with the expert's memory image from `offset` on, zeroing the padding.
    pub fn read(&self, index: usize, offset: usize, into: &mut [u8], how: Reading) -> Result<()> {
        let expert = self.expert(index).id;
        let window = offset..offset + into.len();
        let local = |at: usize| at.clamp(window.start, window.end) - offset;
        let mut written = 0;
        for (part, range) in self.parts(index).enumerate() {
            let (start, end) = (local(range.start), local(range.end));
            into[written..start].fill(0);
            written = end;
            if start < end {
                let (skip, bytes) = (offset + start - range.start, &mut into[start..end]);
                match how {
                    Reading::Once => self.source.read_once(expert, part, skip, bytes),
                    Reading::Repeatedly => self.source.read(expert, part, skip, bytes),
                }
                .map_err(|cause| Error::Read { expert, cause })?;
            }
        }
        into[written..].fill(0);
        Ok(())
    }
}

fn stride(part_bytes: usize, tail_padding: usize) -> usize {
    (part_bytes + tail_padding).next_multiple_of(PART_ALIGNMENT)
}
