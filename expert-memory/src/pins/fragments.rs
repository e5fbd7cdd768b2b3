//! Putting experts together from the pinned pages of their files.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use hostpin_hal::{HostBuffer, Registration, Scattered, os::MappedFile};

use crate::{
    Model, Result, Tally,
    inventory::{Inventory, Reading},
};

/// The mappings of a model's files, and the pinned chunks in them.
pub(super) struct FileChunks {
    pub by_address: BTreeMap<usize, Arc<Registration>>,
    pub files: BTreeMap<usize, MappedFile>,
}

/// Consecutive bytes of an expert's image that one copy sends.
pub(super) enum Fragment<'a> {
    /// Bytes of the file, at these addresses in a pinned chunk.
    InChunk(&'a Arc<Registration>, Range<usize>),
    /// A range of the expert's image that is [too short](Scattered::SHORT) to stay in the file,
    /// such as a bias or what a chunk's edge cuts off.
    Short(Range<usize>),
    Padding(usize),
}

impl Fragment<'_> {
    pub fn short_len(&self) -> usize {
        if let Self::Short(bytes) = self { bytes.len() } else { 0 }
    }
}

/// Builds the image of each of `experts`. `copies` is filled with `zeros` zero bytes, which serve
/// as all padding, and then with the short fragments.
pub(super) fn assemble(
    experts: &[(usize, Vec<Fragment>)],
    inventory: &Inventory,
    mut copies: HostBuffer,
    zeros: usize,
) -> Result<Vec<(usize, Arc<Scattered>)>> {
    copies[..zeros].fill(0);
    let mut at = zeros;
    for (expert, fragments) in experts {
        for fragment in fragments {
            let Fragment::Short(bytes) = fragment else { continue };
            inventory.read(
                *expert,
                bytes.start,
                &mut copies[at..][..bytes.len()],
                Reading::Load,
            )?;
            at += bytes.len();
        }
    }
    let (copies, mut at) = (Arc::new(copies), zeros);
    let image = |(expert, fragments): &(usize, Vec<Fragment>)| {
        let mut image = Scattered::default();
        for fragment in fragments {
            match fragment {
                Fragment::InChunk(chunk, addresses) => image.push(chunk, addresses.clone()),
                Fragment::Short(bytes) => image.push_buffer(&copies, at..at + bytes.len()),
                Fragment::Padding(len) => image.push_buffer(&copies, 0..*len),
            }?;
            at += fragment.short_len();
        }
        Ok((*expert, Arc::new(image)))
    };
    experts.iter().map(image).collect()
}

impl FileChunks {
    /// The fragments of `expert`, or `None` if some of its bytes are not pinned.
    pub fn fragments(
        &self,
        inventory: &Inventory,
        model: &Model,
        expert: usize,
    ) -> Option<Vec<Fragment<'_>>> {
        let (mut fragments, mut size) = (Vec::new(), 0);
        let ends = inventory.parts(expert).skip(1).map(|part| part.start);
        for ((file, mut left), end) in
            model.extents(expert).zip(ends.chain([inventory.size(expert)]))
        {
            while !left.is_empty() {
                let start = self.files[&file].address() + left.start;
                let (_, chunk) = self.by_address.range(..=start).next_back()?;
                let len = chunk.addresses().end.saturating_sub(start).min(left.len());
                fragments.push(match len {
                    0 => return None,
                    1..=Scattered::SHORT => Fragment::Short(size..size + len),
                    _ => Fragment::InChunk(chunk, start..start + len),
                });
                left.start += len;
                size += len;
            }
            if size < end {
                fragments.push(Fragment::Padding(end - size));
            }
            size = end;
        }
        Some(fragments)
    }

    /// The bytes of each chunk, and the number of `experts` that begin in the chunk.
    pub fn tallies(&self, model: &Model, experts: impl Iterator<Item = usize>) -> Vec<Tally> {
        let first_byte = |expert: usize| {
            let (file, bytes) = model.extents(expert).find(|(_, bytes)| !bytes.is_empty())?;
            Some(self.files[&file].address() + bytes.start)
        };
        let mut starts: Vec<usize> = experts.filter_map(first_byte).collect();
        starts.sort_unstable();
        let before = |address: usize| starts.partition_point(|&start| start < address);
        let tally = |Range { start, end }| Tally {
            experts: before(end) - before(start),
            bytes: (end - start) as u64,
        };
        self.by_address.values().map(|chunk| tally(chunk.addresses())).collect()
    }
}
