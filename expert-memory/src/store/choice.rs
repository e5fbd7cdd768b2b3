//! Which experts to swap: decayed use counts, and a margin against churn. No driver is involved.

use crate::SwapPolicy;

/// A count below this is zero, which keeps decay out of slow subnormal numbers.
const NEGLIGIBLE: f32 = 1e-6;

/// What a swap may do with an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// May be promoted.
    Outside = 0,
    /// May be evicted.
    Cached = 1,
    /// On the move, lent, or not held by this store.
    Fixed = 2,
}

const STANDINGS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Swap {
    pub hot: usize,
    pub cold: usize,
}

/// Each expert's decayed count, size class and standing.
pub(super) struct Heat {
    counts: Vec<f32>,
    /// Class and standing in one number, so that the scan needs no branch on either.
    groups: Vec<u32>,
    classes: usize,
}

/// The best few of one group, best first.
#[derive(Clone, Default)]
struct Leaders(Vec<(f32, usize)>);

impl Heat {
    /// Every expert starts [`Standing::Fixed`].
    pub fn new(counts: Vec<f32>, classes: &[usize]) -> Self {
        let group = |class| (class * STANDINGS + Standing::Fixed as usize) as u32;
        let groups = classes.iter().map(group).collect();
        Self { counts, groups, classes: classes.iter().max().map_or(0, |last| last + 1) }
    }

    pub fn class(&self, expert: usize) -> usize {
        self.groups[expert] as usize / STANDINGS
    }

    pub fn set(&mut self, expert: usize, standing: Standing) {
        self.groups[expert] = (self.class(expert) * STANDINGS + standing as usize) as u32;
    }

    pub fn touch(&mut self, expert: usize) {
        self.counts[expert] += 1.0;
    }

    /// Lets one token pass.
    pub fn decay(&mut self, policy: &SwapPolicy) {
        let factor = 0.5_f32.powf(policy.half_life.recip());
        for count in &mut self.counts {
            *count = if *count < NEGLIGIBLE { 0.0 } else { *count * factor };
        }
    }

    /// In each class, pairs the hottest experts outside with the coldest inside for as long as they
    /// lead by the margin: at most a round's worth for a class, the greatest lead first.
    pub fn choose(&self, policy: &SwapPolicy) -> Vec<Swap> {
        // For a group, the sign that makes its best count the greatest, and the score to beat.
        let open = f32::NEG_INFINITY;
        let mut bars =
            [(1.0, policy.margin), (-1.0, open), (0.0, f32::INFINITY)].repeat(self.classes);
        let mut leaders = vec![Leaders::default(); bars.len()];
        for (expert, (&count, &group)) in self.counts.iter().zip(&self.groups).enumerate() {
            let (sign, bar) = &mut bars[group as usize];
            if count * *sign > *bar {
                *bar = leaders[group as usize]
                    .admit(count * *sign, expert, policy.per_round)
                    .max(*bar);
            }
        }
        let mut swaps: Vec<(f32, Swap)> = leaders
            .chunks(STANDINGS)
            .flat_map(|class| class[0].0.iter().zip(&class[1].0))
            .map(|(&(high, hot), &(minus_low, cold))| (high + minus_low, Swap { hot, cold }))
            .filter(|&(lead, _)| lead > policy.margin)
            .collect();
        swaps.sort_by(|a, b| b.0.total_cmp(&a.0));
        swaps.into_iter().map(|(_, swap)| swap).collect()
    }
}

impl Leaders {
    /// Keeps the best `most`, and returns the score that the next one has to beat.
    #[cold]
    fn admit(&mut self, score: f32, expert: usize, most: usize) -> f32 {
        self.0.insert(self.0.partition_point(|&(other, _)| other >= score), (score, expert));
        self.0.truncate(most);
        match self.0.last() {
            _ if self.0.len() < most => f32::NEG_INFINITY,
            last => last.map_or(f32::INFINITY, |&(worst, _)| worst),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Standing::*, *};

    fn heat(experts: &[(f32, usize, Standing)]) -> Heat {
        let classes: Vec<_> = experts.iter().map(|expert| expert.1).collect();
        let mut heat = Heat::new(experts.iter().map(|expert| expert.0).collect(), &classes);
        for (index, expert) in experts.iter().enumerate() {
            heat.set(index, expert.2);
        }
        heat
    }

    fn choose(experts: &[(f32, usize, Standing)], per_round: usize) -> Vec<(usize, usize)> {
        let policy = SwapPolicy { per_round, ..Default::default() };
        heat(experts).choose(&policy).iter().map(|swap| (swap.hot, swap.cold)).collect()
    }

    #[test]
    fn a_newcomer_must_lead_by_more_than_the_margin() {
        assert_eq!(choose(&[(3.5, 0, Outside), (2.0, 0, Cached)], 8), []);
        assert_eq!(choose(&[(3.6, 0, Outside), (2.0, 0, Cached)], 8), [(0, 1)]);
    }

    #[test]
    fn swaps_stay_in_their_class_and_leave_fixed_experts_alone() {
        let experts = [(9.0, 0, Outside), (0.0, 1, Cached), (0.0, 0, Fixed), (9.0, 1, Fixed)];
        assert_eq!(choose(&experts, 8), []);
    }

    #[test]
    fn the_scan_agrees_with_sorting() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let standing = |rng: &mut fastrand::Rng| [Outside, Cached, Fixed][rng.usize(..3)];
            let experts: Vec<_> =
                (0..60).map(|_| (rng.f32() * 9.0, rng.usize(..3), standing(&mut rng))).collect();
            let per_round = rng.usize(..5);
            let sorted = |class, wanted| {
                let mut group: Vec<_> = (0..60)
                    .filter(|&at| (experts[at].1, experts[at].2) == (class, wanted))
                    .collect();
                group.sort_by(|&a, &b| experts[a].0.total_cmp(&experts[b].0));
                group.into_iter()
            };
            let lead = |&(hot, cold): &(usize, usize)| experts[hot].0 - experts[cold].0;
            let mut expected: Vec<_> = (0..3)
                .flat_map(|class| {
                    sorted(class, Outside).rev().zip(sorted(class, Cached)).take(per_round)
                })
                .filter(|pair| lead(pair) > 1.5)
                .collect();
            expected.sort_by(|a, b| lead(b).total_cmp(&lead(a)));
            assert_eq!(choose(&experts, per_round), expected);
        }
    }

    #[test]
    fn a_use_counts_half_after_the_half_life_and_nothing_in_the_end() {
        let (mut heat, policy) = (heat(&[(8.0, 0, Cached)]), SwapPolicy::default());
        (0..32).for_each(|_| heat.decay(&policy));
        assert!((heat.counts[0] - 4.0).abs() < 1e-3);
        (0..1000).for_each(|_| heat.decay(&policy));
        assert_eq!(heat.counts[0], 0.0);
    }
}
