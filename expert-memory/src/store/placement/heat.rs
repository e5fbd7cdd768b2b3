//! Decayed use counts, and finding the hottest and the coldest of a class quickly.

use std::{cmp::Ordering, ops::Range};

use super::Member;

/// The scan rules out this many experts at a time, with vector instructions.
const BLOCK: usize = 32;
/// Counts are brought back to scale when a use weighs more than this.
const HEAVIEST_USE: f32 = 1e9;
/// A count below this is then zero, which keeps it out of slow subnormal numbers.
const NEGLIGIBLE: f32 = 1e-6;

/// What a scan makes of an expert. As wide as a count, so that the two vectorise together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Standing {
    Outside,
    Cached,
    /// On the move, lent or unreadable.
    Fixed,
}

pub(super) struct Heat {
    counts: Vec<f32>,
    /// What one use adds. It grows with each token, which ages all counts without touching them.
    weight: f32,
    standings: Vec<Standing>,
    /// For each class, its experts in runs of at most [`BLOCK`] neighbours.
    blocks: Vec<Vec<Range<usize>>>,
}

/// The few experts with the highest scores that a scan has met.
pub(super) struct Leaders {
    best: Vec<(f32, usize)>,
    room: usize,
    /// The score to beat.
    bar: f32,
}

impl Heat {
    pub fn new(members: &[Option<Member>], classes: usize) -> Self {
        let class_of = |member: &Option<Member>| member.map(|member| member.class);
        let runs = members.chunk_by(|a, b| class_of(a) == class_of(b));
        let mut blocks = vec![Vec::new(); classes];
        let mut end = 0;
        for block in runs.flat_map(|run| run.chunks(BLOCK)) {
            if let Some(class) = class_of(&block[0]) {
                blocks[class].push(end..end + block.len());
            }
            end += block.len();
        }
        Self {
            counts: members.iter().map(|member| member.map_or(0.0, |it| it.count)).collect(),
            weight: 1.0,
            standings: vec![Standing::Outside; members.len()],
            blocks,
        }
    }

    /// In uses.
    pub fn count(&self, expert: usize) -> f32 {
        self.counts[expert] / self.weight
    }

    pub fn set_standing(&mut self, expert: usize, standing: Standing) {
        self.standings[expert] = standing;
    }

    pub fn touch(&mut self, expert: usize) {
        self.counts[expert] += self.weight;
    }

    /// Lets one token pass.
    pub fn age(&mut self, half_life: f32) {
        self.weight *= half_life.recip().exp2();
        if self.weight > HEAVIEST_USE {
            let scale = self.weight.recip();
            for count in &mut self.counts {
                *count = if *count * scale < NEGLIGIBLE { 0.0 } else { *count * scale };
            }
            self.weight = 1.0;
        }
    }

    /// Up to `room` of a class's experts outside that count more than `bar`, hottest first.
    pub fn hottest(&self, class: usize, room: usize, bar: f32) -> Vec<usize> {
        self.extremes(class, (room, bar), (Standing::Cached, 0), |_| false).0
    }

    /// Up to `room` of a class's experts of a `standing` that `may_go`, coldest first.
    pub fn coldest(
        &self,
        class: usize,
        standing: Standing,
        room: usize,
        may_go: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        self.extremes(class, (0, 0.0), (standing, room), may_go).1
    }

    /// [`hottest`](Self::hottest) and [`coldest`](Self::coldest) in one scan.
    pub fn extremes(
        &self,
        class: usize,
        (hot_room, bar): (usize, f32),
        (cold_standing, cold_room): (Standing, usize),
        may_go: impl Fn(usize) -> bool,
    ) -> (Vec<usize>, Vec<usize>) {
        let mut hot = Leaders::new(hot_room, bar * self.weight);
        let mut cold = Leaders::new(cold_room, f32::NEG_INFINITY);
        for block in &self.blocks[class] {
            let members = self.counts[block.clone()].iter().zip(&self.standings[block.clone()]);
            // `&` and `|`, because a branch here would keep the loop from vectorising.
            let contends = |(&count, &standing): (&f32, &Standing)| {
                (standing == Standing::Outside) & (count > hot.bar)
                    | (standing == cold_standing) & (-count > cold.bar)
            };
            if members.clone().fold(0, |any, member| any | u32::from(contends(member))) == 0 {
                continue;
            }
            for (expert, (&count, &standing)) in block.clone().zip(members) {
                if (count > hot.bar) & (standing == Standing::Outside) {
                    hot.enter(count, expert);
                } else if (-count > cold.bar) & (standing == cold_standing) && may_go(expert) {
                    cold.enter(-count, expert);
                }
            }
        }
        (hot.best_first(), cold.best_first())
    }
}

impl Leaders {
    fn new(room: usize, bar: f32) -> Self {
        let bar = if room == 0 { f32::INFINITY } else { bar };
        Self { best: Vec::with_capacity(2 * room), room, bar }
    }

    /// Thins out only when twice the room is taken, so that a long list costs no more for each.
    fn enter(&mut self, score: f32, expert: usize) {
        self.best.push((score, expert));
        if self.best.len() == 2 * self.room {
            self.bar = self.best.select_nth_unstable_by(self.room - 1, better).1.0;
            self.best.truncate(self.room);
        }
    }

    fn best_first(mut self) -> Vec<usize> {
        self.best.sort_unstable_by(better);
        self.best.iter().take(self.room).map(|&(_, expert)| expert).collect()
    }
}

fn better(a: &(f32, usize), b: &(f32, usize)) -> Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

#[cfg(test)]
mod tests {
    use super::{Standing::*, *};

    #[test]
    fn the_scan_agrees_with_sorting() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let member =
                |at: usize| Member { class: at / 40 % 2, layer: 0, count: rng.f32() * 9.0 };
            let members: Vec<_> = (0..200).map(member).map(Some).collect();
            let standings: Vec<_> =
                (0..200).map(|_| [Outside, Cached, Fixed][rng.usize(..3)]).collect();
            let mut heat = Heat::new(&members, 2);
            (0..200).for_each(|expert| heat.set_standing(expert, standings[expert]));
            let sorted = |standing| {
                let is_wanted = |&at: &usize| at / 40 % 2 == 1 && standings[at] == standing;
                let mut group: Vec<_> = (0..200).filter(is_wanted).collect();
                group.sort_by(|&a, &b| heat.count(a).total_cmp(&heat.count(b)));
                group.into_iter()
            };

            let room = rng.usize(..30);
            let hot = sorted(Outside).rev().filter(|&at| heat.count(at) > 1.5).take(room);
            let cold = sorted(Cached).filter(|at| at % 5 != 0).take(room);
            let found = heat.extremes(1, (room, 1.5), (Cached, room), |at| at % 5 != 0);
            assert_eq!(found, (hot.collect(), cold.collect()));
        }
    }

    #[test]
    fn a_use_counts_half_after_the_half_life_and_nothing_in_the_end() {
        let mut heat = Heat::new(&[Some(Member { class: 0, layer: 0, count: 7.0 })], 1);
        heat.touch(0);
        (0..32).for_each(|_| heat.age(32.0));
        assert!((heat.count(0) - 4.0).abs() < 1e-3);
        (0..2000).for_each(|_| heat.age(32.0));
        assert_eq!(heat.count(0), 0.0);
        heat.touch(0);
        assert_eq!(heat.count(0), 1.0);
        heat.age(f32::MIN_POSITIVE);
        assert_eq!(heat.count(0), 0.0);
    }
}
