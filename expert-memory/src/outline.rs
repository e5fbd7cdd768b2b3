//! What a model's headers say, whether or not the rest has arrived.

use std::{io::Read, path::Path, sync::Arc};

use crate::{
    Catalog, ContextSettings, ExpertSource, Format, Model, OtherTensor, Result, Warning,
    files::At,
    model::{self, Shortfall},
};

/// The sizes of a model, from as little as the start of its download. It gives no bytes.
///
/// Where whole shards are missing, their tensors are taken to be like those that are there, and a
/// warning says so.
#[derive(Debug)]
pub struct Outline {
    model: Arc<Model>,
    shortfall: Shortfall,
}

impl Outline {
    /// Opens what [`Model::open`] does, and also files that are cut short after their headers,
    /// under their own names or a downloader's, and models that lack shards. If too little has
    /// arrived, the error says which file's header is needed.
    ///
    /// With the header of every file, the sizes are exact. To extrapolate them, a GGUF model needs
    /// the header of its first shard and one whole layer with experts. A safetensors model needs
    /// its index and the header of a shard with experts. A header is usually under a megabyte, but
    /// the first of a GGUF model holds the vocabulary and can take tens.
    ///
    /// From a model's folder, this finds the downloads of browsers, torrent clients, download
    /// managers, Ollama, rclone, LM Studio, GPT4All, ModelScope, `hf download` and llama.cpp's
    /// `-hf`. A folder that shows several models, whole or arriving, is refused.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (model, shortfall) = Model::outline(path.as_ref())?;
        Ok(Self { model: Arc::new(model), shortfall })
    }

    /// Takes the header of one file from a stream, such as a download, and not a byte more. A file
    /// with just those bytes is enough for [`open`](Self::open). `name` is for errors.
    pub fn read_header(format: Format, from: impl Read, name: &Path) -> Result<Vec<u8>> {
        model::read_header(format, from).at(name)
    }

    /// The experts and their parts.
    pub fn catalog(&self) -> &Catalog {
        self.model.catalog()
    }

    /// The format of the files.
    pub fn format(&self) -> Format {
        self.model.format()
    }

    /// The first file, by the name that it has once the download is over, if that is known.
    pub fn path(&self) -> &Path {
        &self.shortfall.path
    }

    /// As [`Model::other_tensors`].
    pub fn other_tensors(&self) -> &[OtherTensor] {
        self.model.other_tensors()
    }

    /// As [`Model::warnings`].
    pub fn warnings(&self) -> &[Warning] {
        self.model.warnings()
    }

    /// What is still to be downloaded, the extrapolated bytes included. For files that got their
    /// full length in advance it is an estimate.
    pub fn missing_bytes(&self) -> u64 {
        self.shortfall.cut_bytes.saturating_add(self.shortfall.extrapolated_bytes)
    }

    /// The tensors of which no header has arrived.
    pub fn extrapolated_bytes(&self) -> u64 {
        self.shortfall.extrapolated_bytes
    }

    /// The experts that a token is routed to in each layer, if the model says.
    pub fn experts_per_token(&self) -> Option<u32> {
        self.model.experts_per_token
    }

    /// The longest context that a GGUF model was trained for, which llama.cpp takes for `-c 0`.
    pub fn trained_context(&self) -> Option<u32> {
        self.model.trained_context
    }

    /// What an engine keeps of a context of so many tokens, with keys and values at 16 bits. `None`
    /// if the model does not describe its attention, or has a kind that is not known here.
    ///
    /// For GGUF this is what llama-server 1.0.0 allocates by default: the KV caches and the
    /// recurrent state of four slots. For safetensors it is the keys and values alone, and a sliding
    /// window counts in full unless the model says which layers have one.
    pub fn context_bytes(&self, tokens: u64) -> Option<u64> {
        self.context_bytes_with(tokens, &ContextSettings::default())
    }

    /// As [`context_bytes`](Self::context_bytes), with other `settings` than llama.cpp's defaults.
    pub fn context_bytes_with(&self, tokens: u64, settings: &ContextSettings) -> Option<u64> {
        self.model.attention.bytes(tokens, settings)
    }

    /// Only for a rehearsal, which reads nothing.
    pub(crate) fn source(&self) -> Arc<dyn ExpertSource> {
        self.model.clone()
    }
}
