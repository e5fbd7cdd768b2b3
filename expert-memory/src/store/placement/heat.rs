//! Decayed use counts, and finding the hottest and the coldest of a class quickly.
//!
//! Counts are never decayed: each token makes a use weigh more instead. So a count changes only
//! when its expert is used, and a bound on a block of counts stays true. A search opens the most
//! promising blocks first, and ends when no other can matter.

use std::{iter, ops::Range};

use super::ExpertInfo;

const BLOCK: usize = 32;
/// Counts are brought back to scale when a use weighs more than this.
const HEAVIEST_USE: f32 = 1e9;
/// A count below this is then zero, which keeps it out of slow subnormal numbers.
const NEGLIGIBLE: f32 = 1e-6;

/// The bounds of a block that every search has to open.
const UNKNOWN: [u32; Search::ALL.len()] = [u32::MAX; Search::ALL.len()];

/// Which searches can find an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Eligibility {
    Outside,
    Cached,
    /// On the move, lent or unreadable.
    Fixed,
}

pub(super) struct Heat {
    experts: Vec<Entry>,
    /// What one use adds.
    weight: f32,
    /// Sorted by class.
    blocks: Vec<Block>,
    /// The blocks of each class.
    classes: Vec<Range<usize>>,
}

#[derive(Clone, Copy)]
struct Entry {
    count: f32,
    block: u32,
    eligibility: Eligibility,
}

/// Up to [`BLOCK`] neighbours of one class.
struct Block {
    experts: Range<usize>,
    /// By [`Search`]: none of them has a higher rank.
    bounds: [u32; Search::ALL.len()],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Search {
    HottestOutside,
    ColdestOutside,
    ColdestCached,
}

impl Search {
    const ALL: [Self; 3] = [Self::HottestOutside, Self::ColdestOutside, Self::ColdestCached];

    /// How much this search wants an expert, and zero for not at all. A count is never negative, so
    /// its bits sort as it does.
    fn rank(self, count: f32, eligibility: Eligibility) -> u32 {
        let (wanted, rank) = match self {
            Self::HottestOutside => (Eligibility::Outside, count.to_bits() + 1),
            Self::ColdestOutside => (Eligibility::Outside, !count.to_bits()),
            Self::ColdestCached => (Eligibility::Cached, !count.to_bits()),
        };
        rank * u32::from(eligibility == wanted)
    }
}

/// Orders by rank, and among equals puts the lower index higher.
fn key(rank: u32, index: usize) -> u64 {
    u64::from(rank) << 32 | u64::from(!(index as u32))
}

fn index_of(key: u64) -> usize {
    !(key as u32) as usize
}

/// Sorts `keys` only as far as they are taken, about `batch` at first. That is quicker than a heap.
fn highest_first(mut keys: Vec<u64>, mut batch: usize) -> impl Iterator<Item = u64> {
    let mut sorted_from = keys.len();
    iter::from_fn(move || {
        if keys.len() == sorted_from && sorted_from > 0 {
            sorted_from = keys.len().saturating_sub(batch.max(1));
            keys.select_nth_unstable(sorted_from);
            keys[sorted_from..].sort_unstable();
            batch = batch.max(1).saturating_mul(2);
        }
        keys.pop()
    })
}

impl Block {
    fn include(&mut self, entry: &Entry) {
        for (bound, search) in self.bounds.iter_mut().zip(Search::ALL) {
            *bound = search.rank(entry.count, entry.eligibility).max(*bound);
        }
    }
}

impl Heat {
    pub fn new(infos: &[Option<ExpertInfo>], classes: usize) -> Self {
        let class_of = |info: &Option<ExpertInfo>| info.map(|info| info.class);
        let runs = infos.chunk_by(|a, b| class_of(a) == class_of(b));
        let mut by_class = vec![Vec::new(); classes];
        let mut end = 0;
        for block in runs.flat_map(|run| run.chunks(BLOCK)) {
            if let Some(class) = class_of(&block[0]) {
                by_class[class].push(end..end + block.len());
            }
            end += block.len();
        }

        let entry = |info: &Option<ExpertInfo>| {
            // A negative zero would rank as the highest of counts.
            let count = info.map_or(0.0, |it| it.count.abs());
            Entry { count, block: 0, eligibility: Eligibility::Outside }
        };
        let experts = infos.iter().map(entry).collect();
        let mut heat = Self { experts, weight: 1.0, blocks: Vec::new(), classes: Vec::new() };
        for blocks in by_class {
            heat.classes.push(heat.blocks.len()..heat.blocks.len() + blocks.len());
            for experts in blocks {
                let number = heat.blocks.len() as u32;
                heat.experts[experts.clone()].iter_mut().for_each(|entry| entry.block = number);
                heat.blocks.push(Block { experts, bounds: UNKNOWN });
            }
        }
        heat
    }

    /// In uses.
    pub fn count(&self, expert: usize) -> f32 {
        self.experts[expert].count / self.weight
    }

    pub fn set_eligibility(&mut self, expert: usize, eligibility: Eligibility) {
        let entry = &mut self.experts[expert];
        entry.eligibility = eligibility;
        self.blocks[entry.block as usize].include(entry);
    }

    /// By expert: its count, unless it is [fixed](Eligibility::Fixed).
    pub fn movable_counts(&self) -> impl Iterator<Item = Option<f32>> {
        let count =
            |it: &Entry| (it.eligibility != Eligibility::Fixed).then(|| it.count / self.weight);
        self.experts.iter().map(count)
    }

    pub fn touch(&mut self, expert: usize, uses: u32) {
        let entry = &mut self.experts[expert];
        entry.count += self.weight * uses as f32;
        if entry.eligibility == Eligibility::Outside {
            self.blocks[entry.block as usize].include(entry);
        }
    }

    /// Lets one token pass.
    pub fn age(&mut self, half_life: f32) {
        self.weight *= half_life.recip().exp2();
        if self.weight > HEAVIEST_USE {
            let scale = self.weight.recip();
            for Entry { count, .. } in &mut self.experts {
                *count = if *count * scale >= NEGLIGIBLE { *count * scale } else { 0.0 };
            }
            self.blocks.iter_mut().for_each(|block| block.bounds = UNKNOWN);
            self.weight = 1.0;
        }
    }

    /// `experts`, hottest first, for a caller that takes about `wanted` of them.
    pub fn hottest_first(
        &self,
        experts: impl Iterator<Item = usize>,
        wanted: usize,
    ) -> impl Iterator<Item = usize> {
        let keys = experts.map(|expert| key(self.experts[expert].count.to_bits(), expert));
        highest_first(keys.collect(), wanted).map(index_of)
    }

    /// Up to `room` of a class's experts outside that count more than `bar`, hottest first.
    pub fn hotter_than(&mut self, class: usize, room: usize, bar: f32) -> Vec<usize> {
        let floor = Search::HottestOutside.rank(bar.abs() * self.weight, Eligibility::Outside);
        self.best_above(class, Search::HottestOutside, room, floor, |_| true)
    }

    /// Up to `room` of a class's experts that are wanted, the best for `search` first.
    pub fn best(
        &mut self,
        class: usize,
        search: Search,
        room: usize,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        self.best_above(class, search, room, 0, is_wanted)
    }

    fn best_above(
        &mut self,
        class: usize,
        search: Search,
        room: usize,
        floor: u32,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        let mut floor = if room == 0 { u64::MAX } else { key(floor, 0) };
        let blocks = self.blocks[self.classes[class].clone()].iter();
        let bounds = blocks.map(|block| key(block.bounds[search as usize], block.experts.start));
        let bounds = highest_first(bounds.collect(), 2 * room);
        let mut best = Vec::with_capacity(room + 1);
        for bound in bounds {
            if bound <= floor {
                break;
            }
            let block = &mut self.blocks[self.experts[index_of(bound)].block as usize];
            // No branch for each expert, since none could be predicted.
            let (mut keys, mut contenders, mut highest) = ([0; BLOCK], 0, 0);
            for (expert, entry) in block.experts.clone().zip(&self.experts[block.experts.clone()]) {
                let rank = search.rank(entry.count, entry.eligibility);
                keys[contenders % BLOCK] = key(rank, expert);
                contenders += usize::from(key(rank, expert) > floor);
                highest = highest.max(rank);
            }
            block.bounds[search as usize] = highest;
            for &key in &keys[..contenders] {
                if key > floor && is_wanted(index_of(key)) {
                    best.insert(best.partition_point(|&other| other > key), key);
                    best.truncate(room);
                    floor = best.get(room - 1).copied().unwrap_or(floor);
                }
            }
        }
        best.into_iter().map(index_of).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Eligibility::*, *};

    #[test]
    fn a_search_agrees_with_sorting_while_experts_are_used_and_moved() {
        let mut rng = fastrand::Rng::with_seed(1);
        let class_of = |expert: usize| expert / 40 % 2;
        let info = |it| {
            Some(ExpertInfo {
                class: class_of(it),
                layer: 0,
                layer_size: 1,
                count: (it % 3) as f32,
            })
        };
        let mut heat = Heat::new(&Vec::from_iter((0..400).map(info)), 2);
        for _ in 0..500 {
            for _ in 0..20 {
                heat.touch(rng.usize(..400), 1);
                heat.set_eligibility(rng.usize(..400), [Outside, Cached, Fixed][rng.usize(..3)]);
            }
            heat.age(8.0);
            let sorted = |heat: &Heat, eligibility, sign: f32| {
                let is_wanted =
                    |&it: &usize| class_of(it) == 1 && heat.experts[it].eligibility == eligibility;
                let score = |expert: usize| sign * heat.experts[expert].count;
                let mut group: Vec<_> = (0..400).filter(is_wanted).collect();
                group.sort_by(|&a, &b| score(a).total_cmp(&score(b)));
                group.into_iter()
            };

            let room = rng.usize(..30);
            let hot = sorted(&heat, Outside, -1.0).filter(|&it| heat.count(it) > 0.5).take(room);
            assert_eq!(Vec::from_iter(hot), heat.hotter_than(1, room, 0.5));
            let (eligibility, search) =
                [(Outside, Search::ColdestOutside), (Cached, Search::ColdestCached)]
                    [rng.usize(..2)];
            let cold = sorted(&heat, eligibility, 1.0).filter(|it| it % 5 != 0).take(room);
            assert_eq!(Vec::from_iter(cold), heat.best(1, search, room, |it| it % 5 != 0));
        }
    }

    #[test]
    fn a_use_counts_half_after_the_half_life_and_nothing_in_the_end() {
        let mut heat =
            Heat::new(&[Some(ExpertInfo { class: 0, layer: 0, layer_size: 1, count: 7.0 })], 1);
        heat.touch(0, 1);
        (0..32).for_each(|_| heat.age(32.0));
        assert!((heat.count(0) - 4.0).abs() < 1e-3);
        (0..2000).for_each(|_| heat.age(32.0));
        assert_eq!(heat.count(0), 0.0);
        heat.touch(0, 1);
        assert_eq!(heat.count(0), 1.0);
        heat.age(f32::MIN_POSITIVE);
        assert_eq!(heat.count(0), 0.0);
    }
}
