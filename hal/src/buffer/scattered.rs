//! An image whose bytes lie in several places of pinned memory.

use std::{ops::Range, ptr::NonNull, sync::Arc};

use super::{HostBuffer, Registration, pages::Pages};
use crate::{Backend, Error, Result, kernel::abi};

/// Pieces of pinned memory that are copied to the device end to end. It keeps them pinned, and
/// never reads them: they may be pages of a file that has shrunk.
#[derive(Clone, Default)]
pub struct Scattered {
    pieces: Vec<(Owner, Range<usize>)>,
    len: usize,
}

#[derive(Clone)]
enum Owner {
    Registration(Arc<Registration>),
    Buffer(Arc<HostBuffer>),
}

impl Owner {
    fn pages(&self) -> &Pages {
        match self {
            Self::Registration(registration) => registration.pages(),
            Self::Buffer(buffer) => buffer.pages(),
        }
    }
}

impl Scattered {
    /// A piece of a registration must be longer than this. A driver may read a short copy's source
    /// with the CPU, which is a bus error once the file has shrunk. CUDA does at 16 KiB and not at
    /// 32, whichever call it gets.
    pub const SHORT: usize = 64 << 10;

    /// Appends the bytes at `addresses` of a registration. The device gets what they hold when it
    /// copies them.
    pub fn push(&mut self, from: &Arc<Registration>, addresses: Range<usize>) -> Result<()> {
        if addresses.len() <= Self::SHORT {
            return Err(Error::Invalid(format!(
                "a short piece at {addresses:x?} of a registration"
            )));
        }
        self.append(Owner::Registration(from.clone()), from.addresses(), addresses)
    }

    /// Appends a `part` of a buffer.
    pub fn push_buffer(&mut self, from: &Arc<HostBuffer>, part: Range<usize>) -> Result<()> {
        let at = |offset: usize| from.start().addr().get().saturating_add(offset);
        self.append(
            Owner::Buffer(from.clone()),
            at(0)..at(from.len()),
            at(part.start)..at(part.end),
        )
    }

    /// The bytes of all pieces.
    pub fn size(&self) -> usize {
        self.len
    }

    fn append(&mut self, owner: Owner, all: Range<usize>, piece: Range<usize>) -> Result<()> {
        if piece.is_empty() || piece.start < all.start || piece.end > all.end {
            return Err(Error::Invalid(format!("a piece at {piece:x?} of memory at {all:x?}")));
        }
        self.len += piece.len();
        match self.pieces.last_mut() {
            Some((last, before))
                if before.end == piece.start && std::ptr::eq(last.pages(), owner.pages()) =>
            {
                before.end = piece.end;
            }
            _ => self.pieces.push((owner, piece)),
        }
        Ok(())
    }

    /// Each piece's first byte and length.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (NonNull<u8>, usize)> {
        self.pieces.iter().map(|(owner, piece)| {
            let pages = owner.pages();
            // SAFETY: the piece lies in its owner's pages.
            (unsafe { pages.start.add(piece.start - pages.addresses().start) }, piece.len())
        })
    }

    /// The pieces as the kernels of `backend` see them, if those can read the lines around each.
    pub(crate) fn aliases_on(&self, backend: &Arc<dyn Backend>) -> Option<Vec<abi::Piece>> {
        let alias = |(owner, piece): &(Owner, Range<usize>)| {
            let (first, all) = (owner.pages().alias_on(backend)?, owner.pages().addresses());
            let from = first + (piece.start - all.start) as u64;
            let is_whole = (first as usize | all.len()).is_multiple_of(abi::LINE);
            is_whole.then_some(abi::Piece { from, len: piece.len() as u64 })
        };
        self.pieces.iter().map(alias).collect()
    }
}
