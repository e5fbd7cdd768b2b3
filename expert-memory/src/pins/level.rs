//! The wording of a downgrade, which depends on the layer of the library that an engine uses.

use crate::{
    Error, Tally,
    warning::{experts_are, human},
};

/// The layer of the library that an engine uses.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Pins,
    Complement,
    Store,
}

impl Level {
    pub(super) fn not_pinned(self, cause: &str) -> Error {
        let memory = if matches!(self, Self::Pins) { "blocks" } else { "experts in RAM" };
        Error::NotPinned(format!("not all of the {memory} could be pinned: {cause}"))
    }

    pub(super) fn unpinned(self, tally: Tally) -> String {
        let experts_are = experts_are(tally.experts);
        match self {
            Self::Pins => "copies from the rest are several times slower".into(),
            Self::Complement => {
                format!("{experts_are} in ordinary RAM, from which copies are several times slower")
            }
            Self::Store => format!(
                "{experts_are} in ordinary RAM, from which copies are slower and take CPU time"
            ),
        }
    }

    pub(super) fn left_out(self, tally: Tally) -> String {
        let (experts_are, bytes) = (experts_are(tally.experts), human(tally.bytes));
        match self {
            Self::Pins => format!("{bytes} is left out"),
            Self::Complement => format!("{experts_are} not loaded ({bytes})"),
            Self::Store => {
                format!("{experts_are} left in the file ({bytes}), to be read when needed")
            }
        }
    }
}
