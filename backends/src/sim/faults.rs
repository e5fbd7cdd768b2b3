//! Counting calls, and failing the chosen ones.

use std::collections::BTreeMap;

use hostpin_hal::{Error, Result, Route};

/// A kind of driver call, named after the trait method. Both ways to register count as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant is the method of the same name")]
pub enum Call {
    Allocate,
    Free,
    Register,
    Unregister,
    DeviceAlias,
    AllocateDevice,
    FreeDevice,
    FreeVram,
    CreateQueue,
    Upload,
    Download,
    Zero,
    Record,
    WaitFor,
    IsDone,
    Wait,
    ReserveAddresses,
    FreeAddresses,
    MapPages,
    UnmapPages,
    CreateStream,
    Launch,
    SharePages,
    UnsharePages,
    CopyWithin,
}

/// A pin that a [rule](super::Sim::refuse_pins) may refuse.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PinRequest {
    /// The bytes asked for.
    pub len: usize,
    /// How they would be pinned.
    pub route: Route,
    /// The bytes that are pinned already.
    pub pinned_bytes: usize,
    /// The chunks that hold them.
    pub pinned_chunks: usize,
}

type Rule = Box<dyn FnMut(&PinRequest) -> bool + Send>;

#[derive(Default)]
pub(super) struct Faults {
    counts: BTreeMap<Call, u64>,
    /// By the number of calls that come before the one that fails.
    pub once: BTreeMap<u64, Error>,
    pub always: BTreeMap<Call, Box<dyn Fn() -> Error + Send>>,
    pub refuse: Option<Rule>,
    pub no_registering: bool,
    pub no_read_only: bool,
    pub no_mapping: bool,
    pub no_kernels: bool,
    pub lost: bool,
}

pub(super) fn refused(call: &'static str) -> Error {
    Error::Refused { call, code: 2 }
}

impl Faults {
    pub fn total(&self) -> u64 {
        self.counts.values().sum()
    }

    pub fn count(&self, call: Call) -> u64 {
        self.counts.get(&call).copied().unwrap_or(0)
    }

    /// Counts a call and decides its fate.
    pub fn enter(&mut self, call: Call) -> Result<()> {
        let once = self.once.remove(&self.total());
        *self.counts.entry(call).or_default() += 1;
        self.check_device()?;
        once.or_else(|| self.always.get(&call).map(|error| error())).map_or(Ok(()), Err)
    }

    pub fn check_device(&self) -> Result<()> {
        if self.lost { Err(Error::DeviceLost { call: "the simulator", code: 719 }) } else { Ok(()) }
    }

    pub fn admit(&mut self, request: &PinRequest) -> Result<()> {
        if request.route == Route::Register && self.no_registering {
            return Err(Error::Unsupported("registering host memory"));
        }
        if self.refuse.as_mut().is_some_and(|rule| rule(request)) {
            return Err(refused("the simulator's pin"));
        }
        Ok(())
    }
}
