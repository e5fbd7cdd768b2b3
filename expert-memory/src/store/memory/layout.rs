//! Where the bytes of an expert lie in a slot.

use std::{collections::BTreeMap, ops::Range};

use crate::{
    BankLayout, Config, Error, Result,
    inventory::{Inventory, PART_ALIGNMENT},
    model::gguf,
};

/// A padded stride is a multiple of this, which the kernel copies fastest.
const VECTOR: usize = 16;

/// The arrays of a slot. An expert's *image* is its bytes as RAM holds them.
#[derive(Clone, PartialEq, Eq)]
pub(in crate::store) struct SlotLayout {
    /// By array.
    pub strides: Vec<usize>,
    /// By part. Empty if the slot is one array that holds the image as it is.
    pub parts: Vec<PartPlace>,
}

#[derive(Clone, PartialEq, Eq)]
pub(in crate::store) struct PartPlace {
    pub array: usize,
    /// From the start of the slot in that array.
    pub offset: usize,
    /// The bytes of the image that lie there: the part, and as much of its padding as fits.
    pub image: Range<usize>,
}

/// One part of a layer's experts, over all slots of its [`Bank`](crate::Bank), or over all
/// experts of a [whole layer](crate::LayerStream).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BankPart {
    /// The device address of the part in slot 0.
    pub address: u64,
    /// The bytes from one slot to the next.
    pub stride: usize,
    /// The part's length in each slot.
    pub bytes: usize,
}

impl SlotLayout {
    /// One array, for images of up to `size` bytes.
    pub fn whole(size: usize, config: &Config) -> Self {
        let stride = size.next_multiple_of(lcm(PART_ALIGNMENT, config.stride_multiple));
        Self { strides: vec![stride], parts: Vec::new() }
    }

    /// The arrays that [`Config::bank_layout`] asks for, for experts like this one.
    pub fn by_part(inventory: &Inventory, expert: usize, config: &Config) -> Result<Self> {
        let (id, parts) = (inventory.expert(expert).id, &inventory.expert(expert).parts);
        let numbers = match &config.bank_layout {
            BankLayout::Grouped(numbers) => numbers.clone(),
            _ => (0..parts.len() as u32).collect(),
        };
        if numbers.len() != parts.len() {
            let (given, parts) = (numbers.len(), parts.len());
            let cause =
                format!("the bank layout has arrays for {given} parts, and {id} has {parts}");
            return Err(Error::Invalid(cause));
        }
        let mut arrays = BTreeMap::<u32, Vec<usize>>::new();
        for (part, number) in numbers.into_iter().enumerate() {
            arrays.entry(number).or_default().push(part);
        }

        let place = |image| PartPlace { array: 0, offset: 0, image };
        let mut places = Vec::from_iter(inventory.padded_parts(expert).map(place));
        let mut strides = Vec::new();
        for members in arrays.into_values() {
            let (mut used, mut multiple) = (0, config.stride_multiple);
            for &part in &members {
                (places[part].array, places[part].offset) = (strides.len(), used);
                used += places[part].image.len();
                multiple = lcm(multiple, gguf::block_bytes(&parts[part].dtype).unwrap_or(1));
            }
            if let [part] = members[..] {
                used = parts[part].bytes + config.tail_padding;
                multiple = lcm(multiple, if config.tail_padding > 0 { VECTOR } else { 1 });
                let image = &mut places[part].image;
                image.end = image.end.min(image.start + used.next_multiple_of(multiple));
            } else {
                multiple = lcm(multiple, PART_ALIGNMENT);
            }
            strides.push(used.max(1).next_multiple_of(multiple));
        }
        Ok(Self { strides, parts: places })
    }

    /// Where each part of `expert` lies, whatever the arrays.
    pub fn places(&self, inventory: &Inventory, expert: usize) -> Vec<PartPlace> {
        if !self.parts.is_empty() {
            return self.parts.clone();
        }
        let as_in_image = |image: Range<usize>| PartPlace { array: 0, offset: image.start, image };
        inventory.padded_parts(expert).map(as_in_image).collect()
    }

    /// The VRAM of one slot.
    pub fn bytes(&self) -> usize {
        self.strides.iter().sum()
    }

    /// Zeroes the padding of a new cell that no slot has, and so no write-back ever writes.
    pub fn clear_gaps(&self, cell: &mut [u8]) {
        let starts = self.parts.iter().skip(1).map(|part| part.image.start);
        for (part, next) in self.parts.iter().zip(starts.chain([cell.len()])) {
            cell[part.image.end..next].fill(0);
        }
    }
}

fn lcm(a: usize, b: usize) -> usize {
    let (mut gcd, mut rest) = (a, b);
    while rest != 0 {
        (gcd, rest) = (rest, gcd % rest);
    }
    a / gcd * b
}
