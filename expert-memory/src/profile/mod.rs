//! Which experts are hot.

use std::collections::BTreeMap;

use crate::{Catalog, Error, ExpertId, Result};

/// How much each expert is used. Only the proportions matter.
///
/// The default profile knows nothing, and ranks across layers in turn, so that every layer gets
/// the same share of each tier.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    counts: BTreeMap<ExpertId, f64>,
}

impl Profile {
    /// Sums the counts given for each expert. A count is finite and not negative.
    pub fn from_counts(counts: impl IntoIterator<Item = (ExpertId, f64)>) -> Result<Self> {
        let mut profile = Self::default();
        for (id, count) in counts {
            let sum = profile.counts.entry(id).or_default();
            *sum += count;
            if count < 0.0 || !sum.is_finite() {
                return Err(Error::Invalid(format!("{count} is no count of uses for {id}")));
            }
        }
        Ok(profile)
    }

    /// The experts that the profile names and their counts, in (layer, expert) order.
    pub fn counts(&self) -> impl ExactSizeIterator<Item = (ExpertId, f64)> {
        self.counts.iter().map(|(&id, &count)| (id, count))
    }

    /// All of `catalog`, hottest first. Experts that the profile leaves out come last, and equals
    /// are taken from each layer in turn.
    pub fn rank(&self, catalog: &Catalog) -> Result<Vec<ExpertId>> {
        for &id in self.counts.keys() {
            catalog.index_of(id)?;
        }
        let mut ranked = Vec::with_capacity(catalog.experts().len());
        for layer in catalog.layers() {
            let count = |id| self.counts.get(&id).copied().unwrap_or(-1.0);
            let mut layer: Vec<_> = layer.iter().map(|it| (count(it.id), it.id)).collect();
            layer.sort_by(|a, b| b.0.total_cmp(&a.0));
            ranked
                .extend(layer.into_iter().enumerate().map(|(turn, (count, id))| (count, turn, id)));
        }
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2))));
        Ok(ranked.into_iter().map(|(_, _, id)| id).collect())
    }
}
