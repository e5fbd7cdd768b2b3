//! What experts a model has. hostpin never decodes weights: a part is only named bytes.

use std::{
    fmt,
    ops::{Range, RangeInclusive},
};

use serde::Serialize;

use crate::{Error, Result, Warning};

/// The largest expert, which keeps all arithmetic on sizes far from overflow.
const MAX_EXPERT_BYTES: u64 = 64 << 30;

/// An expert, by the model's own numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[non_exhaustive]
pub struct ExpertId {
    /// The layer. Dense layers keep their numbers, so there may be gaps.
    pub layer: u32,
    /// The expert within the layer.
    pub expert: u32,
}

impl ExpertId {
    /// Expert number `expert` of layer `layer`.
    pub const fn new(layer: u32, expert: u32) -> Self {
        Self { layer, expert }
    }
}

impl fmt::Display for ExpertId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expert {} of layer {}", self.expert, self.layer)
    }
}

/// One tensor of an expert, or its slice of a fused tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Part {
    /// The tensor's name.
    pub name: String,
    /// The element type as the file names it, such as `BF16` or `Q4_K`. May be empty.
    pub dtype: String,
    /// The shape of this expert's share, outermost dimension first. May be empty.
    pub shape: Vec<u64>,
    /// The length in bytes.
    pub bytes: usize,
}

impl Part {
    /// A part with no stated type or shape.
    pub fn new(name: impl Into<String>, bytes: usize) -> Self {
        Self { name: name.into(), dtype: String::new(), shape: Vec::new(), bytes }
    }

    /// States the type and shape, for the engine's use.
    pub fn typed(self, dtype: impl Into<String>, shape: Vec<u64>) -> Self {
        Self { dtype: dtype.into(), shape, ..self }
    }
}

/// An expert: the parts that always move together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Expert {
    /// Which expert.
    pub id: ExpertId,
    /// Its parts, in the order in which they are laid out in memory.
    pub parts: Vec<Part>,
}

impl Expert {
    /// The expert `id`, made of `parts`.
    pub fn new(id: ExpertId, parts: Vec<Part>) -> Self {
        Self { id, parts }
    }

    /// Its bytes, without padding.
    pub fn bytes(&self) -> usize {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.bytes))
    }
}

/// All of a model's experts, in (layer, expert) order.
#[derive(Clone, Debug)]
pub struct Catalog {
    experts: Vec<Expert>,
    layers: Vec<(u32, Range<usize>)>,
    /// The number of the first layer that not every token passes. The first layer is never one.
    pub(crate) first_optional: Option<u32>,
    /// The numbers of the draft layers, which are the first of those.
    pub(crate) drafts: Range<u32>,
    /// They are kept here so that a source which wraps a model passes them on.
    pub(crate) warnings: Vec<Warning>,
}

impl Catalog {
    /// Lists `experts`: at least one, none twice, each of 1 byte to 64 GiB.
    pub fn new(mut experts: Vec<Expert>) -> Result<Self> {
        experts.sort_by_key(|expert| expert.id);
        let invalid = |cause: String| Err(Error::Invalid(cause));
        if experts.is_empty() {
            return invalid("there are no experts".into());
        }
        if let Some(pair) = experts.windows(2).find(|pair| pair[0].id == pair[1].id) {
            return invalid(format!("{} is listed twice", pair[0].id));
        }
        let sizes = 1..=MAX_EXPERT_BYTES;
        if let Some(odd) = experts.iter().find(|it| !sizes.contains(&(it.bytes() as u64))) {
            let (id, bytes) = (odd.id, odd.bytes());
            return invalid(format!("{id} has {bytes} bytes; an expert has 1 byte to 64 GiB"));
        }
        let mut end = 0;
        let layers = experts.chunk_by(|a, b| a.id.layer == b.id.layer).map(|layer| {
            end += layer.len();
            (layer[0].id.layer, end - layer.len()..end)
        });
        let layers = layers.collect();
        Ok(Self { experts, layers, first_optional: None, drafts: 0..0, warnings: Vec::new() })
    }

    /// Every expert.
    pub fn experts(&self) -> &[Expert] {
        &self.experts
    }

    /// The experts of each layer that has any. No slice is empty.
    pub fn layers(&self) -> impl ExactSizeIterator<Item = &[Expert]> {
        self.layers.iter().map(|(_, range)| &self.experts[range.clone()])
    }

    /// Whether `layer` only drafts tokens for speculative decoding, as the last layer of GLM and
    /// DeepSeek does. Its experts rank last, and traces and profiles may leave it out.
    pub fn is_draft(&self, layer: u32) -> bool {
        self.drafts.contains(&layer)
    }

    pub(crate) fn is_optional(&self, layer: u32) -> bool {
        self.first_optional.is_some_and(|first| layer >= first)
    }

    /// How many of the layers, from the first on, a trace or a profile may have.
    pub(crate) fn layer_counts(&self) -> RangeInclusive<usize> {
        self.layers.partition_point(|(layer, _)| !self.is_optional(*layer))..=self.layers.len()
    }

    /// The expert `id`.
    pub fn expert(&self, id: ExpertId) -> Result<&Expert> {
        Ok(&self.experts[self.index_of(id)?])
    }

    /// The bytes of all experts, without padding.
    pub fn bytes(&self) -> u64 {
        self.experts.iter().map(|expert| expert.bytes() as u64).sum()
    }

    /// The position of `id` in [`experts`](Self::experts).
    pub fn index_of(&self, id: ExpertId) -> Result<usize> {
        let find = || {
            let layer = self.layers.binary_search_by_key(&id.layer, |(layer, _)| *layer).ok()?;
            let range = self.layers[layer].1.clone();
            let experts = &self.experts[range.clone()];
            // Experts are nearly always numbered from zero without gaps.
            let within = match experts.get(id.expert as usize) {
                Some(expert) if expert.id == id => id.expert as usize,
                _ => experts.binary_search_by_key(&id, |expert| expert.id).ok()?,
            };
            Some(range.start + within)
        };
        find().ok_or(Error::UnknownExpert(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn catalog(experts: &[(u32, u32, usize)]) -> Result<Catalog> {
        let expert = |&(layer, expert, bytes)| {
            Expert::new(ExpertId::new(layer, expert), vec![Part::new("w", bytes)])
        };
        Catalog::new(experts.iter().map(expert).collect())
    }

    #[test]
    fn experts_are_found_across_gaps_in_the_numbering() {
        let catalog = catalog(&[(7, 1, 1), (3, 0, 1), (7, 9, 1), (7, 2, 1)]).unwrap();
        let index = |layer, expert| catalog.index_of(ExpertId::new(layer, expert)).ok();
        assert_eq!([index(3, 0), index(7, 1), index(7, 2), index(7, 9)], [0, 1, 2, 3].map(Some));
        assert_eq!([index(7, 0), index(4, 0), index(3, 1)], [None; 3]);
        assert_eq!(catalog.layers().map(<[_]>::len).collect::<Vec<_>>(), [1, 3]);
    }

    #[test]
    fn a_list_that_cannot_be_placed_is_refused_with_its_cause() {
        let cause = |experts| catalog(experts).unwrap_err().to_string();
        assert_eq!(cause(&[]), "there are no experts");
        assert_eq!(cause(&[(1, 2, 5), (1, 2, 5)]), "expert 2 of layer 1 is listed twice");
        assert!(cause(&[(0, 0, 0)]).contains("has 0 bytes"));
        assert!(cause(&[(0, 0, usize::MAX)]).contains("1 byte to 64 GiB"));
    }
}
