//! Where experts' bytes come from.

use std::io;

use crate::{Catalog, ExpertId, Model};

/// A model's experts and a way to read them.
///
/// An engine with its own packing implements this and needs none of the file readers.
pub trait ExpertSource: Send + Sync {
    /// The experts and their parts. The answer never changes.
    fn catalog(&self) -> &Catalog;

    /// Fills all of `into` from one part of an expert, starting `offset` bytes into the part.
    /// Many threads call this at once.
    fn read(&self, expert: ExpertId, part: usize, offset: usize, into: &mut [u8])
    -> io::Result<()>;

    /// Like [`read`](Self::read), for bytes that are loaded and then kept, so that caching them
    /// again would be a waste.
    fn read_once(
        &self,
        expert: ExpertId,
        part: usize,
        offset: usize,
        into: &mut [u8],
    ) -> io::Result<()> {
        self.read(expert, part, offset, into)
    }

    /// The model, if this source has its catalog and gives its bytes. A store then reads its misses
    /// from the model's files, around the page cache, and can pin them in place.
    fn model(&self) -> Option<&Model> {
        None
    }
}
