//! How long the ring is, and how banks share it.
//!
//! A miss must lie in its layer's bank, but a ring in every bank would take gigabytes of a model
//! with many sizes of expert. So banks share one ring wherever that takes half as much VRAM or less.

use super::layout::SlotLayout;
use crate::{Config, inventory::Inventory, store::placement::WIDEST_ROUTE};

/// By default the rings take about this much VRAM.
const RING_BYTES: usize = 128 << 20;
/// Default rings that cannot be shared are shortened until they take one part in so many of VRAM.
const VRAM_SHARE: u64 = 16;
/// An array with less than one part in so many of its slot's widest is not worth sharing.
const NARROW: usize = 8;

/// What banks could share.
#[derive(Clone, Copy)]
pub(in crate::store) enum Sharing {
    Nothing,
    /// The driver can map pages of this size at several addresses.
    Pages(usize),
    /// All banks fit one allocation.
    Allocation,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::store) enum RingKind {
    /// There are no banks, and one ring whose slots suit the largest expert.
    Plain,
    PerBank,
    /// Each ring slot is `units` runs of pages, which every bank maps behind a slot of its own.
    SharedPages {
        page: usize,
        unit: usize,
        units: usize,
    },
    /// The ring is at the front of the banks' one allocation. Each ring slot is two strides long, so
    /// that a whole slot of every bank lies inside it.
    SharedAllocation,
}

#[derive(Clone, Copy)]
pub(in crate::store) struct Rings {
    pub kind: RingKind,
    /// In each ring.
    pub slots: usize,
    /// The VRAM of one slot of every ring.
    pub slot_bytes: usize,
}

impl Rings {
    /// The rings for classes with these `layouts`, on a card that gives the store `vram`.
    pub fn new(
        layouts: &[&SlotLayout],
        sharing: Sharing,
        vram: u64,
        inventory: &Inventory,
        config: &Config,
    ) -> Self {
        let widest = layouts.iter().map(|layout| layout.bytes()).max().unwrap_or(0);
        let separate = (RingKind::PerBank, layouts.iter().map(|layout| layout.bytes()).sum());
        let shared = match sharing {
            Sharing::Pages(page) => shared_pages(layouts, page),
            Sharing::Allocation => (RingKind::SharedAllocation, 2 * widest),
            Sharing::Nothing => separate,
        };
        let (kind, slot_bytes) = match config.has_banks() {
            false => (RingKind::Plain, widest),
            true if 2 * shared.1 <= separate.1 => shared,
            true => separate,
        };

        // Room for this layer's misses and a prefetch of the next, or for one token's at least.
        let per_layer = inventory.source().catalog().layers().map(<[_]>::len).max().unwrap_or(1);
        let one_token = WIDEST_ROUTE.min(per_layer.div_ceil(2).max(2));
        let mut slots = (RING_BYTES / slot_bytes).max(one_token).min(2 * per_layer);
        if slot_bytes > 4 * widest && slots == one_token {
            let routed = inventory.source().model().and_then(|model| model.experts_per_token);
            let routed = routed.map_or(WIDEST_ROUTE / 2, |routed| routed as usize);
            slots = slots.min(routed.max((vram / VRAM_SHARE) as usize / slot_bytes).max(1));
        }
        let slots = config.ring_slots.map_or(slots, Into::into).min(inventory.ranking().len());
        Self { kind, slots, slot_bytes }
    }

    /// The numbers that the ring's slots have in a bank, and last that of the first cache slot.
    /// Slots on shared pages lie so far apart that no two have a page in common.
    pub fn slot_numbers(&self, layout: &SlotLayout) -> Vec<usize> {
        let RingKind::SharedPages { page, unit, .. } = self.kind else {
            return (0..=self.slots).collect();
        };
        let mut numbers = vec![0];
        for slot in 0..self.slots {
            let mut next = 0;
            for &stride in layout.strides.iter().filter(|&&stride| is_shared(layout, stride)) {
                let start = numbers[slot] * stride / page * page;
                let mapped = ((numbers[slot] + 1) * stride - start).next_multiple_of(unit);
                next = next.max((start + mapped).div_ceil(stride));
            }
            numbers.push(next);
        }
        numbers
    }
}

/// Whether the array with this `stride` has its ring slots on the shared pages.
pub(super) fn is_shared(layout: &SlotLayout, stride: usize) -> bool {
    layout.strides.iter().all(|&other| other / NARROW <= stride)
}

/// A ring on shared pages, and the VRAM of one slot.
fn shared_pages(layouts: &[&SlotLayout], page: usize) -> (RingKind, usize) {
    let widest = layouts.iter().flat_map(|layout| &layout.strides).copied().max().unwrap_or(0);
    let unit = (widest / NARROW).max(1).next_multiple_of(page);
    let (mut units, mut own_bytes) = (0, 0);
    for layout in layouts {
        let strides = layout.strides.iter();
        let (shared, own): (Vec<usize>, Vec<usize>) =
            strides.partition(|&&it| is_shared(layout, it));
        // A slot can begin anywhere in a page.
        units = units.max(shared.iter().map(|stride| (stride + page - 1).div_ceil(unit)).sum());
        own_bytes += own.iter().sum::<usize>();
    }
    (RingKind::SharedPages { page, unit, units }, units * unit + own_bytes)
}
