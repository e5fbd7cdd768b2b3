//! Which experts to swap: decayed use counts, and a margin against churn. No driver is involved.

use std::ops::Range;

use crate::SwapPolicy;

/// A count below this is zero, which keeps decay out of slow subnormal numbers.
const NEGLIGIBLE: f32 = 1e-6;

/// The scan rules out this many experts at a time, with vector instructions.
const BLOCK: usize = 32;

/// What a swap may do with an expert. As wide as a count, so that the two vectorise together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Standing {
    /// May be promoted.
    Outside,
    /// May be evicted.
    Cached,
    /// On the move, lent, or not held by this store.
    Fixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Swap {
    pub hot: usize,
    pub cold: usize,
}

/// Each expert's decayed count, size class and standing.
pub(super) struct Heat {
    counts: Vec<f32>,
    standings: Vec<Standing>,
    classes: Vec<usize>,
    /// For each class, its experts in runs of at most [`BLOCK`] neighbours.
    blocks: Vec<Vec<Range<usize>>>,
}

/// The few experts with the highest scores, best first.
struct Leaders {
    best: Vec<(f32, usize)>,
    room: usize,
    /// The score to beat.
    bar: f32,
}

impl Heat {
    /// Every expert starts [`Standing::Fixed`].
    pub fn new(counts: Vec<f32>, classes: &[usize]) -> Self {
        let mut blocks = vec![Vec::new(); classes.iter().max().map_or(0, |last| last + 1)];
        let mut end = 0;
        for block in classes.chunk_by(usize::eq).flat_map(|run| run.chunks(BLOCK)) {
            blocks[block[0]].push(end..end + block.len());
            end += block.len();
        }
        Self {
            standings: vec![Standing::Fixed; counts.len()],
            counts,
            classes: classes.into(),
            blocks,
        }
    }

    pub fn class(&self, expert: usize) -> usize {
        self.classes[expert]
    }

    pub fn set(&mut self, expert: usize, standing: Standing) {
        self.standings[expert] = standing;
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
        let mut swaps = Vec::new();
        for blocks in self.blocks.iter().filter(|_| policy.per_round > 0) {
            let mut hot = Leaders::new(policy.per_round, policy.margin);
            let mut cold = Leaders::new(policy.per_round, f32::NEG_INFINITY);
            blocks.iter().for_each(|block| self.scan(block.clone(), &mut hot, &mut cold));
            let pairs = hot.best.into_iter().zip(cold.best);
            let leads = pairs
                .map(|((high, hot), (minus_low, cold))| (high + minus_low, Swap { hot, cold }));
            swaps.extend(leads.filter(|&(lead, _)| lead > policy.margin));
        }
        swaps.sort_by(|a, b| b.0.total_cmp(&a.0));
        swaps.into_iter().map(|(_, swap)| swap).collect()
    }

    fn scan(&self, block: Range<usize>, hot: &mut Leaders, cold: &mut Leaders) {
        let members = self.counts[block.clone()].iter().zip(&self.standings[block.clone()]);
        // `&` and `|`, because a branch here would keep the loop from vectorising.
        let contends = |(&count, &standing): (&f32, &Standing)| {
            (standing == Standing::Outside) & (count > hot.bar)
                | (standing == Standing::Cached) & (-count > cold.bar)
        };
        if members.clone().fold(0, |any, member| any | u32::from(contends(member))) == 0 {
            return;
        }
        for (expert, (&count, &standing)) in block.zip(members) {
            if (count > hot.bar) & (standing == Standing::Outside) {
                hot.admit(count, expert);
            } else if (-count > cold.bar) & (standing == Standing::Cached) {
                cold.admit(-count, expert);
            }
        }
    }
}

impl Leaders {
    fn new(room: usize, bar: f32) -> Self {
        Self { best: Vec::with_capacity(room + 1), room, bar }
    }

    fn admit(&mut self, score: f32, expert: usize) {
        self.best.insert(self.best.partition_point(|&(other, _)| other >= score), (score, expert));
        self.best.truncate(self.room);
        self.bar = self.best.get(self.room - 1).map_or(self.bar, |&(worst, _)| worst);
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
