//! `Trace`.

use std::sync::Arc;

use expert_memory::ExpertId;
use pyo3::{
    prelude::*,
    types::{PyIterator, PyList},
};

use crate::{
    error::{ArgumentError, OrRaise},
    events,
    interpreter::{self, FilePath},
    model::{self, Counts, Model},
};

/// The experts that each token was routed to: empty, or read from `path`.
///
/// A token is a list of the experts' numbers for each layer that has experts.
#[pyclass(module = "hostpin")]
pub struct Trace {
    model: Arc<expert_memory::Model>,
    trace: expert_memory::Trace,
}

#[pymethods]
impl Trace {
    #[new]
    #[pyo3(signature = (model, path=None))]
    fn new(py: Python<'_>, model: &Bound<'_, PyAny>, path: Option<FilePath>) -> PyResult<Self> {
        let model = Model::of(model)?.get().0.clone();
        let trace = events::call(py, || match path {
            Some(path) => expert_memory::Trace::open(path.0, model.catalog()),
            None => Ok(expert_memory::Trace::empty(model.catalog())),
        })?;
        Ok(Self { model, trace })
    }

    /// Adds a token. It may leave out a draft layer. `same_pass` says that it went through the
    /// model together with the one before, as in a prompt or a batch.
    #[pyo3(signature = (token, *, same_pass=false))]
    fn append(&mut self, token: &Bound<'_, PyAny>, same_pass: bool) -> PyResult<()> {
        let catalog = self.model.catalog();
        let (given, layers) = (token.len()?, catalog.layers());
        let are_drafts = catalog.layers().skip(given).all(|it| catalog.is_draft(it[0].id.layer));
        if given > layers.len() || !are_drafts {
            let message = format!("the token has {given} layers and the model {}", layers.len());
            return Err(ArgumentError::new_err(message));
        }
        let mut routed = Vec::new();
        for (layer, experts) in layers.zip(interpreter::list(token)?) {
            routed.extend(model::ids(layer[0].id.layer, &experts)?);
        }
        self.trace.push_token(&routed).or_raise()?;
        if same_pass {
            self.trace.join_pass();
        }
        Ok(())
    }

    /// How often each `(layer, expert)` was chosen.
    fn profile(&self) -> Counts {
        model::counts(&self.trace.profile())
    }

    /// Writes the JSON Lines that `hostpin replay` reads, gzipped if the name ends in `.gz`.
    fn save(&self, py: Python<'_>, path: FilePath) -> PyResult<()> {
        events::call(py, || self.trace.save(path.0))
    }

    fn __len__(&self) -> usize {
        self.trace.tokens().len()
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        let numbers = |layer: &[ExpertId]| layer.iter().map(|id| id.expert).collect::<Vec<_>>();
        let tokens = self.trace.tokens().map(|token| token.map(numbers).collect::<Vec<_>>());
        PyList::new(py, tokens)?.try_iter()
    }
}
