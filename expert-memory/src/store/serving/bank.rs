//! A layer's slots as strided tensors.

use std::{fmt, ops::Range, sync::Arc};

use crate::{
    Error, Part, Result,
    store::{Shared, memory::BankShape},
};

/// Where a layer's experts are on the device: its cached ones and its misses alike.
///
/// Part `p` of the expert in slot `s` starts at `address() + s * stride() + offset`, where `offset`
/// is the start of the `p`th of [`part_ranges`](Self::part_ranges). So each part is one tensor
/// `[slots, ...]`, and a fused kernel takes [`Lease::slots`](super::Lease::slots) for expert ids.
///
/// Read only the slots that a lease or a resolve names. The others hold other experts, of other
/// layers too, or have no memory behind them.
///
/// A bank keeps its store alive, and its figures hold for as long as it lives. Where the driver
/// [maps pages](Self::is_mapped), they never change.
#[derive(Clone)]
pub struct Bank {
    store: Arc<Shared>,
    shape: Arc<BankShape>,
    /// One of the layer's experts, which are all alike.
    expert: usize,
}

impl Bank {
    pub(in crate::store) fn new(store: &Arc<Shared>, layer: u32) -> Result<Self> {
        let expert = store.cache.inventory.any_of_layer(layer)?;
        if !store.cache.classes.are_banks() {
            return Err(Error::Invalid("the store was loaded without banks".into()));
        }
        let mut mover = store.mover.lock();
        mover.restore_rings(&store.cache)?;
        let shape = mover.vram.bank(store.cache.classes.of(expert));
        Ok(Self { store: store.clone(), shape, expert })
    }

    /// The device address of slot 0. Layers whose experts have one size may share it.
    pub fn address(&self) -> u64 {
        self.shape.address
    }

    /// The bytes from one slot to the next: a multiple of 256 and of
    /// [`Config::stride_multiple`](crate::Config::stride_multiple).
    pub fn stride(&self) -> usize {
        self.shape.stride
    }

    /// One more than the highest slot number that a lease or a resolve can give.
    pub fn slots(&self) -> usize {
        self.shape.slots
    }

    /// Whether the bank changes size in place. If not, [`Store::resize`](crate::Store::resize)
    /// moves it, and leaves it as it is while this handle lives.
    pub fn is_mapped(&self) -> bool {
        self.shape.is_mapped
    }

    /// The types and shapes of an expert's parts.
    pub fn parts(&self) -> &[Part] {
        &self.store.cache.inventory.expert(self.expert).parts
    }

    /// Where each part lies in a slot.
    pub fn part_ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.store.cache.inventory.parts(self.expert)
    }
}

impl Drop for Bank {
    fn drop(&mut self) {
        self.store.leak_if_forked();
    }
}

impl fmt::Debug for Bank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BankShape { address, stride, slots, .. } = *self.shape;
        let mut bank = f.debug_struct("Bank");
        bank.field("address", &format_args!("{address:#x}")).field("stride", &stride);
        bank.field("slots", &slots).finish_non_exhaustive()
    }
}
