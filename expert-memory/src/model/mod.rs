//! Models on disk.
//!
//! `gguf` or `safetensors` makes a `checkpoint` of a model's files, in which every tensor has a
//! role, and `folder` chooses among several. `experts` cuts the routed tensors into each expert's
//! parts, and `shard` reads them. `audit` looks for missing tensors, `contradictions` for foreign
//! ones and `content` for missing bytes. `unfinished` makes a checkpoint of a download that is
//! not over.

mod attention;
mod audit;
mod checkpoint;
mod content;
mod contradictions;
mod declared;
mod doubt;
mod experts;
mod extent;
mod file;
mod folder;
pub(crate) mod gguf;
mod hub;
mod limits;
mod locate;
mod matrices;
mod opened;
mod safetensors;
mod shard;
mod streamed;
mod unfinished;
mod watch;
mod words;
mod zeros;

use std::{collections::BTreeSet, fmt, io, ops::Range, path::Path};

use hostpin_hal::os::{DirectFile, MappedFile};

use self::{
    attention::Attention,
    checkpoint::{Checkpoint, Role},
    doubt::Doubt,
    extent::Extent,
    file::open_file,
    shard::Shard,
};
pub use self::{
    attention::{CacheType, ContextSettings},
    checkpoint::{Format, Reason},
};
pub(crate) use self::{file::is_safetensors, streamed::read_header, unfinished::Shortfall};
use crate::{
    Catalog, Error, ExpertId, ExpertSource, Result, Warning, WarningKind, files::printable,
};

/// How often experts that are pinned in place are probed for missing content, unless the probes
/// would then lie further apart than half of a downloader's usual piece.
const IN_PLACE_PROBES: u64 = 16_384;
const MAX_PROBE_STRIDE: u64 = 512 << 10;

/// Where a part of an expert begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location<'a> {
    /// One of [`Model::files`].
    pub file: &'a Path,
    /// Bytes from the start of that file.
    pub offset: u64,
}

/// A tensor that hostpin does not serve.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OtherTensor {
    /// Its name as the file has it, which may hold any character.
    pub name: String,
    /// Its type, as the format names it.
    pub dtype: String,
    /// Its dimensions, the outermost first.
    pub shape: Vec<u64>,
    /// Its length.
    pub bytes: u64,
    /// Why it is left to the engine.
    pub reason: Reason,
}

/// The routed experts of a GGUF or safetensors model, read from its files.
///
/// Each expert's parts are in the byte order of their tensor names. Once a file has been written
/// to, every read from it fails.
///
/// # Files that change
///
/// A write by `touch`, by `cp -p` or through a mapping counts too. Renaming a file, renaming
/// another over it, deleting it and changing its permissions are harmless, because the file stays
/// open. In these cases those changes fail the reads as well:
///
/// - The file is on a network or FUSE file system, or a forked child has inherited the model.
/// - A program had the file open for writing.
/// - inotify cannot watch the file, which the open logs. On tmpfs a write through a later mapping
///   may then go unseen.
/// - The file does not stay open, and a warning says so. All models together keep open at most a
///   fifth of the files that the process may.
///
/// On Windows and on tmpfs, a file that is open for writing is refused. On Windows no program can
/// open it for writing afterwards.
///
/// Linux gives no lease on another user's file, and on an overlay a lease shows no mapping. There a
/// writer goes unseen while it keeps the file mapped, if it also sets the old time again or the
/// file is on tmpfs.
pub struct Model {
    format: Format,
    shards: Vec<Shard>,
    catalog: Catalog,
    /// For each expert of the catalog, where each of its parts lies.
    extents: Vec<Vec<Extent>>,
    other_tensors: Vec<OtherTensor>,
    direct_reads: bool,
    /// Why no byte may be read.
    missing_content: Option<String>,
    pub(crate) experts_per_token: Option<u32>,
    pub(crate) trained_context: Option<u32>,
    pub(crate) attention: Attention,
}

impl Model {
    /// Opens a GGUF file, a safetensors file, any shard of either, a safetensors index, or a
    /// folder that holds one model, such as a Hugging Face cache's `models--` folder.
    ///
    /// A download that is not over is refused, even if its files have their full length. For that
    /// a few hundred places are read beside the headers, and all of a file that still has a
    /// downloader's mark. A smaller gap of zeros fails the read that meets it.
    ///
    /// Zeros in biases and scales, or zeros that fill whole rows or experts, usually count as
    /// content, since pruning and padding leave them. Only the publisher's checksum proves a file
    /// right.
    ///
    /// # Which files make a model
    ///
    /// Shards are found through an index beside them, or by the `-00002-of-00005` in their names.
    /// An index may name only relative paths without `..`, and symbolic links are followed. Where
    /// the tensors that an index lists are a whole model, the index decides. An index that does not
    /// fit is ignored with a warning, if the files are complete without it. GGUF shards whose keys
    /// or counts of tensors disagree are refused.
    ///
    /// In a folder, hidden files, dense models, projectors, importance matrices, adapters and
    /// drafts are passed over. `model.safetensors`, and then an index, take precedence over other
    /// safetensors files. If a model opens and another file does not, a warning names that file.
    ///
    /// Part of a model opens with a warning, since an engine may want only its share. Without a
    /// configuration or routers, nothing shows that the last layers are missing.
    ///
    /// If a checkpoint has several stacks of layers with experts, such as an encoder and a decoder,
    /// the largest keeps its numbers. Each other stack that has routers and is no draft head
    /// follows it, and a warning gives its new numbers. Like a draft layer, such a stack ranks last
    /// and may be absent from traces and profiles.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut checkpoint = read_headers(&hub::snapshot(path.as_ref())?)?;
        let experts = cut(&mut checkpoint)?;
        check_content(&mut checkpoint)?;
        let closed = checkpoint.serve()?;
        Ok(Self::new(checkpoint, experts, closed))
    }

    /// Like [`open`](Self::open), but also opens files that have their full length and lack
    /// content, to show what their headers say. Then [`missing_content`](Self::missing_content)
    /// gives the cause, and every read and load fails.
    pub fn inspect(path: impl AsRef<Path>) -> Result<Self> {
        let mut checkpoint = read_headers(&hub::snapshot(path.as_ref())?)?;
        let experts = cut(&mut checkpoint)?;
        let (closed, missing_content) = match check_content(&mut checkpoint) {
            Ok(()) => (checkpoint.serve()?, None),
            Err(refusal @ Error::Format { .. }) => (None, Some(refusal.to_string())),
            Err(error) => return Err(error),
        };
        Ok(Self { missing_content, ..Self::new(checkpoint, experts, closed) })
    }

    /// A model that must never be read, since its bytes may not be there.
    pub(crate) fn outline(path: &Path) -> Result<(Self, Shortfall)> {
        let path = &hub::snapshot(path)?;
        let (mut checkpoint, mut shortfall) = match read_headers(path) {
            Ok(whole) if whole.is_model() => {
                let first = whole.shards[0].path();
                unfinished::refuse_rivals(path, first)?;
                let path = hub::final_path(first).unwrap_or_else(|| unfinished::final_path(first));
                (whole, Shortfall { path, ..Shortfall::default() })
            }
            // A folder's only whole file may be a projector.
            opened => match unfinished::open(path)? {
                Some(unfinished) => unfinished,
                None => (opened?, Shortfall { path: path.clone(), ..Shortfall::default() }),
            },
        };
        let experts = cut(&mut checkpoint)?;
        let has_full_length = shortfall.cut_bytes == 0 && shortfall.extrapolated_bytes == 0;
        if has_full_length && content::check(&mut checkpoint).is_err() {
            shortfall.cut_bytes = content::estimate_missing(&checkpoint);
        }
        Ok((Self::new(checkpoint, experts, None), shortfall))
    }

    /// `closed` is the warning that not all files stay open.
    fn new(checkpoint: Checkpoint, (mut catalog, extents): Experts, closed: Option<Doubt>) -> Self {
        let doubts = audit::audit(&checkpoint, &catalog).into_iter();
        let doubts =
            doubts.chain(contradictions::contradictions(&checkpoint, &catalog)).chain(closed);
        let raise = |Doubt { message, remedy }| {
            Warning::raise(WarningKind::Input, printable(&message), remedy)
        };
        catalog.warnings = checkpoint.doubts.into_iter().chain(doubts).map(raise).collect();

        let other_tensors = checkpoint.tensors.into_iter().filter_map(|tensor| {
            let Role::Left(reason) = tensor.role else { return None };
            Some(OtherTensor {
                name: tensor.name,
                dtype: tensor.dtype,
                shape: tensor.shape,
                bytes: tensor.extent.bytes as u64,
                reason,
            })
        });
        let (format, shards) = (checkpoint.format, checkpoint.shards);
        let other_tensors = other_tensors.collect();
        Self {
            format,
            shards,
            catalog,
            extents,
            other_tensors,
            direct_reads: true,
            missing_content: None,
            experts_per_token: checkpoint.declared.experts_per_token,
            trained_context: checkpoint.declared.trained_context,
            attention: checkpoint.declared.attention,
        }
    }

    /// Sets whether a load, and a store's misses, read around the page cache what they do not find
    /// there. On, the default, is faster from a cold disk and keeps no second copy in RAM; off
    /// leaves the files cached for the next start.
    ///
    /// Only Linux has direct reads, and not on every file system. A load also reads through the
    /// page cache if the user neither owns nor may write the file, because Linux then does not tell
    /// what is cached.
    #[must_use]
    pub fn direct_reads(self, direct_reads: bool) -> Self {
        Self { direct_reads, ..self }
    }

    pub(crate) fn reads_directly(&self) -> bool {
        self.direct_reads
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

    /// All the tensors that are left to the engine, in the order of their names.
    pub fn other_tensors(&self) -> &[OtherTensor] {
        &self.other_tensors
    }

    /// What was doubtful about the files. These were logged, and are in the report of a load.
    pub fn warnings(&self) -> &[Warning] {
        &self.catalog.warnings
    }

    /// Why [`open`](Self::open) refuses a model that [`inspect`](Self::inspect) opened, if it does.
    pub fn missing_content(&self) -> Option<&str> {
        self.missing_content.as_deref()
    }

    /// Where part number `part` of `expert` lies.
    pub fn location(&self, expert: ExpertId, part: usize) -> Result<Location<'_>> {
        let (shard, offset) = self.find(expert, part, 0, 0)?;
        Ok(Location { file: shard.path(), offset })
    }

    /// Reads for a store that had no room for the expert in RAM, and so has none for a copy in the
    /// page cache either.
    pub(crate) fn read_miss(&self, file: usize, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let shard = &self.shards[file];
        if self.direct_reads { shard.read_miss(offset, into) } else { shard.read(offset, into) }
    }

    /// The file, if [`read_miss`](Self::read_miss) would get those bytes by a direct read.
    pub(crate) fn open_cold(&self, file: usize, offset: u64, len: usize) -> Option<DirectFile> {
        self.direct_reads.then(|| self.shards[file].open_cold(offset, len)).flatten()
    }

    /// For each part of the catalog's expert at `index`: its file's position, and its bytes there.
    pub(crate) fn extents(&self, index: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let bytes = |it: &Extent| it.offset as usize..it.offset as usize + it.bytes;
        self.extents[index].iter().map(move |extent| (extent.shard, bytes(extent)))
    }

    pub(crate) fn map_file(&self, position: usize, huge_pages: bool) -> io::Result<MappedFile> {
        self.shards[position].map(huge_pages)
    }

    /// Looks once at each file that has a part of `experts`.
    pub(crate) fn check_unchanged(&self, experts: impl Iterator<Item = ExpertId>) -> Result<()> {
        let mut seen = BTreeSet::new();
        for expert in experts {
            let extents = self.extents[self.catalog.index_of(expert)?].iter();
            for extent in extents.filter(|extent| seen.insert(extent.shard)) {
                self.shards[extent.shard].check().map_err(|cause| Error::Read { expert, cause })?;
            }
        }
        Ok(())
    }

    /// Checks `bytes` that were read at `offset` from the file of [`open_cold`](Self::open_cold).
    pub(crate) fn check_read(&self, file: usize, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.shards[file].check_read(offset, bytes)
    }

    /// Probes for missing content the catalog's experts at `indexes`, which only a device will read.
    pub(crate) fn check_in_place(&self, indexes: &[usize], threads: usize) -> Result<()> {
        let stride = (self.catalog.bytes() / IN_PLACE_PROBES).clamp(zeros::PAGE, MAX_PROBE_STRIDE);
        let mut probes = Vec::new();
        for &index in indexes {
            for extent in &self.extents[index] {
                let probed = extent.offset.next_multiple_of(stride)..extent.range().end;
                if !probed.is_empty() {
                    probes.push((extent.shard, self.catalog.experts()[index].id, probed));
                }
            }
        }
        probes.sort_by_key(|&(shard, ..)| shard);
        // Each probe is a system call, and on one thread they would add a fifth to the load.
        let share_len = probes.len().div_ceil(threads).max(1);
        let shares = probes.chunk_by(|a, b| a.0 == b.0).flat_map(|run| run.chunks(share_len));
        let probe = |share: &[(usize, ExpertId, Range<u64>)]| {
            let (shard, mut expert, _) = share[0];
            let ranges = share.iter().inspect(|it| expert = it.1).map(|it| it.2.clone());
            let checked = self.shards[shard].check_samples(ranges, stride);
            checked.map_err(|cause| Error::Read { expert, cause })
        };
        hostpin_hal::threads::try_map(threads, shares, probe).map(drop)
    }

    fn find_to_read(
        &self,
        id: ExpertId,
        part: usize,
        offset: usize,
        len: usize,
    ) -> io::Result<(&Shard, u64)> {
        if let Some(cause) = self.missing_content() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        let found = self.find(id, part, offset, len);
        found.map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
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
        let (shard, offset) = self.find_to_read(id, part, offset, into.len())?;
        shard.read(offset, into)
    }

    fn read_once(
        &self,
        id: ExpertId,
        part: usize,
        offset: usize,
        into: &mut [u8],
    ) -> io::Result<()> {
        let (shard, offset) = self.find_to_read(id, part, offset, into.len())?;
        if self.direct_reads { shard.read_once(offset, into) } else { shard.read(offset, into) }
    }

    fn model(&self) -> Option<&Model> {
        Some(self)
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

/// The catalog, and for each of its experts the extents of the parts.
type Experts = (Catalog, Vec<Vec<Extent>>);

fn cut(checkpoint: &mut Checkpoint) -> Result<Experts> {
    experts::catalog(checkpoint).map_err(|cause| checkpoint.refusal(cause))
}

fn check_content(checkpoint: &mut Checkpoint) -> Result<()> {
    content::check(checkpoint)?;
    let stale_marks = content::check_marked(checkpoint)?;
    checkpoint.doubts.extend(stale_marks);
    Ok(())
}

fn read_headers(path: &Path) -> Result<Checkpoint> {
    if path.is_dir() { folder::open(path) } else { open_file(path) }
}
