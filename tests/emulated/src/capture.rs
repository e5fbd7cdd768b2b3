//! Graph capture, which CUDA and HIP share. Nothing is recorded: a capture only survives or breaks.

use std::{
    cell::Cell,
    collections::BTreeMap,
    thread::{self, ThreadId},
};

use crate::gpu::{Fault, Gpu, Outcome, require};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

#[derive(Default)]
pub struct Captures {
    /// By stream.
    active: BTreeMap<usize, Capture>,
    /// The stream on which each event was last recorded.
    origins: BTreeMap<usize, usize>,
}

struct Capture {
    mode: u32,
    thread: ThreadId,
    is_broken: bool,
}

pub fn exchange_mode(mode: &mut u32) -> Outcome {
    require(*mode <= RELAXED, "no such mode")?;
    *mode = MODE.replace(*mode);
    Ok(())
}

impl Captures {
    pub fn begin(&mut self, stream: usize, mode: u32) -> Outcome {
        let capture = Capture { mode, thread: thread::current().id(), is_broken: false };
        require(self.active.insert(stream, capture).is_none(), "the stream is capturing already")
    }

    pub fn end(&mut self, stream: usize) -> Outcome {
        require(self.active.remove(&stream).is_some_and(|it| !it.is_broken), "a broken capture")
    }

    /// None, active or invalidated.
    pub fn status(&self, stream: usize) -> u32 {
        self.active.get(&stream).map_or(0, |capture| 1 + u32::from(capture.is_broken))
    }

    /// A real driver would capture a recording or a copy, and its event or bytes would never come.
    pub fn outside(&mut self, stream: usize) -> Outcome {
        let Some(capture) = self.active.get_mut(&stream) else { return Ok(()) };
        capture.is_broken = true;
        Err(Fault::Breach("the stream is capturing".into()))
    }

    pub fn record(&mut self, event: usize, stream: usize) -> Outcome {
        self.outside(stream)?;
        self.origins.insert(event, stream);
        Ok(())
    }

    /// AMD's runtime takes an event for a captured one if its stream is capturing now.
    pub fn outside_origin(&mut self, event: usize) -> Outcome {
        self.origins.get(&event).copied().map_or(Ok(()), |stream| self.outside(stream))
    }
}

impl Gpu {
    /// Checks a call that the headers name "potentially unsafe" against this thread's mode.
    pub fn unsafe_in_capture(&mut self) -> Outcome<&mut Self> {
        let mut allowed = true;
        for capture in self.captures.active.values_mut() {
            let is_ours = capture.thread == thread::current().id() && capture.mode != RELAXED;
            let is_global = capture.mode == GLOBAL && MODE.get() == GLOBAL;
            if MODE.get() != RELAXED && (is_ours || is_global) {
                (capture.is_broken, allowed) = (true, false);
            }
        }
        require(allowed, "a capture forbids this call").map(|()| self)
    }
}
