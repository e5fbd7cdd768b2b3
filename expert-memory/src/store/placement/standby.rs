//! Getting ready for misses, as a page cache does.
//!
//! After each token the coldest cached experts go on a class's *standby* list, and are written back
//! to RAM. They still hit, but a hotter newcomer can take their slots at no cost. The newcomer's
//! cell is then held twice, and takes a later write-back.

use std::mem;

use super::{Cell, CellId, ExpertState, Passed, Place, Placement, Role, Search, SlotId};
use crate::Tier;

/// Tokens of imbalance after which dividing the cache anew is worth a closer look.
const IMBALANCED_TOKENS: i32 = 16;
/// Tokens from one such look to the next.
const BALANCING_PAUSE: i32 = 32;

/// A download to make. It uses its slot until it is enqueued; later uploads are ordered after it.
#[derive(Clone, Copy, Debug)]
pub(in crate::store) struct WriteBack {
    pub expert: usize,
    pub slot: SlotId,
    pub cell: CellId,
}

/// A copy on the host, from a pinned cell that the standby needs to one that is not pinned.
#[derive(Clone, Copy, Debug)]
pub(in crate::store) struct Demotion {
    pub expert: usize,
    pub from: CellId,
    pub to: CellId,
}

impl Placement {
    /// Ends a token. The standby lists hold until they are made anew.
    pub fn next_token(&mut self) {
        self.token.number += 1;
        self.token.is_batch = false;
        self.token.room.clone_from(&self.token.room_at_first);
        let due = self.backing_off.partition_point(|&(_, until)| until <= self.token.number);
        for (expert, _) in self.backing_off.drain(..due).collect::<Vec<_>>() {
            self.experts[expert].is_backing_off = false;
            self.note_change(expert);
        }
    }

    /// Makes the standby lists. Returns the experts outside that lead a cached one by more than
    /// `margin`, up to `most` of each class, the greatest lead first.
    pub fn list_standby(&mut self, margin: f32, most: usize) -> Vec<usize> {
        if most == 0 {
            return Vec::new();
        }

        let mut leads = Vec::new();
        // Over the classes: what one more slot would be worth at most, and what one is at least.
        let (mut highest_score, mut lowest_threshold) = (0.0_f32, f32::INFINITY);
        for class in 0..self.classes.len() {
            let hot = self.list_standby_of(class, margin, most);
            let count = |&expert: &usize| self.heat.count(expert);
            let standby = &self.classes[class].standby;
            let pairs = hot.iter().zip(standby).map(|(hot, cold)| (count(hot) - count(cold), *hot));
            leads.extend(pairs.filter(|&(lead, _)| lead > margin));
            let threshold = standby.front().map_or(f32::INFINITY, count);
            highest_score = highest_score.max(hot.first().map_or(0.0, count).min(threshold));
            lowest_threshold = lowest_threshold.min(threshold);
        }
        let is_imbalanced = highest_score > lowest_threshold + margin;
        let is_pausing = self.token.imbalance < 0;
        if is_imbalanced || is_pausing {
            self.token.imbalance += 1;
        }
        leads.sort_by(|a, b| b.0.total_cmp(&a.0));
        leads.into_iter().map(|(_, expert)| expert).collect()
    }

    /// Promises up to `most` of `hot` the slots of experts that they lead by more than `margin`.
    /// Returns how many.
    pub fn swap(&mut self, hot: &[usize], margin: f32, most: usize) -> usize {
        let gets_slot = |&&expert: &&usize| {
            self.is_outside(expert) && self.displace(expert, self.heat.count(expert) - margin)
        };
        hot.iter().filter(gets_slot).take(most).count()
    }

    /// Lets one token pass for the counts.
    pub fn age(&mut self) {
        self.heat.age(self.policy.half_life);
    }

    /// Whether to see if the classes should have other shares of the cache.
    pub fn take_imbalance(&mut self) -> bool {
        let is_due = self.token.imbalance >= IMBALANCED_TOKENS;
        if is_due {
            self.token.imbalance = -BALANCING_PAUSE;
        }
        is_due
    }

    /// Begins the write-backs that the standby lists need, as far as there are pinned cells.
    pub fn write_back_standby(&mut self) -> Vec<WriteBack> {
        let mut write_backs = Vec::new();
        for class in 0..self.classes.len() {
            let standby = Vec::from(self.classes[class].standby.clone());
            write_backs.extend(self.write_back(class, &standby, is_pinned));
        }
        write_backs
    }

    /// The download is enqueued, or has failed. Either way the cell is being written.
    pub fn written_back(&mut self, &WriteBack { expert, slot, cell }: &WriteBack, is_sent: bool) {
        self.slots[slot].users -= 1;
        self.cells[cell].is_writing = true;
        // A read from the file may have given the expert a cell meanwhile.
        let unneeded = if is_sent { self.set_cell(expert, Some(cell)) } else { Some(cell) };
        if let Some(cell) = unneeded {
            self.free_cell(cell);
        }
    }

    /// Takes pinned cells for the standby from the coldest experts outside.
    ///
    /// A newcomer from slower memory leaves no pinned cell behind for the one that it used up. So
    /// an expert moves to the newcomer's old cell, or to the file if it came from there.
    pub fn begin_demotions(&mut self) -> Vec<Demotion> {
        let mut moves = Vec::new();
        for class in 0..self.classes.len() {
            let have = self.spare_cells(class, is_pinned) + self.classes[class].vacant.len();
            let missing = self.classes[class].standby_cells.saturating_sub(have);
            if missing == 0 {
                continue;
            }
            let may_go = |expert: usize| {
                let cell = self.experts[expert].cell.map(|cell| &self.cells[cell]);
                cell.is_some_and(|cell| is_pinned(cell.tier) && cell.users == 0)
            };
            let coldest = self.heat.best(class, Search::ColdestOutside, missing, may_go);
            let cell_less = missing.saturating_sub(self.spare_cells(class, is_unpinned));
            let (to_file, to_ram) = coldest.split_at(cell_less.min(coldest.len()));
            for &expert in to_file {
                if let Some(cell) = self.set_cell(expert, None) {
                    self.free_cell(cell);
                }
            }
            let is_target = |_, cell: &Cell| is_unpinned(cell.tier) && !cell.is_writing;
            let targets = self.take_cells(class, to_ram.len(), is_target, &[]);
            for (&expert, to) in to_ram.iter().zip(targets) {
                let Some(from) = self.experts[expert].cell else { continue };
                self.cells[from].users += 1;
                moves.push(Demotion { expert, from, to });
            }
        }
        moves
    }

    pub fn demoted(&mut self, &Demotion { expert, from, to }: &Demotion, is_copied: bool) {
        self.pass(Passed::Left(Place::Cell(from)));
        if is_copied {
            self.set_cell(expert, Some(to));
        }
        self.free_cell(if is_copied { from } else { to });
    }

    /// Promises `newcomer` a vacant slot, or that of a standby expert that counts less than `score`.
    pub(super) fn displace(&mut self, newcomer: usize, score: f32) -> bool {
        let class = self.experts[newcomer].class;
        let vacant = &mut self.classes[class].vacant;
        if let Some(at) = vacant.iter().position(|&slot| self.slots[slot].users == 0) {
            let slot = vacant.swap_remove(at);
            self.promise(newcomer, slot);
            return true;
        }
        let mut standby = self.classes[class].standby.iter().enumerate();
        let found = standby.find_map(|(at, &it)| Some((at, it, self.slot_to_yield(it, newcomer)?)));
        let is_colder = found.is_none_or(|(_, victim, _)| self.heat.count(victim) < score);
        if is_colder {
            self.classes[class].newcomers += 1;
        }
        let Some((at, _, slot)) = found.filter(|_| is_colder) else { return false };
        self.classes[class].standby.remove(at);
        self.evict(slot);
        self.promise(newcomer, slot);
        self.slots[slot].is_swapping = true;
        true
    }

    /// Begins write-backs for those of `experts` that have no cell. Where cells of a `kind` are too
    /// few for all, the first experts keep or get them.
    pub(super) fn write_back(
        &mut self,
        class: usize,
        experts: &[usize],
        kind: fn(Tier) -> bool,
    ) -> Vec<WriteBack> {
        let cached = experts.iter().filter_map(|&it| Some((it, self.cached_slot(it)?)));
        let takes_spare = |&(expert, slot): &(usize, SlotId)| match self.host_tier(expert) {
            Tier::File => true,
            tier => kind(tier) && self.slots[slot].role == Role::Cache,
        };
        let served = cached.filter(takes_spare).take(self.spare_cells(class, kind));
        let (without_cell, exempt): (Vec<_>, Vec<_>) =
            served.partition(|&(expert, _)| self.experts[expert].cell.is_none());
        let mut exempt: Vec<usize> = exempt.into_iter().map(|(expert, _)| expert).collect();
        exempt.sort_unstable();

        let cells = self.take_cells(class, without_cell.len(), |_, cell| kind(cell.tier), &exempt);
        let begin = |((expert, slot), cell): ((usize, SlotId), CellId)| {
            self.slots[slot].users += 1;
            WriteBack { expert, slot, cell }
        };
        without_cell.into_iter().zip(cells).map(begin).collect()
    }

    /// The cells of a `kind` that no expert needs: the free ones, and those that are held twice.
    pub fn spare_cells(&self, class: usize, kind: fn(Tier) -> bool) -> usize {
        let class = &self.classes[class];
        let free = class.free_cells.iter().map(|&cell| self.cells[cell].tier);
        let held_twice = class.held_twice.values().copied();
        free.chain(held_twice).filter(|&tier| kind(tier)).count()
    }

    pub(super) fn free_cell(&mut self, cell: CellId) {
        self.classes[self.cells[cell].class].free_cells.push(cell);
    }

    /// Makes the list, about twice as long as recent tokens needed. Returns the hottest outside.
    fn list_standby_of(&mut self, class: usize, margin: f32, most: usize) -> Vec<usize> {
        let state = &mut self.classes[class];
        state.demand = mem::take(&mut state.newcomers).max(state.demand * 7 / 8);
        let length = (2 * state.demand).max(most).min(state.slots);
        let is_idle = |expert: usize| {
            self.experts[expert].state.slot().is_some_and(|slot| self.slots[slot].users == 0)
        };
        self.classes[class].standby =
            self.heat.best(class, Search::ColdestCached, length, is_idle).into();
        self.heat.hotter_than(class, most, margin)
    }

    /// The slot of a standby expert, if it can go to `newcomer` now.
    fn slot_to_yield(&self, victim: usize, newcomer: usize) -> Option<SlotId> {
        let victim = &self.experts[victim];
        let ExpertState::Cached(slot) = victim.state else { return None };
        let is_unused = victim.last_token != self.token.number && self.slots[slot].users == 0;
        // In place of a newcomer from the file, the victim may drop to the file.
        let may_leave = victim.cell.is_some() || self.experts[newcomer].cell.is_none();
        (is_unused && may_leave).then_some(slot)
    }

    /// Takes up to `count` cells without users: free ones, and then those of the hottest experts
    /// that are held twice, but for the sorted `exempt`.
    pub(super) fn take_cells(
        &mut self,
        class: usize,
        count: usize,
        is_fit: impl Fn(CellId, &Cell) -> bool,
        exempt: &[usize],
    ) -> Vec<CellId> {
        let suits = |cell: CellId| is_fit(cell, &self.cells[cell]) && self.cells[cell].users == 0;
        let free = self.classes[class].free_cells.extract_if(.., |&mut cell| suits(cell));
        let mut cells: Vec<CellId> = free.take(count).collect();
        if cells.len() == count {
            return cells;
        }
        let can_give = |&expert: &usize| {
            matches!(self.experts[expert].state, ExpertState::Cached(_))
                && self.experts[expert].cell.is_some_and(suits)
                && exempt.binary_search(&expert).is_err()
        };
        let missing = count - cells.len();
        let held_twice = self.classes[class].held_twice.keys().copied();
        let givers = self.heat.hottest_first(held_twice, missing).filter(can_give);
        let givers: Vec<usize> = givers.take(missing).collect();
        cells.extend(givers.into_iter().filter_map(|giver| self.set_cell(giver, None)));
        cells
    }
}

pub(super) fn is_pinned(tier: Tier) -> bool {
    tier == Tier::Pinned
}

fn is_unpinned(tier: Tier) -> bool {
    tier != Tier::Pinned
}
