//! Where a bank's experts lie, and the sum that each must have.

use std::io;

use expert_memory::{Bank, BankPart, ExpertId, ExpertSource};
use hostpin_hal::kernel;

/// The kernel that sums is fastest with whole reads of this many bytes.
const READ_BYTES: usize = 16;

/// One array on the device, with an entry for each slot. A layer's experts lie in one or more.
#[derive(Clone, Copy, Debug)]
pub struct SlotArray {
    /// The device address of slot 0.
    pub address: u64,
    /// The bytes from one slot to the next.
    pub stride: usize,
    /// The bytes of each slot that are summed.
    pub bytes: usize,
}

/// The arrays that hold `bank`'s experts: the whole slots if all parts share one array, and otherwise
/// each part alone. The padding between parts is zeros, which add nothing to a sum.
pub fn slot_arrays(bank: &Bank) -> Vec<SlotArray> {
    if is_one_array(bank) {
        let end = bank.part_ranges().last().map_or(0, |part| part.end);
        let bytes = end.next_multiple_of(READ_BYTES).min(bank.stride());
        return vec![SlotArray { address: bank.address(), stride: bank.stride(), bytes }];
    }
    let array = |BankPart { address, stride, bytes, .. }| SlotArray { address, stride, bytes };
    bank.part_views().map(array).collect()
}

/// The sum, over all of [`slot_arrays`], of a slot that holds the expert `id` of `source`.
pub(crate) fn expected_sum(
    bank: &Bank,
    source: &dyn ExpertSource,
    id: ExpertId,
) -> io::Result<u32> {
    let mut sum = 0_u32;
    for (part, range) in bank.part_ranges().enumerate() {
        let mut bytes = vec![0; range.len()];
        source.read(id, part, 0, &mut bytes)?;
        let offset = if is_one_array(bank) { range.start } else { 0 };
        sum = sum.wrapping_add(kernel::digest(&bytes, offset));
    }
    Ok(sum)
}

fn is_one_array(bank: &Bank) -> bool {
    let mut parts = bank.part_views().zip(bank.part_ranges());
    parts.all(|(part, range)| part.address == bank.address() + range.start as u64)
}
