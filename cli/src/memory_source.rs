//! Experts that need no file.

use std::{io, sync::Arc};

use anyhow::Result;
use expert_memory::{Catalog, Expert, ExpertId, ExpertSource, Part};

/// Experts of one part each. A layer is given as the bytes of each of its experts.
pub struct MemorySource {
    catalog: Catalog,
    writes: bool,
}

impl MemorySource {
    /// Reading leaves memory untouched, so on the simulator any size loads without taking RAM.
    pub fn blank(layers: &[usize], per_layer: usize) -> Result<Arc<Self>> {
        Self::new(layers, per_layer, false)
    }

    /// Reading writes bytes other than zero, which no page or link can skip.
    pub fn filled(layers: &[usize], per_layer: usize) -> Result<Arc<Self>> {
        Self::new(layers, per_layer, true)
    }

    fn new(layers: &[usize], per_layer: usize, writes: bool) -> Result<Arc<Self>> {
        let expert = |index| {
            let id = ExpertId::new((index / per_layer) as u32, (index % per_layer) as u32);
            Expert::new(id, vec![Part::new("weights", layers[index / per_layer])])
        };
        let catalog = Catalog::new((0..layers.len() * per_layer).map(expert).collect())?;
        Ok(Arc::new(Self { catalog, writes }))
    }
}

impl ExpertSource for MemorySource {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn read(&self, id: ExpertId, _part: usize, _offset: usize, into: &mut [u8]) -> io::Result<()> {
        if self.writes {
            into.fill(1 + (id.expert % 255) as u8);
        }
        Ok(())
    }
}
