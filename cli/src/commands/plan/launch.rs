//! What `hostpin run` makes of a GGUF model on the planned devices.

use std::{num::NonZeroUsize, sync::Arc};

use anyhow::Result;
use expert_memory::{Config, Outline, ggml};
use hostpin_hal::{Backend, DeviceKind};

use super::{room::Room, weights::Weights};
use crate::commands::run::settings::{self, Card, Context, Flag};

#[derive(Clone, Copy, PartialEq)]
pub enum Launch {
    /// The plug-in's store serves the experts.
    Store { is_elastic: bool },
    /// The whole model fits the cards.
    Whole,
    /// The cache would be too small, so the plug-in only pins the experts.
    Pins,
    /// The device cannot run the store, or lacks room. llama.cpp places the tensors by itself.
    NoStore,
}

impl Launch {
    /// Also adds to `room` what the batches of that launch take.
    pub fn choose(
        outline: &Outline,
        devices: &[Arc<dyn Backend>],
        is_intel: bool,
        config: &Config,
        room: &mut Room,
    ) -> Result<Self> {
        if is_intel || devices.iter().any(|it| it.info().kind != DeviceKind::Discrete) {
            return Ok(Self::NoStore);
        }
        let mut card = Card { free_bytes: 0, is_elastic: true };
        for device in devices {
            card.free_bytes += device.free_vram()?.usable_bytes();
            card.is_elastic &= ggml::is_elastic(&**device);
        }
        let context = Context {
            tokens: Some(room.context.into()),
            settings: room.settings(),
            largest_batch: None,
            is_in_ram: false,
        };
        let flags = match settings::best(card, Some(outline), &context) {
            Ok(flags) => flags,
            Err(settings::FITS_WHOLE) => {
                let moved = Weights::of(outline).overridden_bytes;
                room.other_weights_bytes += moved;
                room.ram_weights_bytes -= moved;
                return Ok(Self::Whole);
            }
            Err(_) => return Ok(Self::NoStore),
        };
        let batch = flags.iter().find_map(|flag| match flag {
            Flag::MicroBatch(tokens) => Some(*tokens),
            _ => None,
        });
        let batch = batch.unwrap_or(context.settings.batch);
        let compute = context.compute_bytes(outline, batch);
        let buffers = compute.saturating_add(context.window_bytes(outline, batch));
        // An elastic compute buffer takes its VRAM from the cache, and only during a prompt.
        let lent = if card.is_elastic { compute } else { 0 };
        (room.batch, room.batch_bytes) = (Some(batch), buffers - lent);

        // The plug-in judges by all that its cache could have.
        let working = room.working_bytes * devices.len() as u64;
        let kept = if card.is_elastic { room.other_weights_bytes } else { room.layer_bytes() };
        let most = card.free_bytes.saturating_sub(kept.saturating_add(working));
        Ok(if config.vram_budget.is_some() || ggml::is_worth_a_store(most, outline.catalog()) {
            Self::Store { is_elastic: card.is_elastic }
        } else {
            Self::Pins
        })
    }

    /// Lays the plug-in's settings over `config`.
    pub fn configure(
        self,
        config: &mut Config,
        outline: &Outline,
        device: &Arc<dyn Backend>,
    ) -> Result<()> {
        let Self::Store { is_elastic } = self else {
            // Nothing is fetched, so the ring is the smallest there can be.
            (config.ring_slots, config.lock) = (Some(NonZeroUsize::MIN), false);
            if self == Self::Pins {
                config.vram_budget = Some(0);
            }
            return Ok(());
        };
        let (catalog, routed) = (outline.catalog(), outline.experts_per_token().unwrap_or(0));
        ggml::configure(config, &**device, catalog, routed as usize);
        config.follow_free_vram |= is_elastic;
        config.mirror |= ggml::mirrors(device, config.ram_budget, catalog.bytes())?;
        Ok(())
    }

    /// How large a cache of `cache_bytes` grows while the context is empty, if it does.
    pub fn empty_context_cache(
        self,
        outline: &Outline,
        room: &Room,
        cache_bytes: u64,
    ) -> Option<u64> {
        let Self::Store { is_elastic: true } = self else { return None };
        // Recurrent state has its size whatever the length.
        let unused =
            (room.context_bytes? - outline.context_bytes(0)?).saturating_add(room.batch_bytes);
        Some(cache_bytes.saturating_add(unused).min(outline.catalog().bytes()))
    }
}
