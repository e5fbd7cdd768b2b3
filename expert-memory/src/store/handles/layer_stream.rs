//! Whole layers, one after another.

use std::{fmt, mem, sync::Arc};

use hostpin_hal::Timeline;

use crate::{
    BankPart, LayerRequest, Result,
    store::{layers::LayerBuffers, shared::Shared},
};

/// Brings one layer's experts after another to the device, in their own order, for a prompt or a
/// large batch. Each part is then an ordinary tensor `[experts, ...]`, and the routing need not be
/// known. Where the store holds only some of a layer's experts, they lie in the order of their ids.
///
/// Its buffers are a loan from the cache, so keep it for all batches of a prompt and drop it before
/// decoding. Those slots then go to the hottest experts. It keeps its store alive.
///
/// If the cache shrank for a stream that is dropped during a step or a capture, the cache grows back
/// at the end of a later token.
pub struct LayerStream {
    /// Missing only while the stream is dropped.
    buffers: Option<LayerBuffers>,
    store: Arc<Shared>,
    timeline: Arc<dyn Timeline>,
}

const PRESENT: &str = "a stream has its buffers until it is dropped";

impl LayerStream {
    pub(in crate::store) fn new(store: &Arc<Shared>, timeline: &Arc<dyn Timeline>) -> Result<Self> {
        timeline.check_not_capturing()?;
        let buffers = Some(LayerBuffers::new(&store.cache, timeline)?);
        Ok(Self { buffers, store: store.clone(), timeline: timeline.clone() })
    }

    /// Whether VRAM has room for all parts of a layer at once. If not, ask for [one
    /// part](LayerRequest::part) at a time. That saves VRAM only if a bank has several arrays.
    pub fn holds_whole_layers(&self) -> bool {
        self.buffers.as_ref().expect(PRESENT).holds_whole_layers(&self.store.cache.engine)
    }

    /// Makes the timeline wait for `request`, and returns where each part that it names lies. They
    /// stay there for the work that is enqueued before the next call. A load counts no use. Cached
    /// experts are copied within the device, and only the others cross the link.
    ///
    /// The copies overlap the work on the layer before, if the host is ahead of the device. The host
    /// waits only as it does in a [fetch](crate::Store::fetch).
    pub fn load(&mut self, request: &LayerRequest) -> Result<Vec<BankPart>> {
        self.store.checked(|cache| {
            self.timeline.check_not_capturing()?;
            self.buffers.as_mut().expect(PRESENT).load(cache, request, &self.timeline)
        })
    }

    /// Starts the copies of the next [`load`](Self::load), for an engine whose host waits for each
    /// layer. With room for only one buffer it does nothing.
    pub fn prefetch(&mut self, request: &LayerRequest) -> Result<()> {
        self.store.checked(|cache| self.buffers.as_mut().expect(PRESENT).prefetch(cache, request))
    }
}

impl Drop for LayerStream {
    fn drop(&mut self) {
        let buffers = self.buffers.take().expect(PRESENT);
        if self.store.leak_if_forked() {
            return mem::forget(buffers);
        }
        if let Err(error) = buffers.give_back(&self.store.cache, &self.timeline) {
            tracing::warn!("The cache did not get its VRAM back after a prompt: {error}.");
        }
    }
}

impl fmt::Debug for LayerStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LayerStream").finish_non_exhaustive()
    }
}
