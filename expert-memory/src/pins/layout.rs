//! Laying experts out so that every cut the ladder can make falls on a page boundary.
//!
//! Registering learns its cuts only after the bytes are placed, and two chunks must never share a
//! page. So experts are grouped into blocks of whole pages, and the ladder works in blocks. A
//! block is one expert, unless experts are so small that this would waste memory.

use std::ops::Range;

use hostpin_hal::HostBuffer;

use crate::Result;

/// A block may end once it has this many bytes of experts for each byte of padding.
const BYTES_PER_PADDING_BYTE: usize = 256;

pub(super) struct Layout {
    /// Each block's length.
    lens: Vec<usize>,
    /// Each block's first expert, and then the number of experts.
    firsts: Vec<usize>,
    /// Each expert's place in the whole image.
    places: Vec<Range<usize>>,
}

impl Layout {
    /// Lays out as long a prefix of the experts as fits in `budget`.
    pub fn new(sizes: &[usize], page: usize, min_chunk: usize, budget: u64) -> Self {
        let mut blocks = Self { lens: Vec::new(), firsts: vec![0], places: Vec::new() };
        let fits = |end: usize| end.next_multiple_of(page) as u64 <= budget;
        let (mut start, mut end) = (0, 0);
        for (position, &size) in sizes.iter().enumerate() {
            if !fits(end + size) {
                break;
            }
            blocks.places.push(end..end + size);
            end += size;
            let padded = end.next_multiple_of(page);
            let cheap = (padded - end) * BYTES_PER_PADDING_BYTE <= end - start;
            let next_joins = sizes.get(position + 1).is_some_and(|next| {
                fits(end + next) && (end + next).next_multiple_of(page) - start <= min_chunk
            });
            if cheap || !next_joins {
                blocks.lens.push(padded - start);
                blocks.firsts.push(position + 1);
                (start, end) = (padded, padded);
            }
        }
        blocks
    }

    pub fn lens(&self) -> &[usize] {
        &self.lens
    }

    pub fn bytes(&self, blocks: Range<usize>) -> usize {
        self.lens[blocks].iter().sum()
    }

    /// The positions of the experts in `blocks`.
    pub fn experts(&self, blocks: Range<usize>) -> Range<usize> {
        self.firsts[blocks.start]..self.firsts[blocks.end]
    }

    pub fn place(&self, position: usize) -> Range<usize> {
        self.places[position].clone()
    }

    /// Cuts consecutive `buffers`, each of whole blocks, into one cell for each expert in them.
    pub fn cut(&self, buffers: impl IntoIterator<Item = HostBuffer>) -> Result<Vec<HostBuffer>> {
        let (mut cells, mut places, mut end) = (Vec::new(), self.places.iter().peekable(), 0);
        for mut buffer in buffers {
            end += buffer.len();
            while let Some(place) = places.next_if(|place| place.end <= end) {
                let padding = buffer.len() - (end - place.start);
                buffer.split_front(padding)?;
                cells.push(buffer.split_front(place.len())?);
            }
        }
        Ok(cells)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 4096;

    #[test]
    fn padding_stays_under_half_a_percent_for_experts_of_any_size() {
        for size in [256, 4352, 70_144, 884_736, 1_177_600, 18_800_128] {
            let sizes = vec![size; (1 << 28) / size];
            let blocks = Layout::new(&sizes, PAGE, 32 << 20, u64::MAX);
            let (held, wanted) = (blocks.lens.iter().sum::<usize>(), sizes.iter().sum::<usize>());
            assert!(held >= wanted && (held - wanted) * 200 < wanted, "{size}");
            assert!(blocks.lens.iter().all(|len| len.is_multiple_of(PAGE)));
        }
    }

    #[test]
    fn a_block_of_several_experts_fits_the_smallest_chunk() {
        let blocks = Layout::new(&[2304, 2304, 2304, 2304, 9000], PAGE, 2 * PAGE, u64::MAX);
        assert_eq!(blocks.lens, [2 * PAGE, PAGE, 3 * PAGE]);
        assert_eq!(blocks.firsts, [0, 3, 4, 5]);
    }

    #[test]
    fn the_budget_counts_padding() {
        let blocks = Layout::new(&[2304; 9], PAGE, 32 << 20, 3 * PAGE as u64 - 1);
        assert_eq!((blocks.lens, blocks.places.len()), (vec![2 * PAGE], 3));
    }
}
