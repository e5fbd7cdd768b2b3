//! Room for whole layers: how much a layer buffer takes, and where in the cache that is.
//!
//! A layer buffer has one *region* for each array of a bank. Every layer uses them, its longest array
//! in the longest region.

use std::{cmp::Reverse, ops::Range};

use super::Classes;
use crate::inventory::PART_ALIGNMENT;

/// The arrays of a class, longest first.
pub(in crate::store) fn by_length(classes: &Classes, class: usize) -> Vec<usize> {
    let strides = &classes.layout(class).strides;
    let mut arrays = Vec::from_iter(0..strides.len());
    arrays.sort_by_key(|&array| Reverse(strides[array]));
    arrays
}

/// The lengths of a buffer's regions, longest first.
pub(in crate::store) fn lengths(classes: &Classes) -> Vec<u64> {
    let mut lengths = Vec::new();
    for class in 0..classes.len() {
        let arrays = by_length(classes, class);
        lengths.resize(lengths.len().max(arrays.len()), 0);
        for (length, array) in lengths.iter_mut().zip(arrays) {
            let bytes = classes.longest_layer(class) * classes.layout(class).strides[array];
            *length = (bytes.next_multiple_of(PART_ALIGNMENT) as u64).max(*length);
        }
    }
    lengths
}

/// By class: the slots to lend from a cache of `budget`. They make two buffers if those take at most
/// half of the cache, or else one if that fits.
pub(in crate::store) fn lendable_slots(classes: &Classes, budget: u64) -> Vec<usize> {
    let lengths = lengths(classes);
    let mut lendable = vec![0; classes.len()];
    for most in [budget, budget / 2] {
        let with_buffer_in = |class: usize| {
            let mut slots = lendable.clone();
            slots[class] += slots_for(classes, class, &lengths);
            (slots[class] <= classes.max_slots(class)).then_some(slots)
        };
        let least =
            (0..classes.len()).filter_map(with_buffer_in).min_by_key(|it| classes.bytes(it));
        match least.filter(|slots| classes.bytes(slots) <= most) {
            Some(slots) => lendable = slots,
            None => break,
        }
    }
    lendable
}

/// How many neighbouring slots of a class have room for regions of these `lengths`.
fn slots_for(classes: &Classes, class: usize, lengths: &[u64]) -> usize {
    let strides = &classes.layout(class).strides;
    let mut taken = vec![0; strides.len()];
    // If the class has too few arrays, its longest takes the other regions too.
    let arrays = by_length(classes, class);
    for (rank, &length) in lengths.iter().enumerate() {
        taken[*arrays.get(rank).unwrap_or(&arrays[0])] += length as usize;
    }
    // The first slot of an array may start anywhere.
    let slots = |(taken, stride): (usize, &usize)| {
        let skipped = if stride.is_multiple_of(PART_ALIGNMENT) { 0 } else { PART_ALIGNMENT };
        (taken + skipped).div_ceil(*stride)
    };
    taken.into_iter().zip(strides).map(slots).max().unwrap_or(0)
}

/// The addresses of the regions of so many `buffers` in `free`, if all fit.
pub(in crate::store) fn place(
    lengths: &[u64],
    buffers: usize,
    free: &[Range<u64>],
) -> Option<Vec<Vec<u64>>> {
    let aligned = |it: &Range<u64>| it.start.next_multiple_of(PART_ALIGNMENT as u64)..it.end;
    let mut free = Vec::from_iter(free.iter().map(aligned));
    free.sort_by_key(|range| Reverse(range.end.saturating_sub(range.start)));
    let mut addresses = vec![Vec::new(); buffers];
    for &length in lengths {
        for buffer in &mut addresses {
            let range = free.iter_mut().find(|range| range.start + length <= range.end)?;
            buffer.push(range.start);
            range.start += length;
        }
    }
    Some(addresses)
}
