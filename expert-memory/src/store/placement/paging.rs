//! Which experts RAM holds, where it cannot hold all: the rule of the cache, one tier down.
//!
//! A miss from the file is read anyway, so it is *paged in*: it stays in an empty cell. After each
//! token the coldest experts in RAM, which may be those very misses, give up their cells for the next
//! token's misses. An expert that was only leased, or found no empty cell, is *promoted* by a read in
//! the background once it leads the coldest by the margin.

use std::mem;

use super::{CellId, Passed, Place, Placement, Search, SlotId};

/// Of a class's cells, at most one in so many is kept empty for page-ins, and as many for the
/// standby.
const SHARE: usize = 8;

/// A read of an expert into a cell that nobody else knows of.
#[derive(Clone, Copy, Debug)]
pub(in crate::store) struct PageIn {
    pub expert: usize,
    pub cell: CellId,
}

impl PageIn {
    pub fn ends(self, slot: SlotId) -> [Passed; 2] {
        [Passed::Written { slot, cell: self.cell }, Passed::Left(Place::Slot(slot))]
    }
}

impl Placement {
    /// A cell in which to keep a miss that is about to be read from the file.
    pub fn begin_page_in(&mut self, expert: usize) -> Option<PageIn> {
        if !self.is_on_file(expert) || self.token.is_batch {
            return None;
        }
        let class = &mut self.classes[self.experts[expert].class];
        class.reads += 1;
        class.page_in_cells.pop().map(|cell| PageIn { expert, cell })
    }

    /// The read is over. A write-back, or another read, may have given the expert a cell meanwhile.
    pub fn paged_in(&mut self, PageIn { expert, cell }: PageIn, is_whole: bool) {
        if is_whole && self.experts[expert].cell.is_none() {
            self.set_cell(expert, Some(cell));
        } else {
            self.free_cell(cell);
        }
    }

    /// The cell is not read into, but written back to from the slot that the expert was sent to. That
    /// uses the slot until its [`ends`](PageIn::ends) have passed: unlike other write-backs, it can
    /// begin while the slot is being withdrawn.
    pub fn page_in_from_slot(&mut self, page_in: PageIn, slot: SlotId, is_sent: bool) {
        self.slots[slot].users += 1;
        self.cells[page_in.cell].is_writing = true;
        self.paged_in(page_in, is_sent);
    }

    /// Empties about twice as many cells as recent tokens read experts.
    pub fn prepare_page_ins(&mut self) {
        for class in 0..self.classes.len() {
            let state = &mut self.classes[class];
            state.read_demand = mem::take(&mut state.reads).max(state.read_demand * 7 / 8);
            if state.read_demand == 0 || self.policy.per_round == 0 {
                continue;
            }
            // Or the experts that leave the cache would drop to the file, past colder ones in RAM.
            let standby = state.standby_wanted.min(state.pinned_cells / SHARE);
            state.standby_cells = state.standby_cells.max(standby);
            let wanted = (2 * state.read_demand).min(state.cells / SHARE);
            let missing = wanted.saturating_sub(state.page_in_cells.len());
            let cells = self.reclaim(class, missing, f32::INFINITY);
            self.classes[class].page_in_cells.extend(cells);
        }
    }

    /// Begins the reads in the background, hottest first, for as long as `takes` agrees.
    pub fn begin_promotions(&mut self, mut takes: impl FnMut(usize) -> bool) -> Vec<PageIn> {
        let used = mem::take(&mut self.used_on_file).into_iter().filter(|&it| self.is_on_file(it));
        let most = self.policy.per_round;
        let hottest: Vec<usize> = self.heat.hottest_first(used, most).take(most).collect();
        let mut page_ins = Vec::new();
        for expert in hottest.into_iter().take_while(|&expert| takes(expert)) {
            let score = self.heat.count(expert) - self.policy.margin;
            let cells = self.reclaim(self.experts[expert].class, 1, score);
            page_ins.extend(cells.into_iter().map(|cell| PageIn { expert, cell }));
        }
        page_ins
    }

    /// Only the file has the expert, which is neither on loan nor unreadable.
    pub(super) fn is_on_file(&self, expert: usize) -> bool {
        self.experts[expert].cell.is_none() && self.wants_slot(expert)
    }

    /// Up to `count` cells: those that the standby can spare, and then those of the coldest experts
    /// outside that count less than `score`.
    fn reclaim(&mut self, class: usize, count: usize, score: f32) -> Vec<CellId> {
        if count == 0 || self.classes[class].cells == 0 {
            return Vec::new();
        }
        let surplus =
            self.spare_cells(class, |_| true).saturating_sub(self.classes[class].standby_cells);
        let mut exempt = Vec::from(self.classes[class].standby.clone());
        exempt.sort_unstable();
        let mut cells =
            self.take_cells(class, count.min(surplus), |_, cell| !cell.is_writing, &exempt);

        let may_go = |expert: usize| {
            let cell = self.experts[expert].cell.map(|cell| &self.cells[cell]);
            cell.is_some_and(|cell| cell.users == 0 && !cell.is_writing)
        };
        let mut coldest =
            self.heat.best(class, Search::ColdestOutside, count - cells.len(), may_go);
        coldest.retain(|&expert| self.heat.count(expert) < score);
        cells.extend(coldest.into_iter().filter_map(|expert| self.set_cell(expert, None)));
        cells
    }
}
