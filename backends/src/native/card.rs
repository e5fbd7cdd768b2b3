//! Whether the whole card's figure for free memory can be believed.
//!
//! A driver may answer a process that lacks some privilege with a constant, and no error. So a
//! figure counts only once it has shown that it sees memory in use.

use std::sync::Arc;

use hostpin_hal::{Backend, DeviceBuffer, Queue, Result, Transfer};

/// More than a driver serves from memory that it has already.
const PROBE_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(super) enum Trust {
    #[default]
    Untried,
    /// It stayed at this value through an allocation of ours. Any other value redeems it.
    StillAt(u64),
    Earned,
}

impl Trust {
    /// Whether to believe `card`, which was read together with `runtime`. If it must, this
    /// allocates on `backend` for a moment, and has `read` give the card's figure again.
    pub fn believes(
        &mut self,
        (runtime, card): (u64, u64),
        backend: impl FnOnce() -> Arc<dyn Backend>,
        read: impl FnOnce() -> Option<u64>,
    ) -> bool {
        *self = match *self {
            Self::Earned => Self::Earned,
            Self::StillAt(bytes) if bytes == card => Self::StillAt(bytes),
            Self::StillAt(_) => Self::Earned,
            // It sees what the runtime does not, by more than the two differ on the card's size.
            Self::Untried if card < runtime - runtime / 8 => Self::Earned,
            Self::Untried if card < 2 * PROBE_BYTES => Self::Untried,
            Self::Untried => match probe(&backend(), read) {
                Ok(Some(during)) if during == card => Self::StillAt(card),
                Ok(Some(_)) => Self::Earned,
                Ok(None) | Err(_) => Self::Untried,
            },
        };
        !matches!(self, Self::StillAt(_))
    }
}

/// The figure while we hold memory. That is written first, since some drivers take it only then.
fn probe(backend: &Arc<dyn Backend>, read: impl FnOnce() -> Option<u64>) -> Result<Option<u64>> {
    let mut memory = Transfer::new(DeviceBuffer::allocate(backend, PROBE_BYTES as usize)?);
    Queue::new(backend)?.zero(&mut memory)?;
    memory.wait()?;
    Ok(read())
}
