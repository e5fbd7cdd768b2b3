//! Models on disk.
//!
//! Opening one takes three steps: `locate` finds its files, `gguf` or `safetensors` lists their
//! tensors and says which are routed, and `experts` cuts those into each expert's parts.

mod experts;
pub(crate) mod gguf;
mod locate;
mod safetensors;
mod shard;

use std::{collections::BTreeSet, fmt, io, path::Path};

use serde::Serialize;

use self::{experts::Extent, shard::Shard};
use crate::{Catalog, Error, ExpertId, ExpertSource, Result, files::At};

/// The most bytes of a header or an index. This is the safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The most tensors of a model, and the most parts of all its experts.
const MAX_TENSORS: usize = 1 << 20;
const MAX_EXPERTS: usize = 1 << 18;
const MAX_FILES: usize = 4096;
const MAX_NAME_BYTES: usize = 256;
const MAX_DIMENSIONS: usize = 8;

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

/// Where a part of an expert begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location<'a> {
    /// One of [`Model::files`].
    pub file: &'a Path,
    /// Bytes from the start of that file.
    pub offset: u64,
}

/// The routed experts of a GGUF or safetensors model, read from its files.
///
/// Each expert's parts are in the byte order of their tensor names.
pub struct Model {
    format: Format,
    shards: Vec<Shard>,
    catalog: Catalog,
    /// For each expert of the catalog, where each of its parts lies.
    extents: Vec<Vec<Extent>>,
    direct_reads: bool,
}

impl Model {
    /// Opens a GGUF file, a safetensors file, any shard of either, a safetensors index, or a
    /// folder that holds one model. Only the headers are read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = locate::entry(path.as_ref())?;
        let first = Shard::open(&path)?;
        let (format, (shards, tensors)) = match locate::kind(&first).at(&path)? {
            locate::Kind::Gguf => (Format::Gguf, gguf::open(first)?),
            locate::Kind::Safetensors => (Format::Safetensors, safetensors::open(first)?),
            locate::Kind::Index => (Format::Safetensors, safetensors::open_index(&first)?),
        };
        let (experts, extents) = experts::cut(tensors).at(&path)?;
        let catalog = Catalog::new(experts)
            .map_err(|cause| Error::Format { path, cause: cause.to_string() })?;
        Ok(Self { format, shards, catalog, extents, direct_reads: true })
    }

    /// Sets whether a load reads around the page cache what it does not find there. On, the
    /// default, is faster from a cold disk; off leaves the files cached for the next start.
    #[must_use]
    pub fn direct_reads(self, direct_reads: bool) -> Self {
        Self { direct_reads, ..self }
    }

    /// The experts and their parts.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The format of the files.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Every file of the model, in order, with or without experts. An index is not one of them.
    pub fn files(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.shards.iter().map(Shard::path)
    }

    /// The names of the tensors that the experts are cut from. An engine loads all the others.
    pub fn expert_tensors(&self) -> BTreeSet<&str> {
        let parts = self.catalog.experts().iter().flat_map(|expert| &expert.parts);
        parts.map(|part| part.name.as_str()).collect()
    }

    /// Where part number `part` of `expert` lies.
    pub fn location(&self, expert: ExpertId, part: usize) -> Result<Location<'_>> {
        let (shard, offset) = self.find(expert, part, 0, 0)?;
        Ok(Location { file: shard.path(), offset })
    }

    fn find(&self, id: ExpertId, part: usize, offset: usize, len: usize) -> Result<(&Shard, u64)> {
        match self.extents[self.catalog.index_of(id)?].get(part) {
            Some(extent) if offset.checked_add(len).is_some_and(|end| end <= extent.bytes) => {
                Ok((&self.shards[extent.shard], extent.offset + offset as u64))
            }
            Some(extent) => Err(Error::Invalid(format!(
                "{len} bytes at {offset} are outside part {part} of {id}, which has {}",
                extent.bytes
            ))),
            None => Err(Error::Invalid(format!("{id} has no part {part}"))),
        }
    }
}

impl ExpertSource for Model {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn read(&self, id: ExpertId, part: usize, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let (shard, offset) = self.find(id, part, offset, into.len()).map_err(invalid_input)?;
        shard.read(offset, into)
    }

    fn read_once(
        &self,
        id: ExpertId,
        part: usize,
        offset: usize,
        into: &mut [u8],
    ) -> io::Result<()> {
        let (shard, offset) = self.find(id, part, offset, into.len()).map_err(invalid_input)?;
        if self.direct_reads { shard.read_once(offset, into) } else { shard.read(offset, into) }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("files", &self.files().collect::<Vec<_>>())
            .field("experts", &self.catalog.experts().len())
            .finish_non_exhaustive()
    }
}

fn invalid_input(error: Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, error)
}
