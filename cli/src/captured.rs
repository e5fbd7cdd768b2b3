//! A trace's tokens through `resolve`, each as one launch of one graph where the backend has graphs.

use std::sync::Arc;

use anyhow::Result;
use expert_memory::{ExpertId, ExpertSource, IdWidth, Store, Trace};
use hostpin_decoder::{Decoder, Options, Sums};
use hostpin_hal::Queue;

/// Decodes one device's layers.
pub struct Captured {
    decoder: Decoder,
    /// The store's layers, in order.
    layers: Vec<u32>,
    /// The source that every resolved expert is compared with, if the replay verifies.
    checked: Option<Arc<dyn ExpertSource>>,
}

impl Captured {
    /// A layer with more ids than `ring_slots` is resolved in several calls.
    pub fn new(
        store: &Store,
        layers: Vec<u32>,
        stream: &Queue,
        trace: &Trace,
        ring_slots: usize,
        checked: Option<Arc<dyn ExpertSource>>,
    ) -> Result<Self> {
        let checked = checked.filter(|_| store.can_capture());
        let widest_layer = trace.tokens().flatten().map(<[_]>::len).max();
        let options = Options {
            layers: layers.clone(),
            ids_per_layer: widest_layer.unwrap_or(0).max(1),
            ids_per_call: ring_slots,
            id_width: IdWidth::Bits32,
            sums: if checked.is_some() { Sums::ByKernel } else { Sums::Skipped },
        };
        let mut decoder = Decoder::new(store, stream, options)?;
        decoder.capture()?;
        Ok(Self { decoder, layers, checked })
    }

    pub fn is_graph(&self) -> bool {
        self.decoder.is_graph()
    }

    /// Runs a step over those of a token's `layers` that are this store's.
    pub fn decode(&mut self, layers: &[&[ExpertId]]) -> Result<()> {
        let mut ids = vec![Vec::new(); self.layers.len()];
        for experts in layers.iter().filter(|experts| !experts.is_empty()) {
            if let Ok(position) = self.layers.binary_search(&experts[0].layer) {
                ids[position].extend(experts.iter().map(|id| i64::from(id.expert)));
            }
        }
        self.decoder.start_step(&ids)?.finish()?;
        if let Some(source) = &self.checked {
            for lookup in self.decoder.lookups()? {
                self.decoder.check(&lookup, &**source)?;
            }
        }
        Ok(())
    }
}
