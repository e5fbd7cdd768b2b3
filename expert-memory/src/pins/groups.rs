//! Which of an engine's blocks have to be pinned together, and which may be.

use std::ops::Range;

use hostpin_hal::Access;

/// Blocks whose footprints overlap. Pinning one of them alone would pin a part of another.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct OverlapGroup {
    pub addresses: Range<usize>,
    pub access: Access,
    /// Positions in the engine's list, in order.
    pub blocks: Vec<usize>,
}

impl OverlapGroup {
    /// Whether `next` starts where this group ends, and can share a chunk with it.
    pub fn is_followed_by(&self, next: &Self) -> bool {
        self.addresses.end == next.addresses.start && self.access == next.access
    }
}

/// Groups blocks by their footprints. Each group ranks as its hottest block does.
pub(super) fn group(
    footprints: impl IntoIterator<Item = (Range<usize>, Access)>,
) -> Vec<OverlapGroup> {
    let mut blocks: Vec<_> = footprints.into_iter().enumerate().collect();
    blocks.sort_by_key(|(_, (addresses, _))| addresses.start);
    let mut groups: Vec<OverlapGroup> = Vec::new();
    for (position, (addresses, access)) in blocks {
        match groups.last_mut() {
            Some(last) if addresses.start < last.addresses.end => {
                last.addresses.end = last.addresses.end.max(addresses.end);
                last.blocks.push(position);
                if access == Access::ReadWrite {
                    last.access = access;
                }
            }
            _ => groups.push(OverlapGroup { addresses, access, blocks: vec![position] }),
        }
    }
    for group in &mut groups {
        group.blocks.sort_unstable();
    }
    groups.sort_by_key(|group| group.blocks[0]);
    groups
}

#[cfg(test)]
mod tests {
    use Access::*;

    use super::*;

    #[test]
    fn blocks_that_overlap_are_one_group_with_the_rank_of_the_hottest() {
        let groups = group([
            (50..60, ReadOnly),
            (20..30, ReadOnly),
            (30..40, ReadOnly),
            (0..25, ReadWrite),
            (5..10, ReadOnly),
        ]);
        let expected = [
            OverlapGroup { addresses: 50..60, access: ReadOnly, blocks: vec![0] },
            OverlapGroup { addresses: 0..30, access: ReadWrite, blocks: vec![1, 3, 4] },
            OverlapGroup { addresses: 30..40, access: ReadOnly, blocks: vec![2] },
        ];
        assert_eq!(groups, expected);
        assert!(!groups[1].is_followed_by(&groups[2]), "their access differs");
    }
}
