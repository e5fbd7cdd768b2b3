//! Weights that are computed, so that the examples need no file.

use std::io;

use expert_memory::{Catalog, Expert, ExpertId, ExpertSource, Part};

const LAYERS: u32 = 8;
const EXPERTS: u32 = 32;
pub const WORDS: u32 = 1 << 18;

pub struct Weights(Catalog);

impl Weights {
    pub fn new() -> expert_memory::Result<Self> {
        let expert = |id| Expert::new(id, vec![Part::new("weights", WORDS as usize * 4)]);
        let ids = (0..LAYERS * EXPERTS).map(|n| ExpertId::new(n / EXPERTS, n % EXPERTS));
        Catalog::new(ids.map(expert).collect()).map(Self)
    }

    fn word(id: ExpertId, index: u32) -> u32 {
        let position = (id.layer * EXPERTS + id.expert) * WORDS + index;
        position.wrapping_mul(0x9E37_79B9).rotate_left(13).wrapping_mul(0x85EB_CA6B)
    }

    /// What `digest.ptx` and `digest_slots.ptx` compute.
    pub fn digest(id: ExpertId) -> u32 {
        (0..WORDS).map(|i| Self::word(id, i).wrapping_mul(2 * i + 1)).fold(0, u32::wrapping_add)
    }
}

impl ExpertSource for Weights {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn read(&self, id: ExpertId, _part: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        for (at, byte) in (offset..).zip(into) {
            *byte = Self::word(id, at as u32 / 4).to_le_bytes()[at % 4];
        }
        Ok(())
    }
}
