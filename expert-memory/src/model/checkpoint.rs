//! What the headers of a model's files say, whatever the format.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use serde::Serialize;

use super::{declared::Declared, doubt::Doubt, extent::Extent, shard::Shard, words::is_auxiliary};
use crate::{
    Error, ExpertId, Result,
    files::{At, printable},
};

/// A file format for models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// GGUF, version 2 or 3.
    Gguf,
    /// safetensors.
    Safetensors,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gguf => "GGUF",
            Self::Safetensors => "safetensors",
        })
    }
}

/// A set of files that may be a model, with every tensor in them.
pub(super) struct Checkpoint {
    /// The file that messages name.
    pub path: PathBuf,
    pub format: Format,
    pub shards: Vec<Shard>,
    pub tensors: Vec<Tensor>,
    pub declared: Declared,
    /// The number given to the first layer of a second stack of layers, if one is served.
    pub second_stack: Option<u32>,
    pub doubts: Vec<Doubt>,
}

impl Checkpoint {
    pub fn new(path: &Path, format: Format, declared: Declared) -> Self {
        let (shards, tensors, doubts) = Default::default();
        Self { path: path.into(), format, shards, tensors, declared, second_stack: None, doubts }
    }

    /// Refuses the way that its experts are laid out, naming the architecture if that is known.
    pub fn refusal(&self, cause: io::Error) -> Error {
        let cause = match &self.declared.architecture {
            Some(architecture) => format!("{architecture}: {cause}"),
            None => cause.to_string(),
        };
        Error::Format { path: self.path.clone(), cause: printable(&cause) }
    }

    /// Opens the files that hold experts, and says if not all of them can stay open.
    pub fn serve(&mut self) -> Result<Option<Doubt>> {
        let mut routed = vec![false; self.shards.len()];
        for tensor in self.tensors.iter().filter(|tensor| tensor.owner().is_some()) {
            routed[tensor.extent.shard] = true;
        }
        let mut closed = 0;
        for (shard, has_experts) in self.shards.iter_mut().zip(routed) {
            if has_experts && !shard.serve().at(shard.path())? {
                closed += 1;
            }
        }
        let (path, files) = (self.path.display(), self.shards.len());
        Ok((closed > 0).then(|| Doubt {
            message: format!(
                "{path} has more files than can stay open. Each read opens {closed} of the {files} \
             again, and fails if they were moved, deleted or replaced."
            ),
            remedy: "Leave the files in place, or raise the limit on open files (`ulimit -n`).",
        }))
    }

    /// Whether it has experts, and is not a draft or an adapter for some other model.
    pub fn is_model(&self) -> bool {
        let first_draft = self.first_draft();
        let mut layers = self.tensors.iter().filter_map(|it| it.owner()).map(Owner::layer);
        !self.declared.is_companion && layers.any(|it| first_draft.is_none_or(|draft| it < draft))
    }

    /// The first draft layer: as declared, or else the first with a draft's input projection.
    pub fn first_draft(&self) -> Option<u32> {
        let projections = self.tensors.iter().filter(|it| it.name.contains(".eh_proj."));
        let found = projections.filter_map(|it| it.layer).min();
        found.into_iter().chain(self.declared.first_draft).min()
    }
}

#[derive(Clone)]
pub(super) struct Tensor {
    pub name: String,
    pub dtype: String,
    /// Outermost dimension first.
    pub shape: Vec<u64>,
    /// It is known to lie inside its file, unless the download is unfinished.
    pub extent: Extent,
    /// Its layer, if it is in a stack of layers whose experts are served.
    pub layer: Option<u32>,
    pub role: Role,
}

impl Tensor {
    pub fn owner(&self) -> Option<Owner> {
        match self.role {
            Role::Routed { owner, .. } => Some(owner),
            Role::Left(_) => None,
        }
    }

    /// The shape of one expert's share, or of all of a tensor that is not divided.
    pub fn own_shape(&self) -> &[u64] {
        let skip = usize::from(matches!(self.owner(), Some(Owner::Fused(_))));
        self.shape.get(skip..).unwrap_or_default()
    }

    /// The number of experts that are stacked in it, or else 1.
    pub fn experts(&self) -> u64 {
        let stacked = self.shape.first().filter(|_| matches!(self.owner(), Some(Owner::Fused(_))));
        stacked.map_or(1, |&count| count.max(1))
    }

    /// Whether it holds matrices of weights.
    pub fn is_weights(&self) -> bool {
        self.own_shape().len() > 1 && !is_auxiliary(&self.name)
    }
}

#[derive(Clone)]
pub(super) enum Role {
    Routed {
        owner: Owner,
        /// The name without the layer's and the expert's number, and so the same for all experts.
        part: String,
    },
    Left(Reason),
}

/// Whose weights a tensor holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    One(ExpertId),
    /// Every expert of this layer, along the outermost dimension.
    Fused(u32),
}

impl Owner {
    pub fn new(layer: u32, expert: Option<u32>) -> Self {
        expert.map_or(Self::Fused(layer), |expert| Self::One(ExpertId::new(layer, expert)))
    }

    pub fn layer(self) -> u32 {
        match self {
            Self::One(id) => id.layer,
            Self::Fused(layer) => layer,
        }
    }
}

/// Why a tensor is left to the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It is no expert's: attention, an embedding, a norm or a dense layer.
    Dense,
    /// It chooses the experts.
    Router,
    /// It belongs to an expert that every token uses.
    SharedExpert,
    /// It is one scale or norm for all experts of a layer.
    Common,
    /// It is an expert's, in a draft head that numbers its own layers. There is a warning.
    DraftHead,
    /// It looks routed, but does not belong to the experts that are served. There is a warning.
    LooksRouted,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dense => "not routed",
            Self::Router => "routers",
            Self::SharedExpert => "shared experts",
            Self::Common => "common to a layer's experts",
            Self::DraftHead => "experts of a separate draft head",
            Self::LooksRouted => "seemingly routed, but not with the experts served",
        })
    }
}
