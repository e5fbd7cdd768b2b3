//! What one run measures on: the backend, the sizes and the model file.

use std::{cell::OnceCell, env, path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};
use expert_memory::{Config, Model, SyntheticModel};
use hostpin_backends::BackendKind;
use hostpin_hal::Backend;

use super::Args;
use crate::{scratch::ScratchModel, terminal::size};

const GIB: u64 = 1 << 30;

pub struct Plan {
    pub backend: Arc<dyn Backend>,
    /// The user's settings for pinning, with no cache and no unpinned expert allowed.
    pub config: Config,
    /// Readers for the ceilings and baselines: as many as hostpin takes.
    pub threads: usize,
    pub repeats: usize,
    pub seconds: f64,
    /// Whether the targets apply. They are set for real cards.
    pub is_gpu: bool,
    /// What a pass over the link moves.
    pub link_bytes: usize,
    pub model_bytes: u64,
    /// The routing that the user gave.
    pub trace: Option<PathBuf>,
    given: Option<PathBuf>,
    scratch: PathBuf,
    generated: OnceCell<ScratchModel>,
}

impl Plan {
    pub fn new(args: &Args, scales: bool) -> Result<Self> {
        let path = args.model.as_deref().map(crate::hub::resolve).transpose()?;
        let given = path.as_ref().map(Model::open).transpose()?;
        for warning in given.iter().flat_map(Model::warnings) {
            crate::terminal::warn(warning);
        }
        let backend = args.target.open()?;
        let is_gpu = backend.info().backend.parse().is_ok_and(BackendKind::is_gpu);
        let usual = match (is_gpu, scales) {
            (false, _) => GIB / 2,
            (true, false) => 16 * GIB,
            (true, true) => 40 * GIB,
        };
        // The model is in RAM twice, in the page cache and loaded.
        let fitting = usual.min(backend.available_ram()? / 5 * 2);
        let model_bytes = given.map(|it| it.catalog().bytes()).or(args.size).unwrap_or(fitting);
        let link_bytes =
            (model_bytes.min(fitting) / 4).min(backend.free_vram()?.usable_bytes() / 4);

        let mut config = args.pinning.config();
        (config.vram_budget, config.require_pinned) = (Some(0), true);
        let cores = hostpin_hal::threads::cores().min(32);
        Ok(Self {
            backend,
            threads: config.threads.map_or(cores, Into::into),
            config,
            repeats: args.repeats,
            seconds: args.seconds.into(),
            is_gpu,
            link_bytes: link_bytes.min(GIB) as usize,
            model_bytes,
            trace: args.trace.clone(),
            given: path,
            scratch: args.scratch.clone().unwrap_or_else(env::temp_dir),
            generated: OnceCell::new(),
        })
    }

    /// The model's path. It is generated when a group first needs it.
    pub fn model(&self) -> Result<PathBuf> {
        // The baselines have no RAM budget, and Linux would grant them memory until it kills.
        let available = self.backend.available_ram()?;
        ensure!(
            self.model_bytes < available / 8 * 7,
            "a model of {} does not fit the {} of RAM available; choose a smaller --size",
            size(self.model_bytes),
            size(available),
        );
        if let Some(path) = self.given.clone().or(self.generated.get().map(ScratchModel::path)) {
            return Ok(path);
        }
        let written = ScratchModel::write(SyntheticModel::iq2_xs(self.model_bytes), &self.scratch)?;
        Ok(self.generated.get_or_init(|| written).path())
    }

    /// The settings with `bytes` of cache.
    pub fn with_cache(&self, bytes: u64) -> Config {
        let mut config = self.config.clone();
        config.vram_budget = Some(bytes);
        config
    }
}
