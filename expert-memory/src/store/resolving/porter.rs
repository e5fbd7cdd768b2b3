//! The thread that enqueues a step's write-backs while the step runs.
//!
//! A long download starves the kernel's reads of the link, and short ones with pauses between them
//! hardly do. Those take many driver calls, which the engine's thread has no time for.

use std::{
    mem,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread,
};

use hostpin_hal as hal;

use crate::{
    Result,
    store::{Shared, placement::WriteBack},
};

const PIECE: usize = 256 << 10;
/// Pieces are made longer to stay near this many in one step.
const PIECES: usize = 512;

/// The thread owns nothing between errands, and ends when this is dropped.
pub(super) struct Porter {
    errands: Sender<(Arc<Shared>, Vec<WriteBack>)>,
    answers: Receiver<Result<()>>,
    is_out: bool,
}

impl Porter {
    pub fn start() -> Result<Self> {
        let (errands, inbox) = mpsc::channel::<(Arc<Shared>, Vec<WriteBack>)>();
        let (outbox, answers) = mpsc::channel();
        let run = move || {
            for (store, write_backs) in inbox {
                let sizes = write_backs.iter().map(|it| store.cache.inventory.size(it.expert));
                let piece = sizes.sum::<usize>().div_ceil(PIECES).next_multiple_of(PIECE);
                let answer = store.cache.write_back(&write_backs, Some(piece));
                drop(store);
                let _ = outbox.send(answer);
            }
        };
        let thread = thread::Builder::new().name("hostpin-porter".into()).spawn(run);
        thread.map_err(|cause| hal::Error::Os { call: "starting a thread", cause })?;
        Ok(Self { errands, answers, is_out: false })
    }

    pub fn send(&mut self, store: &Arc<Shared>, write_backs: Vec<WriteBack>) {
        self.is_out =
            !write_backs.is_empty() && self.errands.send((store.clone(), write_backs)).is_ok();
    }

    /// Waits until the write-backs are enqueued, and not until they are over.
    pub fn wait(&mut self) -> Result<()> {
        match mem::take(&mut self.is_out) {
            true => self.answers.recv().expect("only a backend that panics ends the thread"),
            false => Ok(()),
        }
    }
}
