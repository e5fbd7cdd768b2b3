//! The one algorithm for taking memory from something that may refuse.
//!
//! Ask for the longest run of units that fits a cap; on a refusal halve the cap; stop when a small
//! run is refused. A large unit that is refused alone can be passed over. The ladder encodes no
//! theory of why a driver refuses, and it serves pinned chunks, locked ranges and VRAM alike.

use std::ops::Range;

/// Consecutive units, asked for in one piece.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub units: Range<usize>,
    pub bytes: usize,
}

/// Chooses what to ask for next. A *unit* is what is never cut, such as an expert or a block.
#[derive(Clone)]
pub(crate) struct Ladder {
    /// The most bytes of a run with several units.
    cap: usize,
    /// A refusal of this many bytes or fewer ends the ladder.
    min: usize,
    /// After a refusal, a run of more bytes than this is not asked for.
    ceiling: usize,
    position: usize,
}

impl Ladder {
    pub fn new(max: usize, min: usize) -> Self {
        Self { cap: max, min: min.min(max), ceiling: usize::MAX, position: 0 }
    }

    /// Begins on another list of units, and remembers what was refused.
    pub fn restart(&mut self) {
        self.position = 0;
    }

    /// The first unit that is neither granted nor passed over.
    pub fn position(&self) -> usize {
        self.position
    }

    /// What to ask for next, given every unit's size: one unit at least, unless none is left.
    pub fn next(&self, sizes: &[usize]) -> Option<Run> {
        let rest = sizes.get(self.position..).filter(|rest| !rest.is_empty())?;
        let count = fitting(rest, self.cap as u64).max(1);
        Some(Run { units: self.position..self.position + count, bytes: rest[..count].iter().sum() })
    }

    /// Moves past a run that was granted, or is given up.
    pub fn pass(&mut self, run: &Run) {
        self.position = run.units.end;
    }

    /// Whether `run` is small enough to be granted after the refusals so far.
    pub fn is_worth_asking(&self, run: &Run) -> bool {
        run.bytes <= self.ceiling
    }

    /// Whether a refusal of `run` leaves nothing smaller to ask for.
    pub fn is_last_rung(&self, run: &Run) -> bool {
        run.bytes <= self.min
    }

    /// Rules out runs of the size of `refused`, after [`step_down`](Self::step_down) has failed.
    /// Units a quarter smaller are still tried, which keeps the refusals logarithmic.
    pub fn give_up(&mut self, refused: &Run) {
        self.ceiling = if self.is_last_rung(refused) { 0 } else { refused.bytes / 4 * 3 };
        self.cap = self.cap.min(self.ceiling);
    }

    /// Steps down after a refusal. False when there is no smaller request worth making.
    #[must_use]
    pub fn step_down(&mut self, refused: &Run) -> bool {
        if refused.units.len() == 1 || self.is_last_rung(refused) {
            return false;
        }
        while self.cap >= refused.bytes {
            self.cap /= 2;
        }
        true
    }
}

/// The length of the longest prefix of `sizes` that fits in `budget`.
pub(crate) fn fitting(sizes: &[usize], budget: u64) -> usize {
    let mut sum = 0;
    let fits = |&&size: &&usize| {
        sum += size as u64;
        sum <= budget
    };
    sizes.iter().take_while(fits).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes of each request, negative where it was refused.
    fn climb(sizes: &[usize], max: usize, min: usize, mut room: usize) -> Vec<isize> {
        let (mut ladder, mut requests) = (Ladder::new(max, min), Vec::new());
        while let Some(run) = ladder.next(sizes) {
            if !ladder.is_worth_asking(&run) {
                ladder.pass(&run);
            } else if run.bytes <= room {
                room -= run.bytes;
                requests.push(run.bytes as isize);
                ladder.pass(&run);
            } else {
                requests.push(-(run.bytes as isize));
                if !ladder.step_down(&run) {
                    ladder.give_up(&run);
                }
            }
        }
        requests
    }

    #[test]
    fn chunks_have_exact_lengths() {
        assert_eq!(climb(&[30; 7], 100, 10, 1000), [90, 90, 30]);
    }

    #[test]
    fn the_cap_halves_until_a_small_run_is_refused() {
        assert_eq!(climb(&[1; 200], 64, 8, 107), [64, -64, 32, -32, -16, 8, -8]);
    }

    #[test]
    fn a_short_last_run_skips_the_caps_that_would_repeat_it() {
        assert_eq!(climb(&[1; 10], 1024, 2, 9), [-10, 8, -2]);
    }

    #[test]
    fn a_unit_larger_than_the_cap_is_asked_for_alone() {
        assert_eq!(climb(&[500, 5, 500, 5], 100, 10, 600), [500, 5, -500, 5]);
    }

    #[test]
    fn a_refused_unit_is_passed_over_and_its_like_are_not_asked_for() {
        assert_eq!(climb(&[1100, 200, 1000, 700, 200], 256, 32, 1024), [-1100, 200, 700, -200]);
    }

    #[test]
    fn ever_smaller_units_cost_few_refusals() {
        let sizes: Vec<_> = (1..=4096).rev().collect();
        assert_eq!(climb(&sizes, 256, 32, 0).len(), 18);
    }
}
