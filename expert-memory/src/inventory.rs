//! The experts that one load holds, their ranking, and the layout of each in memory.
//!
//! An expert has the same layout on the host and on the device, so it moves as one copy. Inside
//! the crate an expert is its index in the catalog.

use std::{iter, ops::Range, ptr, sync::Arc};

use hostpin_hal::os::{DataFile, DirectFile};

use crate::{Config, Error, Expert, ExpertId, ExpertSource, Model, Result, Warning};

/// Each part starts on a multiple of this, as GPU kernels expect of a tensor.
pub(crate) const PART_ALIGNMENT: usize = 256;

/// Why bytes are read from the source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    Load,
    Miss,
    /// A miss that nobody waits for yet.
    Ahead,
}

/// Bytes of a file that are not in the page cache.
pub(crate) struct ColdBytes {
    pub file: DirectFile,
    pub offset: u64,
    pub len: usize,
}

pub(crate) struct Inventory {
    source: Arc<dyn ExpertSource>,
    tail_padding: usize,
    /// Bytes in memory, padding included. Zero for an expert outside the chosen subset.
    sizes: Vec<usize>,
    largest: usize,
    /// The chosen experts, hottest first.
    ranking: Vec<usize>,
    warnings: Vec<Warning>,
    /// The experts have no bytes, so memory for them stays untouched.
    pub is_rehearsal: bool,
}

impl Inventory {
    pub fn new(source: Arc<dyn ExpertSource>, config: &Config) -> Result<Self> {
        config.validate()?;
        let catalog = source.catalog();
        if source.model().is_some_and(|model| {
            !ptr::eq(model.catalog(), catalog) && model.catalog().experts() != catalog.experts()
        }) {
            return Err(Error::Invalid("the source names a model that has other experts".into()));
        }
        if let Some(cause) = source.model().and_then(Model::missing_content) {
            return Err(Error::Invalid(cause.into()));
        }
        let mut sizes = vec![0; catalog.experts().len()];
        let chosen: Vec<usize> = match &config.experts {
            Some(ids) => ids.iter().map(|&id| catalog.index_of(id)).collect::<Result<_>>()?,
            None => (0..sizes.len()).collect(),
        };
        if chosen.is_empty() {
            return Err(Error::Invalid("the subset of experts to hold is empty".into()));
        }
        for index in chosen {
            let parts = catalog.experts()[index].parts.iter();
            sizes[index] = parts.map(|part| stride(part.bytes, config.tail_padding)).sum();
        }
        let ranking = config.profile.rank(catalog)?.into_iter().map(|id| catalog.index_of(id));
        let mut ranking = ranking.collect::<Result<Vec<_>>>()?;
        ranking.retain(|&index| sizes[index] > 0);
        let warnings = catalog.warnings.iter().chain(&config.profile.warning).cloned().collect();
        let largest = sizes.iter().copied().max().unwrap_or(0);
        Ok(Self {
            source,
            tail_padding: config.tail_padding,
            sizes,
            largest,
            ranking,
            warnings,
            is_rehearsal: config.is_rehearsal,
        })
    }

    /// What was logged when the model and the profile were opened, for the load's report.
    pub fn warnings(&self) -> Vec<Warning> {
        self.warnings.clone()
    }

    pub fn source(&self) -> &Arc<dyn ExpertSource> {
        &self.source
    }

    pub fn ranking(&self) -> &[usize] {
        &self.ranking
    }

    /// The chosen experts, in the order of the catalog.
    pub fn held(&self) -> impl Iterator<Item = usize> {
        (0..self.sizes.len()).filter(|&index| self.sizes[index] > 0)
    }

    /// One more than the largest index.
    pub fn capacity(&self) -> usize {
        self.sizes.len()
    }

    pub fn index_of(&self, id: ExpertId) -> Result<usize> {
        let index = self.source.catalog().index_of(id)?;
        if self.sizes[index] == 0 { Err(Error::UnknownExpert(id)) } else { Ok(index) }
    }

    /// One of the held experts of `layer`.
    pub fn any_of_layer(&self, layer: u32) -> Result<usize> {
        self.of_layer(layer).next().ok_or_else(|| Error::no_layer(layer))
    }

    /// The held experts of `layer`, by id.
    pub fn of_layer(&self, layer: u32) -> impl Iterator<Item = usize> {
        let experts = self.source.catalog().experts();
        let from_first = experts.partition_point(|expert| expert.id.layer < layer)..experts.len();
        let of_layer = from_first.take_while(move |&index| self.layer(index) == layer);
        of_layer.filter(|&index| self.sizes[index] > 0)
    }

    pub fn expert(&self, index: usize) -> &Expert {
        &self.source.catalog().experts()[index]
    }

    pub fn layer(&self, index: usize) -> u32 {
        self.expert(index).id.layer
    }

    pub fn size(&self, index: usize) -> usize {
        self.sizes[index]
    }

    pub fn sizes(&self, experts: &[usize]) -> Vec<usize> {
        experts.iter().map(|&index| self.sizes[index]).collect()
    }

    pub fn largest(&self) -> usize {
        self.largest
    }

    pub fn total(&self) -> u64 {
        self.sizes.iter().map(|&size| size as u64).sum()
    }

    /// Where each part lies in the expert's memory.
    pub fn parts(&self, index: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let mut next = 0;
        self.expert(index).parts.iter().map(move |part| {
            let start = next;
            next += stride(part.bytes, self.tail_padding);
            start..start + part.bytes
        })
    }

    /// Where each part lies together with the zeros after it.
    pub fn padded_parts(&self, index: usize) -> impl Iterator<Item = Range<usize>> {
        self.parts(index).map(|part| part.start..part.start + stride(part.len(), self.tail_padding))
    }

    /// Fails if a file of these experts is no longer the one that was opened.
    pub fn check_unchanged(&self, experts: &[usize]) -> Result<()> {
        let model = self.source.model().filter(|_| !experts.is_empty());
        model.map_or(Ok(()), |it| it.check_unchanged(experts.iter().map(|&at| self.expert(at).id)))
    }

    /// Cuts a `window` on the expert's image into even reads of about `most` bytes, none of which
    /// has bytes of two stretches.
    pub fn reads(&self, index: usize, window: Range<usize>, most: usize) -> Vec<Range<usize>> {
        let starts = self.stretches(index, Reading::Miss).map(|stretch| stretch.image.start);
        let inner = starts.filter(|&start| window.start < start && start < window.end);
        let (mut reads, mut start) = (Vec::new(), window.start);
        for end in inner.chain([window.end]) {
            let len = end - start;
            let even = len.div_ceil(len.div_ceil(most).max(1)).max(1);
            reads.extend((start..end).step_by(even).map(|at| at..end.min(at + even)));
            start = end;
        }
        reads
    }

    /// The bytes to skip from `address`, so that the disk can write the expert's image from
    /// `offset` on straight to there.
    pub fn skew(&self, index: usize, offset: usize, address: usize) -> usize {
        let stretches = self.stretches(index, Reading::Miss);
        match stretches.take_while(|stretch| stretch.image.start <= offset).last() {
            Some(Stretch { image, in_file: Some((_, start)), .. }) => {
                (start + (offset - image.start)).wrapping_sub(address) % DataFile::BLOCK
            }
            _ => 0,
        }
    }

    /// Where a `window` on the expert's image lies, if a miss would get it by one read from the disk.
    pub fn cold_bytes(&self, index: usize, window: Range<usize>) -> Option<ColdBytes> {
        let (file, offset, len) = self.in_one_stretch(index, window)?;
        Some(ColdBytes { file: self.source.model()?.open_cold(file, offset, len)?, offset, len })
    }

    /// Fails if `bytes`, read as the [`cold_bytes`](Self::cold_bytes) of `window`, may not be the
    /// model's: the file has changed, or they have not been downloaded.
    pub fn check_cold_bytes(&self, index: usize, window: Range<usize>, bytes: &[u8]) -> Result<()> {
        let Some((model, (file, offset, _))) =
            self.source.model().zip(self.in_one_stretch(index, window))
        else {
            return self.check_unchanged(&[index]);
        };
        let expert = self.expert(index).id;
        model.check_read(file, offset, bytes).map_err(|cause| Error::Read { expert, cause })
    }

    /// The file's position, the offset there and the length, if one read gives all of `window`.
    fn in_one_stretch(&self, index: usize, window: Range<usize>) -> Option<(usize, u64, usize)> {
        let stretches = self.stretches(index, Reading::Miss);
        let Stretch { image, in_file, .. } =
            stretches.take_while(|it| it.image.start < window.end).last()?;
        let (file, start) = in_file.filter(|_| image.contains(&window.start))?;
        let offset = (start + window.start - image.start) as u64;
        Some((file, offset, image.end.min(window.end) - window.start))
    }

    /// Fills `into` with the expert's memory image from `offset` on, zeroing the padding.
    pub fn read(&self, index: usize, offset: usize, into: &mut [u8], how: Reading) -> Result<()> {
        if self.is_rehearsal {
            return Ok(());
        }
        let expert = self.expert(index).id;
        let window = offset..offset + into.len();
        let local = |at: usize| at.clamp(window.start, window.end) - offset;
        let mut written = 0;
        for Stretch { image, part, in_file } in self.stretches(index, how) {
            let (start, end) = (local(image.start), local(image.end));
            into[written..start].fill(0);
            written = end;
            if start < end {
                let (skip, bytes) = (offset + start - image.start, &mut into[start..end]);
                match self.source.model().zip(in_file) {
                    Some((model, (file, at))) => model.read_miss(file, (at + skip) as u64, bytes),
                    None if how == Reading::Load => {
                        self.source.read_once(expert, part, skip, bytes)
                    }
                    None => self.source.read(expert, part, skip, bytes),
                }
                .map_err(|cause| Error::Read { expert, cause })?;
            }
        }
        into[written..].fill(0);
        Ok(())
    }

    /// The expert's parts. For a miss from a model's files, neighbours there are one stretch.
    fn stretches(&self, index: usize, how: Reading) -> impl Iterator<Item = Stretch> {
        let model = self.source.model().filter(|_| how != Reading::Load);
        let mut extents = model.into_iter().flat_map(move |model| model.extents(index));
        let stretch = move |(part, image)| {
            let in_file = extents.next().map(|(file, bytes)| (file, bytes.start));
            Stretch { image, part, in_file }
        };
        let mut parts = self.parts(index).enumerate().map(stretch).peekable();
        iter::from_fn(move || {
            let mut stretch = parts.next()?;
            while let Some(next) = parts.next_if(|next| stretch.is_followed_by(next)) {
                stretch.image.end = next.image.end;
            }
            Some(stretch)
        })
    }
}

/// Bytes of an expert's image that one read can give.
struct Stretch {
    image: Range<usize>,
    /// The first of its parts.
    part: usize,
    /// The position of its file, and where it starts there.
    in_file: Option<(usize, usize)>,
}

impl Stretch {
    fn is_followed_by(&self, next: &Self) -> bool {
        let end = self.in_file.map(|(file, start)| (file, start + self.image.len()));
        self.image.end == next.image.start && end.is_some() && end == next.in_file
    }
}

fn stride(part_bytes: usize, tail_padding: usize) -> usize {
    (part_bytes + tail_padding).next_multiple_of(PART_ALIGNMENT)
}
