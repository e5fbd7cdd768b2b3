//! A layer's slots as strided tensors.

use std::{fmt, ops::Range, sync::Arc};

use crate::{
    Error, Part, Result,
    store::{
        memory::{BankPart, BankShape, PartPlace, SlotLayout},
        shared::Shared,
        transfer::Engine,
    },
};

/// Where a layer's experts are on the device: its cached ones and its misses alike.
///
/// Each part is one strided tensor `[slots, ...]`, which [`part_views`](Self::part_views) describes,
/// so a fused kernel takes [`Lease::slots`](super::Lease::slots) for expert ids.
/// [`Config::bank_layout`](crate::Config::bank_layout) says which parts share an array.
///
/// Every slot can be read, but only those that a lease or a resolve names hold the layer's experts.
/// In a [mapped](Self::is_mapped) bank, a slot without an expert may be missing during a resize. It
/// may also be missing if a warning says that the driver refused to map it.
///
/// A bank keeps its store alive, and its figures hold for as long as it lives. Where the driver
/// [maps pages](Self::is_mapped), they never change.
///
/// A layer's experts must have equal parts, or the load fails. Layers whose experts have about one
/// size share a bank, but no array is longer than the driver's largest allocation.
///
/// Banks share one ring where that halves its cost. Sharing needs mapped pages, or else the default
/// layout and a driver that allows one allocation for all banks. Otherwise each bank has a short
/// ring of its own.
#[derive(Clone)]
pub struct Bank {
    store: Arc<Shared>,
    shape: Arc<BankShape>,
    /// One of the layer's experts, which are all alike.
    expert: usize,
}

impl Bank {
    pub(in crate::store) fn new(store: &Arc<Shared>, layer: u32) -> Result<Self> {
        let Engine { inventory, classes, .. } = &*store.cache.engine;
        let expert = inventory.any_of_layer(layer)?;
        if !classes.are_banks() {
            return Err(Error::Invalid("the store was loaded without banks".into()));
        }
        let shape = store.cache.lock_upkeep().bank(classes.of(expert))?;
        Ok(Self { store: store.clone(), shape, expert })
    }

    /// Where each part lies, in the order of [`parts`](Self::parts).
    pub fn part_views(&self) -> impl ExactSizeIterator<Item = BankPart> {
        self.places().map(|(place, part)| BankPart {
            address: self.shape.addresses[place.array] + place.offset as u64,
            stride: self.layout().strides[place.array],
            bytes: part.bytes,
        })
    }

    /// The device address of slot 0 in the first array, which by default is the only one. Layers
    /// whose experts are alike may share it.
    pub fn address(&self) -> u64 {
        self.shape.addresses[0]
    }

    /// The bytes from one slot of that array to the next.
    pub fn stride(&self) -> usize {
        self.layout().strides[0]
    }

    /// One more than the highest slot number that a lease or a resolve can give.
    pub fn slots(&self) -> usize {
        self.shape.slots
    }

    /// Whether the bank changes size in place. If not, [`Store::resize`](crate::Store::resize)
    /// moves it, and leaves it as it is while this handle lives. The handle also holds the banks
    /// that share this bank's ring. A move changes the address and the number of slots, so ask for
    /// the bank again.
    pub fn is_mapped(&self) -> bool {
        self.shape.is_mapped
    }

    /// The types and shapes of an expert's parts.
    pub fn parts(&self) -> &[Part] {
        &self.store.cache.engine.inventory.expert(self.expert).parts
    }

    /// Where each part lies in a slot of its array.
    pub fn part_ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.places().map(|(place, part)| place.offset..place.offset + part.bytes)
    }

    fn places(&self) -> impl ExactSizeIterator<Item = (PartPlace, &Part)> {
        let places = self.layout().places(&self.store.cache.engine.inventory, self.expert);
        places.into_iter().zip(self.parts())
    }

    fn layout(&self) -> &SlotLayout {
        let classes = &self.store.cache.engine.classes;
        classes.layout(classes.of(self.expert))
    }
}

impl Drop for Bank {
    fn drop(&mut self) {
        self.store.leak_if_forked();
    }
}

impl fmt::Debug for Bank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bank = f.debug_struct("Bank");
        bank.field("address", &format_args!("{:#x}", self.address()))
            .field("stride", &self.stride());
        bank.field("slots", &self.slots()).finish_non_exhaustive()
    }
}
