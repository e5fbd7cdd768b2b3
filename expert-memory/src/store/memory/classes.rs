//! Classes: the experts that can take each other's slots and cells, and how many each gets.

use std::collections::BTreeMap;

use crate::{
    Config, Error, Part, Result,
    inventory::{Inventory, PART_ALIGNMENT},
    store::placement::{Member, WIDEST_ROUTE},
};

/// Sizes share a class if the smaller wastes no more than one part in this many.
const NEARLY: usize = 64;
/// By default all rings together take about this much VRAM.
const RING_BYTES: usize = 128 << 20;
/// The standby takes at most one cell for so many slots, and so many for each layer, which is about
/// half of what a token looks up.
const STANDBY: (usize, usize) = (8, 4);
const STANDBY_IN_STEPS: (usize, usize) = (7, 5);
/// Beyond one for each class, the cells for one token's swaps take at most this much.
const SWAP_CELL_BYTES: usize = 64 << 20;

pub(in crate::store) struct Classes {
    all: Vec<Class>,
    /// By expert.
    of: Vec<usize>,
    /// In each ring.
    ring_slots: usize,
    /// Each class is one bank, with a ring of its own.
    are_banks: bool,
    swaps_per_round: usize,
    /// A write-back makes room only for the next token, so a swap takes its cell for two.
    resolves: bool,
}

#[derive(Clone, Copy)]
struct Class {
    /// The size of its largest expert.
    cell: usize,
    stride: usize,
    experts: usize,
    layers: usize,
    most_slots: usize,
}

impl Classes {
    /// A bank is at most `max_allocation` long, and there are enough of them for a cache of `vram`.
    pub fn new(
        inventory: &Inventory,
        config: &Config,
        max_allocation: u64,
        vram: u64,
    ) -> Result<Self> {
        let mut sizes = inventory.sizes(inventory.ranking());
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes.dedup_by(|smaller, larger| *smaller >= *larger - *larger / NEARLY);
        let mut groups = vec![Vec::new(); sizes.len()];
        for expert in (0..inventory.capacity()).filter(|&expert| inventory.size(expert) > 0) {
            groups[sizes.partition_point(|&size| size >= inventory.size(expert)) - 1].push(expert);
        }
        let by_size = Self::of_groups(inventory, config, &groups);
        if !config.has_banks() {
            return Ok(by_size);
        }

        check_layers_are_uniform(inventory)?;
        let most =
            |class: &Class| (max_allocation / class.stride as u64).min(i32::MAX as u64) as usize;
        let mut banks = Vec::new();
        for (class, group) in by_size.all.iter().zip(&groups) {
            let planned = class.experts.min((vram / class.stride as u64) as usize);
            let room = most(class).saturating_sub(by_size.ring_slots).max(1);
            let count = planned.div_ceil(room).clamp(1, class.layers);
            let layers = || group.chunk_by(|&a, &b| inventory.layer(a) == inventory.layer(b));
            let bank = |first| layers().skip(first).step_by(count).flatten().copied().collect();
            banks.extend((0..count).map(bank));
        }
        let mut classes = Self::of_groups(inventory, config, &banks);
        for class in &mut classes.all {
            class.most_slots = class.most_slots.min(most(class).saturating_sub(classes.ring_slots));
        }
        Ok(classes)
    }

    fn of_groups(inventory: &Inventory, config: &Config, groups: &[Vec<usize>]) -> Self {
        let multiple = config.stride_multiple;
        let alignment = multiple * (PART_ALIGNMENT >> multiple.trailing_zeros()).max(1);
        let mut of = vec![0; inventory.capacity()];
        let mut all = Vec::new();
        for (class, group) in groups.iter().enumerate() {
            group.iter().for_each(|&expert| of[expert] = class);
            let cell = inventory.sizes(group).into_iter().max().unwrap_or(0);
            let layers = group.chunk_by(|&a, &b| inventory.layer(a) == inventory.layer(b)).count();
            let (stride, experts) = (cell.next_multiple_of(alignment), group.len());
            all.push(Class { cell, stride, experts, layers, most_slots: experts });
        }
        let rings = if config.has_banks() { all.len() } else { 1 };
        let one_of_each = all[..rings].iter().map(|class| class.stride).sum();
        let default = || default_ring_slots(inventory, one_of_each);
        let ring_slots = config.ring_slots.map_or_else(default, Into::into);
        Self {
            all,
            of,
            ring_slots: ring_slots.min(inventory.ranking().len()),
            are_banks: config.has_banks(),
            swaps_per_round: config.swaps.per_round,
            resolves: config.resolve,
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn are_banks(&self) -> bool {
        self.are_banks
    }

    /// Without banks there is one ring, in the first class, whose slots are the largest.
    pub fn rings(&self) -> usize {
        if self.are_banks { self.len() } else { 1 }
    }

    pub fn ring_slots(&self) -> usize {
        self.ring_slots
    }

    pub fn of(&self, expert: usize) -> usize {
        self.of[expert]
    }

    pub fn cell_size(&self, class: usize) -> usize {
        self.all[class].cell
    }

    pub fn stride(&self, class: usize) -> usize {
        self.all[class].stride
    }

    pub fn most_slots(&self, class: usize) -> usize {
        self.all[class].most_slots
    }

    /// The VRAM of so many slots of each class.
    pub fn bytes(&self, slots: &[usize]) -> u64 {
        self.all.iter().zip(slots).map(|(class, &slots)| (class.stride * slots) as u64).sum()
    }

    /// The VRAM of the largest cache that there can be.
    pub fn most_bytes(&self) -> u64 {
        self.all.iter().map(|class| (class.stride * class.most_slots) as u64).sum()
    }

    /// Divides `budget` into slots: the `floors` if they all fit, and then for the hottest experts.
    pub fn divide(&self, budget: u64, floors: &[usize], hottest_first: &[usize]) -> Vec<usize> {
        let mut slots =
            if self.bytes(floors) <= budget { floors.to_vec() } else { vec![0; self.len()] };
        let mut left = budget - self.bytes(&slots);
        let mut seen = vec![0; self.len()];
        for class in hottest_first.iter().map(|&expert| self.of[expert]) {
            let Class { stride, most_slots, .. } = self.all[class];
            seen[class] += 1;
            if seen[class] > slots[class] && slots[class] < most_slots && stride as u64 <= left {
                slots[class] += 1;
                left -= stride as u64;
            }
        }
        slots
    }

    /// Those of `hottest_first` that so many `slots` hold, and the others.
    pub fn split(&self, slots: &[usize], hottest_first: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let mut left = slots.to_vec();
        hottest_first.iter().partition(|&&expert| {
            let left = &mut left[self.of[expert]];
            left.checked_sub(1).map(|rest| *left = rest).is_some()
        })
    }

    /// The standby cells that a round of swaps needs in a class with so many slots. A class without
    /// slots has one, for the day that it gets some.
    pub fn swap_cells(&self, class: usize, slots: usize) -> usize {
        let Class { cell, experts, .. } = self.all[class];
        let affordable = (SWAP_CELL_BYTES / self.len() / cell).max(1);
        let cells = self.swaps_per_round.min(affordable) * if self.resolves { 2 } else { 1 };
        cells.min(slots.max(1)).min(experts - slots)
    }

    /// The standby cells with which all of a token's newcomers find a slot.
    pub fn standby_cells(&self, class: usize, slots: usize) -> usize {
        let Class { experts, layers, .. } = self.all[class];
        let (slots_per_cell, per_layer) = if self.resolves { STANDBY_IN_STEPS } else { STANDBY };
        let share = (slots / slots_per_cell).min(layers * per_layer);
        match self.swap_cells(class, slots) {
            0 => 0,
            least => share.min(experts - slots).max(least),
        }
    }

    /// The experts for a new placement. The counts start from the profile, so that the first tokens
    /// do not undo its ranking: its hottest expert stands where one that is used on every fourth
    /// token would.
    pub fn members(&self, inventory: &Inventory, config: &Config) -> Result<Vec<Option<Member>>> {
        let most =
            config.profile.counts().map(|(_, count)| count).fold(f64::MIN_POSITIVE, f64::max);
        let scale = f64::from(config.swaps.half_life) / std::f64::consts::LN_2 / 4.0;
        let mut counts = vec![0.0; inventory.capacity()];
        for (id, count) in config.profile.counts() {
            counts[inventory.source().catalog().index_of(id)?] = (count / most * scale) as f32;
        }
        let catalog_layers = inventory.source().catalog().layers();
        let layer_sizes: BTreeMap<u32, usize> =
            catalog_layers.map(|it| (it[0].id.layer, it.len())).collect();
        let mut layers = BTreeMap::new();
        let member = |(expert, count): (usize, f32)| {
            (inventory.size(expert) > 0).then(|| {
                let next = layers.len();
                let layer = *layers.entry(inventory.layer(expert)).or_insert(next);
                let layer_size = layer_sizes[&inventory.layer(expert)];
                Member { class: self.of[expert], layer, layer_size, count }
            })
        };
        Ok(counts.into_iter().enumerate().map(member).collect())
    }
}

/// Room for this layer's misses and a prefetch of the next, or for one token's where experts are
/// very large.
fn default_ring_slots(inventory: &Inventory, slot_bytes: usize) -> usize {
    let per_layer = inventory.source().catalog().layers().map(<[_]>::len).max().unwrap_or(1);
    let one_token = WIDEST_ROUTE.min(per_layer.div_ceil(2).max(2));
    (RING_BYTES / slot_bytes).max(one_token).min(2 * per_layer)
}

/// A part is one tensor over a bank only if all of a layer's experts have it in the same place.
fn check_layers_are_uniform(inventory: &Inventory) -> Result<()> {
    let is_alike =
        |(a, b): (&Part, &Part)| (a.bytes, &a.dtype, &a.shape) == (b.bytes, &b.dtype, &b.shape);
    let mut first_of_layer = BTreeMap::new();
    for expert in inventory.ranking().iter().map(|&expert| inventory.expert(expert)) {
        let first = *first_of_layer.entry(expert.id.layer).or_insert(expert);
        if first.parts.len() != expert.parts.len()
            || !first.parts.iter().zip(&expert.parts).all(is_alike)
        {
            return Err(Error::Invalid(format!(
                "a bank needs equal experts, and the parts of {} differ from those of {}",
                expert.id, first.id
            )));
        }
    }
    Ok(())
}
