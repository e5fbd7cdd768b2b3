//! Putting experts together from the pinned pages of their files.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use hostpin_hal::{HostBuffer, Registration, Scattered, os::MappedFile};

use crate::{
    Model, Result, Tally,
    inventory::{Inventory, Reading},
};

pub(super) struct Chunks {
    pub by_address: BTreeMap<usize, Arc<Registration>>,
    pub files: BTreeMap<usize, MappedFile>,
}

pub(super) enum Piece<'a> {
    /// At these addresses.
    InChunk(&'a Arc<Registration>, Range<usize>),
    /// These bytes of the image, such as a bias or what a chunk's edge cuts off. They are
    /// [too short](Scattered::SHORT) to stay in the file.
    Short(Range<usize>),
    Padding(usize),
}

impl Piece<'_> {
    pub fn short_len(&self) -> usize {
        if let Self::Short(bytes) = self { bytes.len() } else { 0 }
    }
}

/// The images of `experts`. `copies` gets so many `zeros` for the padding, then the short pieces.
pub(super) fn assemble(
    experts: &[(usize, Vec<Piece>)],
    inventory: &Inventory,
    mut copies: HostBuffer,
    zeros: usize,
) -> Result<Vec<(usize, Arc<Scattered>)>> {
    copies[..zeros].fill(0);
    let mut at = zeros;
    for (expert, pieces) in experts {
        for piece in pieces {
            let Piece::Short(bytes) = piece else { continue };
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
    let image = |(expert, pieces): &(usize, Vec<Piece>)| {
        let mut image = Scattered::default();
        for piece in pieces {
            match piece {
                Piece::InChunk(chunk, addresses) => image.push(chunk, addresses.clone()),
                Piece::Short(bytes) => image.push_buffer(&copies, at..at + bytes.len()),
                Piece::Padding(len) => image.push_buffer(&copies, 0..*len),
            }?;
            at += piece.short_len();
        }
        Ok((*expert, Arc::new(image)))
    };
    experts.iter().map(image).collect()
}

impl Chunks {
    /// The expert's pieces, if all of it is pinned.
    pub fn pieces(
        &self,
        inventory: &Inventory,
        model: &Model,
        expert: usize,
    ) -> Option<Vec<Piece<'_>>> {
        let (mut pieces, mut size) = (Vec::new(), 0);
        let ends = inventory.parts(expert).skip(1).map(|part| part.start);
        for ((file, mut left), end) in
            model.extents(expert).zip(ends.chain([inventory.size(expert)]))
        {
            while !left.is_empty() {
                let start = self.files[&file].address() + left.start;
                let (_, chunk) = self.by_address.range(..=start).next_back()?;
                let len = chunk.addresses().end.saturating_sub(start).min(left.len());
                pieces.push(match len {
                    0 => return None,
                    1..=Scattered::SHORT => Piece::Short(size..size + len),
                    _ => Piece::InChunk(chunk, start..start + len),
                });
                (left.start, size) = (left.start + len, size + len);
            }
            pieces.extend((size < end).then(|| Piece::Padding(end - size)));
            size = end;
        }
        Some(pieces)
    }

    /// Each chunk, with the `experts` that begin in it.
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
