//! Giving Python a turn during a long call: its signal handlers, then the caller's callback.

use std::{
    ops::ControlFlow,
    sync::{Arc, mpsc},
};

use expert_memory::Progress;
use pyo3::prelude::*;

use crate::{events, interpreter};

/// The `progress` setting.
pub type Callback = Arc<Py<PyAny>>;

pub type Watcher = Box<dyn FnMut(Progress) -> ControlFlow<()> + Send>;

/// Like [`events::call`], for work that reports to a watcher. An exception cancels the work, and
/// is raised in the end.
pub fn call<T: Send>(
    py: Python<'_>,
    callback: Option<Callback>,
    work: impl FnOnce(Watcher) -> expert_memory::Result<T> + Send,
) -> PyResult<T> {
    let (raise, raised) = mpsc::channel();
    let watcher = move |progress| match step(callback.as_deref(), progress) {
        Ok(()) => ControlFlow::Continue(()),
        Err(error) => {
            let _ = raise.send(error);
            ControlFlow::Break(())
        }
    };
    events::call(py, || work(Box::new(watcher))).map_err(|error| raised.try_recv().unwrap_or(error))
}

fn step(callback: Option<&Py<PyAny>>, progress: Progress) -> PyResult<()> {
    let turn = Python::try_attach(|py| {
        py.check_signals()?;
        let arguments = (progress.done_bytes, progress.total_bytes);
        callback
            .map_or(Ok(()), |callback| interpreter::call(callback.bind(py), arguments).map(drop))
    });
    // An interpreter that is shutting down takes no turn.
    turn.unwrap_or(Ok(()))
}
