//! The stand-in engine, which resolves in the best way that its backend has and checks every slot.

use std::{fmt, sync::Arc};

use anyhow::Result;
use expert_memory::{IdWidth, Store};
use hostpin_decoder::{Decoder, Options, Sums};
use hostpin_hal::{Backend, Queue};

use crate::replay::{LAYERS, Noise};

/// The ids of one layer.
pub const WIDTH: usize = 5;

pub type Ids = [[i64; WIDTH]; LAYERS as usize];

/// How a step runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Graph,
    Launches,
    Host,
}

impl Way {
    pub fn of(decoder: &Decoder, store: &Store) -> Self {
        if decoder.is_graph() {
            Self::Graph
        } else if store.can_capture() {
            Self::Launches
        } else {
            Self::Host
        }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Graph => "as a graph",
            Self::Launches => "as plain launches",
            Self::Host => "by the host",
        })
    }
}

pub fn new(backend: &Arc<dyn Backend>, store: &Store) -> Result<Decoder> {
    with_width(backend, store, WIDTH)
}

pub fn with_width(backend: &Arc<dyn Backend>, store: &Store, width: usize) -> Result<Decoder> {
    let mut options = Options::new(store, width, IdWidth::Bits64);
    let stream = if store.can_capture() {
        Queue::for_kernels(backend)?
    } else {
        options.sums = Sums::ByHost(backend.create_queue()?);
        Queue::new(backend)?
    };
    let mut decoder = Decoder::new(store, &stream, options)?;
    decoder.capture()?;
    Ok(decoder)
}

/// Runs a step, and returns the error with which it finished. If there is none, every slot was right.
pub fn try_step(
    decoder: &mut Decoder,
    source: &Noise,
    ids: &Ids,
) -> Result<Option<expert_memory::Error>> {
    if let Err(error) = decoder.start_step(ids)?.finish() {
        return Ok(Some(error));
    }
    for lookup in decoder.lookups()? {
        decoder.check(&lookup, source)?;
    }
    Ok(None)
}

/// Runs a step that must succeed.
pub fn step(decoder: &mut Decoder, source: &Noise, ids: &Ids) -> Result<()> {
    try_step(decoder, source, ids)?.map_or(Ok(()), |error| Err(error.into()))
}
