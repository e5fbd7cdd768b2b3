//! The flags with which llama.cpp and the plug-in do best.

use expert_memory::{Config, ContextSettings, Outline};

use crate::commands::plan::weights::Weights;

/// As llama.cpp's own `--cpu-moe`, which does not make every build load plug-ins.
pub const EXPERTS_IN_RAM: &str = "ffn_.*exps=CPU";
/// Largest first. Each batch of a prompt sends the experts once, so larger ones go faster.
const BATCHES: [u64; 3] = [4096, 2048, 1024];
/// llama.cpp's default for `-b`, which bounds `-ub`. It suits any card.
const USUAL_BATCH: u64 = 2048;
pub const FITS_WHOLE: &str = "the whole model fits the card";
/// The context that llama.cpp's `--fit` shrinks a model's own to, at the least.
const LEAST_CONTEXT: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flag {
    Override(&'static str),
    Batch(u64),
    MicroBatch(u64),
}

/// The GPUs that can run a store, together.
#[derive(Clone, Copy)]
pub struct Card {
    pub free_bytes: u64,
    /// Whether the cache has a large batch's VRAM between prompts.
    pub is_elastic: bool,
}

/// The context that the user asks for.
#[derive(Clone, Copy)]
pub struct Context {
    /// If the user gives no length, `--fit` lengthens the context until the card is nearly full.
    pub tokens: Option<u64>,
    pub settings: ContextSettings,
    /// A limit on `-ub`, such as the user's `-b`.
    pub largest_batch: Option<u64>,
    /// Whether `--no-kv-offload` keeps the KV cache in RAM.
    pub is_in_ram: bool,
}

impl Context {
    fn least_tokens(&self) -> u64 {
        self.tokens.unwrap_or(LEAST_CONTEXT)
    }

    /// The VRAM that the context takes, or zero if the model's attention is not known.
    fn bytes(&self, model: &Outline, batch: u64) -> u64 {
        if self.is_in_ram {
            return 0;
        }
        let mut settings = self.settings;
        settings.batch = batch;
        model.context_bytes_with(self.least_tokens(), &settings).unwrap_or(0)
    }

    /// The compute buffer holds each token's logits and its row of the attention mask.
    pub fn compute_bytes(&self, model: &Outline, batch: u64) -> u64 {
        let embedding = model.other_tensors().iter().find(|it| it.name == "token_embd.weight");
        let words = embedding.and_then(|it| it.shape.first().copied()).unwrap_or(0);
        let mask = self.least_tokens().saturating_mul(2);
        words.saturating_mul(4).saturating_add(mask).saturating_mul(batch)
    }

    /// What a larger batch than llama.cpp's default adds to the KV cache of sliding windows.
    pub fn window_bytes(&self, model: &Outline, batch: u64) -> u64 {
        self.bytes(model, batch).saturating_sub(self.bytes(model, self.settings.batch))
    }
}

impl Flag {
    pub fn names(&self) -> [&'static str; 2] {
        match self {
            Self::Override(_) => ["-ot", "--override-tensor"],
            Self::Batch(_) => ["-b", "--batch-size"],
            Self::MicroBatch(_) => ["-ub", "--ubatch-size"],
        }
    }

    pub fn variable(&self) -> &'static str {
        match self {
            Self::Override(_) => "LLAMA_ARG_OVERRIDE_TENSOR",
            Self::Batch(_) => "LLAMA_ARG_BATCH",
            Self::MicroBatch(_) => "LLAMA_ARG_UBATCH",
        }
    }

    pub fn value(&self) -> String {
        match self {
            Self::Override(pattern) => pattern.to_string(),
            Self::Batch(tokens) | Self::MicroBatch(tokens) => tokens.to_string(),
        }
    }
}

/// The flags for a `model` that may be unknown, or why llama.cpp does best by itself.
pub fn best(
    card: Card,
    model: Option<&Outline>,
    context: &Context,
) -> Result<Vec<Flag>, &'static str> {
    let Some(model) = model else {
        return Ok(flags_with_largest(context, |batch| batch <= USUAL_BATCH));
    };
    let weights = Weights::of(model);
    let taken = weights.vram_bytes.saturating_add(context.bytes(model, context.settings.batch));
    let room = card.free_bytes.checked_sub(taken.saturating_add(Config::default().vram_reserve));
    let room = room.ok_or(
        "the context and the other weights do not fit the card, even without the experts. A \
         shorter -c, or -ctk q8_0 -ctv q8_0, takes less",
    )?;

    let buffer = |batch| {
        context.compute_bytes(model, batch).saturating_add(context.window_bytes(model, batch))
    };
    let experts = model.catalog().bytes().saturating_add(weights.overridden_bytes);
    if experts.saturating_add(buffer(context.settings.batch)) <= room {
        return Err(FITS_WHOLE);
    }
    let layer_bytes =
        |layer: &[expert_memory::Expert]| layer.iter().map(|it| it.bytes() as u64).sum();
    let two_layers =
        model.catalog().layers().map(layer_bytes).max().unwrap_or(0_u64).saturating_mul(2);
    let spare = if card.is_elastic && context.tokens.is_some() {
        room.saturating_sub(two_layers)
    } else {
        room / 4
    };
    Ok(flags_with_largest(context, |batch| buffer(batch) <= spare))
}

/// The override, and the largest batch that the `context` allows and that `fits`.
fn flags_with_largest(context: &Context, fits: impl Fn(u64) -> bool) -> Vec<Flag> {
    let is_allowed = |batch| context.largest_batch.is_none_or(|largest| batch <= largest);
    let mut flags = vec![Flag::Override(EXPERTS_IN_RAM)];
    if let Some(batch) = BATCHES.into_iter().find(|&it| is_allowed(it) && fits(it)) {
        flags.push(Flag::MicroBatch(batch));
        flags.extend((batch > USUAL_BATCH).then_some(Flag::Batch(batch)));
    }
    flags
}
