//! What the user has told llama.cpp of the model, the context and the placement.

use std::path::PathBuf;

use expert_memory::{ContextSettings, Outline};
use hostpin_llama_settings::CommandLine;

use super::settings::{Context, Flag};
use crate::hub;

/// Where the model is not known, `-ngl` means all layers from this number on.
const ALL_LAYERS: u32 = 99;
const GPU_LAYERS: &[&str] = &["-ngl", "--gpu-layers", "--n-gpu-layers"];
const FIT: &[&str] = &["-fit", "--fit"];

pub struct Arguments(pub CommandLine);

impl Arguments {
    /// Missing also if it is no file here, as before a download or when llama-bench is given several.
    pub fn model(&self) -> Option<PathBuf> {
        let path = match self.0.text(&["-hf", "-hfr", "--hf-repo"], "LLAMA_ARG_HF_REPO") {
            Some(name) => {
                hub::in_llama_cache(name, self.0.text(&["-hff", "--hf-file"], "LLAMA_ARG_HF_FILE"))
            }
            None => self.0.value(&["-m", "--model"], "LLAMA_ARG_MODEL").map(PathBuf::from),
        };
        path.filter(|it| it.is_file())
    }

    pub fn context(&self, model: Option<&Outline>) -> Context {
        let trained = model.and_then(Outline::trained_context).map(u64::from);
        let tokens = match self.number(&["-c", "--ctx-size"], "LLAMA_ARG_CTX_SIZE") {
            Some(0) => trained,
            None if self.0.is_off(FIT, "LLAMA_ARG_FIT") => trained,
            tokens => tokens,
        };
        let mut settings = ContextSettings::default();
        // llama.cpp reports a type that it does not know.
        let type_of = |flags, variable| self.0.text(flags, variable)?.parse().ok();
        settings.keys =
            type_of(&["-ctk", "--cache-type-k"], "LLAMA_ARG_CACHE_TYPE_K").unwrap_or(settings.keys);
        settings.values = type_of(&["-ctv", "--cache-type-v"], "LLAMA_ARG_CACHE_TYPE_V")
            .unwrap_or(settings.values);
        settings.full_windows = self.0.is_on(&["--swa-full"], "LLAMA_ARG_SWA_FULL");
        let batch = Flag::Batch(0);
        let mut largest_batch = self.number(&batch.names(), batch.variable());
        // Without flash attention a batch's scores take gigabytes. Older builds do without it if
        // keys and values differ in type.
        if self.0.is_off(&["-fa", "--flash-attn"], "LLAMA_ARG_FLASH_ATTN")
            || settings.keys != settings.values
        {
            largest_batch = Some(settings.batch);
        }
        Context { tokens, settings, largest_batch, is_in_ram: self.keeps_context_in_ram() }
    }

    /// Whether the program only prints something, and ends.
    pub fn runs_no_model(&self) -> bool {
        self.0.has(&["-h", "--help", "--usage", "--version", "--completion-bash"])
            || self.0.has(&["--list-devices", "-cl", "--cache-list"])
    }

    pub fn uses_no_gpu(&self) -> bool {
        self.0.text(&["-dev", "--device"], "LLAMA_ARG_DEVICE") == Some("none")
    }

    /// Why no store would run.
    pub fn objection_to_store(&self) -> Option<&'static str> {
        let unmapped = self.0.reads_unmapped().then_some(CommandLine::NEEDS_MAPPING);
        unmapped.or_else(|| self.0.objection_to_store())
    }

    fn keeps_context_in_ram(&self) -> bool {
        self.0.is_on(&["-nkvo", "--no-kv-offload"], "LLAMA_ARG_NO_KV_OFFLOAD")
            || self.0.is_off(&["-kvo", "--kv-offload"], "LLAMA_ARG_KV_OFFLOAD")
    }

    /// Whether the user keeps experts or layers from the GPU by a flag that `--fit` yields to.
    pub fn keeps_weights_in_ram(&self, model: Option<&Outline>) -> bool {
        let on_gpu = self.number(GPU_LAYERS, "LLAMA_ARG_N_GPU_LAYERS");
        let all = model.and_then(layer_count).unwrap_or(ALL_LAYERS);
        on_gpu.is_some_and(|on_gpu| on_gpu < all.into())
            || self.0.is_on(&["-cmoe", "--cpu-moe"], "LLAMA_ARG_CPU_MOE")
            || self.0.is_on(&["-ncmoe", "--n-cpu-moe"], "LLAMA_ARG_N_CPU_MOE")
    }

    /// Whether llama.cpp keeps in RAM what the card has no room for. Any `-ngl` but `auto` ends that.
    pub fn lets_llama_fit(&self) -> bool {
        let layers = self.0.text(GPU_LAYERS, "LLAMA_ARG_N_GPU_LAYERS");
        matches!(layers, None | Some("auto" | "-1")) && !self.0.is_off(FIT, "LLAMA_ARG_FIT")
    }

    /// Whether the user gives overrides, or asks llama.cpp to choose what goes to the GPU.
    pub fn places_tensors(&self) -> bool {
        self.overrules(&Flag::Override("")) || self.0.is_on(FIT, "LLAMA_ARG_FIT")
    }

    /// A `-b` of ours is only for our own `-ub`.
    pub fn overrules(&self, flag: &Flag) -> bool {
        self.0.value(&flag.names(), flag.variable()).is_some()
            || matches!(flag, Flag::Batch(_)) && self.overrules(&Flag::MicroBatch(0))
    }

    fn number(&self, flags: &[&str], variable: &str) -> Option<u64> {
        self.0.text(flags, variable)?.parse().ok()
    }
}

/// The layers up to the last one with experts, draft layers aside.
fn layer_count(model: &Outline) -> Option<u32> {
    let catalog = model.catalog();
    let layers = catalog.layers().map(|experts| experts[0].id.layer);
    layers.filter(|&layer| !catalog.is_draft(layer)).max()?.checked_add(1)
}
