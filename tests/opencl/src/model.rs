//! Random experts, one of which can be made unreadable.

use std::io;

use anyhow::Result;
use expert_memory::{Catalog, Expert, ExpertId, ExpertSource, Part};
use parking_lot::Mutex;

/// A layer's experts, and the bytes of each.
pub type Layer = (u32, usize);

pub struct Model {
    catalog: Catalog,
    /// By layer and expert.
    bytes: Vec<Vec<Vec<u8>>>,
    pub unreadable: Mutex<Option<ExpertId>>,
}

impl Model {
    pub fn new(layers: &[Layer]) -> Result<Self> {
        let (mut rng, mut experts, mut bytes) = (fastrand::Rng::with_seed(1), vec![], vec![]);
        for (layer, &(count, size)) in (0..).zip(layers) {
            let expert = |id| Expert::new(ExpertId::new(layer, id), vec![Part::new("w", size)]);
            experts.extend((0..count).map(expert));
            let mut contents = vec![vec![0; size]; count as usize];
            for expert in &mut contents {
                rng.fill(expert);
            }
            bytes.push(contents);
        }
        Ok(Self { catalog: Catalog::new(experts)?, bytes, unreadable: Mutex::default() })
    }
}

impl ExpertSource for Model {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn read(&self, id: ExpertId, _: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        if *self.unreadable.lock() == Some(id) {
            return Err(io::Error::other("injected"));
        }
        let bytes = &self.bytes[id.layer as usize][id.expert as usize];
        into.copy_from_slice(&bytes[offset..][..into.len()]);
        Ok(())
    }
}
