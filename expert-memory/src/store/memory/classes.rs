//! Size classes: experts of one size, which can take each other's slots and cells.

use super::choice::{Heat, Standing};
use crate::{Config, Result, inventory::Inventory};

pub(super) struct Classes {
    pub sizes: Vec<usize>,
    /// By expert.
    of: Vec<usize>,
}

impl Classes {
    pub fn new(inventory: &Inventory) -> Self {
        let mut sizes = inventory.sizes(inventory.ranking());
        sizes.sort_unstable();
        sizes.dedup();
        let class = |index| sizes.partition_point(|&size| size < inventory.size(index));
        Self { of: (0..inventory.capacity()).map(class).collect(), sizes }
    }

    /// For each class, the most swaps that can be under way.
    pub fn spares_wanted(&self, ranking: &[usize], cached: usize, per_round: usize) -> Vec<usize> {
        let mut members = vec![[0, 0]; self.sizes.len()];
        for (rank, &expert) in ranking.iter().enumerate() {
            members[self.of[expert]][usize::from(rank < cached)] += 1;
        }
        members.into_iter().map(|[outside, inside]| per_round.min(outside).min(inside)).collect()
    }

    /// Starts the counts from the profile, so that the first tokens do not undo its ranking. Its
    /// hottest expert stands where one that is used on every fourth token would.
    pub fn initial_heat(
        &self,
        inventory: &Inventory,
        config: &Config,
        cached: usize,
    ) -> Result<Heat> {
        let most =
            config.profile.counts().map(|(_, count)| count).fold(f64::MIN_POSITIVE, f64::max);
        let scale = f64::from(config.swaps.half_life) / std::f64::consts::LN_2 / 4.0;
        let mut counts = vec![0.0; inventory.capacity()];
        for (id, count) in config.profile.counts() {
            counts[inventory.source().catalog().index_of(id)?] = (count / most * scale) as f32;
        }
        let mut heat = Heat::new(counts, &self.of);
        for (rank, &expert) in inventory.ranking().iter().enumerate() {
            heat.set(expert, if rank < cached { Standing::Cached } else { Standing::Outside });
        }
        Ok(heat)
    }
}
