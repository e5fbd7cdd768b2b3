//! Whether the whole card's figure for free memory can be believed.
//!
//! A driver may answer a process that lacks some privilege with a constant, and no error. So a
//! figure counts only once it has shown that it sees memory in use.

use std::sync::Arc;

use hostpin_hal::{Backend, DeviceBuffer, Queue, Result, Transfer};

/// The size of the test allocation: more than a driver serves from memory that it holds already.
const PROBE_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(super) enum Reliability {
    #[default]
    Untested,
    /// The figure kept this value while we allocated. It counts as reliable once it shows any
    /// other.
    StuckAt(u64),
    Reliable,
}

impl Reliability {
    /// Whether the card's free bytes, `card`, can be believed. `runtime` is the runtime's figure at
    /// the same time. If the two do not settle it, this allocates on `backend` for a moment and
    /// calls `read` for the card's figure again.
    pub fn is_reliable(
        &mut self,
        (runtime, card): (u64, u64),
        backend: impl FnOnce() -> Arc<dyn Backend>,
        read: impl FnOnce() -> Option<u64>,
    ) -> bool {
        *self = match *self {
            Self::Reliable => Self::Reliable,
            Self::StuckAt(bytes) if bytes == card => Self::StuckAt(bytes),
            Self::StuckAt(_) => Self::Reliable,
            // The figure sees memory in use that the runtime does not. An eighth is more than the
            // two disagree about the card's size.
            Self::Untested if card < runtime - runtime / 8 => Self::Reliable,
            Self::Untested if card < 2 * PROBE_BYTES => Self::Untested,
            Self::Untested => match probe(&backend(), read) {
                Ok(Some(during)) if during == card => Self::StuckAt(card),
                Ok(Some(_)) => Self::Reliable,
                Ok(None) | Err(_) => Self::Untested,
            },
        };
        !matches!(self, Self::StuckAt(_))
    }
}

/// Reads the card's figure while we hold an allocation. The allocation is written first, since some
/// drivers take the memory only then.
fn probe(backend: &Arc<dyn Backend>, read: impl FnOnce() -> Option<u64>) -> Result<Option<u64>> {
    let mut memory = Transfer::new(DeviceBuffer::allocate(backend, PROBE_BYTES as usize)?);
    Queue::new(backend)?.zero(&mut memory)?;
    memory.wait()?;
    Ok(read())
}
