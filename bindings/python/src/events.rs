//! The libraries' `tracing` events as Python's warnings and log records.
//!
//! Events are queued and delivered when the call returns. A thread that asked for the GIL while it
//! held one of the store's locks could deadlock with one that holds the GIL and wants that lock.

use std::{
    fmt::{self, Write},
    mem,
};

use expert_memory::hal::os::PerProcess;
use pyo3::prelude::*;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

use crate::{
    error::OrRaise,
    interpreter::{self, function},
};

static QUEUE: PerProcess<Vec<(Level, String)>> = PerProcess::new();

/// Starts queueing. The module has a `tracing` of its own, so no other extension is affected.
pub fn collect() {
    // It fails only if the module is imported a second time, when the collector is in place.
    let _ = tracing::subscriber::set_global_default(Collector);
}

/// Runs a call of the libraries without the GIL, and delivers what it had to say.
pub fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> expert_memory::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(work);
    deliver(py)?;
    result.or_raise()
}

fn deliver(py: Python<'_>) -> PyResult<()> {
    let events = mem::take(&mut *QUEUE.lock());
    for (level, text) in events {
        if level <= Level::WARN {
            let category = function(py, "hostpin._errors", "DowngradeWarning")?;
            interpreter::call(&function(py, "warnings", "warn")?, (text, category))?;
        } else {
            let logger = interpreter::call(&function(py, "logging", "getLogger")?, ("hostpin",))?;
            let log = logger.getattr(if level == Level::INFO { "info" } else { "debug" })?;
            interpreter::call(&log, (text,))?;
        }
    }
    Ok(())
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        QUEUE.lock().push((*event.metadata().level(), text));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
