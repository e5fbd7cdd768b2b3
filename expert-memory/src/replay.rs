//! The loop that plays a trace on a group of stores.

use std::collections::BTreeSet;

use crate::{Error, ExpertId, StoreGroup, Trace};

/// A pass of more tokens than this is a batch, whose misses evict nothing.
const SMALL_BATCH: usize = 16;

/// A stand-in for an engine, which can play a [`Trace`].
///
/// A [`Rehearsal`](crate::Rehearsal) and `hostpin replay` share this loop, so the hits that the
/// first predicts are those that the second gets.
pub trait Replay {
    /// What the engine's own calls fail with.
    type Error: From<Error>;

    /// The stores that serve the trace.
    fn group(&self) -> &StoreGroup;

    /// Fetches the routed experts of one layer, which may be none.
    fn fetch_layer(&mut self, experts: &[ExpertId]) -> Result<(), Self::Error>;

    /// Waits for everything that was fetched, as an engine does to sample a token.
    fn wait(&self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Serves a pass of one token. An engine that resolves on the device overrides this.
    fn decode_token(&mut self, layers: &[&[ExpertId]]) -> Result<(), Self::Error> {
        self.fetch_pass(layers)
    }

    /// Fetches each of `layers` in turn, and ends the token.
    fn fetch_pass(&mut self, layers: &[&[ExpertId]]) -> Result<(), Self::Error> {
        for experts in layers {
            self.fetch_layer(experts)?;
            self.group().advance()?;
        }
        self.wait()?;
        Ok(self.group().end_token()?)
    }

    /// Serves every pass of `trace`, and after each gives its number of tokens to `on_pass`.
    ///
    /// A pass of several tokens fetches each of its experts once. Swaps land between passes, so
    /// the counts do not depend on timing.
    fn play(
        &mut self,
        trace: &Trace,
        mut on_pass: impl FnMut(&StoreGroup, usize),
    ) -> Result<(), Self::Error> {
        let mut tokens = trace.tokens();
        for token_count in trace.passes() {
            let layers = tokens.by_ref().take(token_count).flatten();
            if token_count == 1 {
                self.decode_token(&Vec::from_iter(layers))?;
            } else {
                if token_count > SMALL_BATCH {
                    self.group().begin_batch()?;
                }
                let distinct = Vec::from_iter(BTreeSet::from_iter(layers.flatten().copied()));
                self.fetch_pass(&Vec::from_iter(distinct.chunk_by(|a, b| a.layer == b.layer)))?;
            }
            self.group().settle()?;
            on_pass(self.group(), token_count);
        }
        Ok(())
    }
}
