//! `Model`, and Python's ways of naming its experts.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use expert_memory::{ExpertId, Profile};
use pyo3::{exceptions::PyOverflowError, prelude::*};
use pythonize::pythonize;

use crate::{
    error::{ArgumentError, OrRaise},
    events,
    interpreter::{self, FilePath},
};

/// The routed experts of a model on disk. A download that is not over is refused.
///
/// `path` is a GGUF or safetensors file, any shard of either, an index, or a folder that holds one
/// model. With `direct_reads` off, a load leaves the files in the page cache for the next start.
#[pyclass(module = "hostpin", frozen)]
pub struct Model(pub Arc<expert_memory::Model>);

impl Model {
    /// A `Model` as it is, or the one at a path.
    pub fn of(model: &Bound<'_, PyAny>) -> PyResult<Py<Self>> {
        match model.cast::<Self>() {
            Ok(model) => Ok(model.clone().unbind()),
            Err(_) => Py::new(model.py(), Self::new(model.py(), model.extract()?, true)?),
        }
    }
}

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (path, *, direct_reads=true))]
    fn new(py: Python<'_>, path: FilePath, direct_reads: bool) -> PyResult<Self> {
        let model = events::call(py, || expert_memory::Model::open(path.0))?;
        Ok(Self(Arc::new(model.direct_reads(direct_reads))))
    }

    /// Every file of the model, in order.
    #[getter]
    fn files<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let class = interpreter::function(py, "pathlib", "Path")?;
        self.0.files().map(|file| interpreter::call(&class, (file.as_os_str(),))).collect()
    }

    /// The experts' numbers in each layer that has any.
    #[getter]
    fn layers(&self) -> BTreeMap<u32, Vec<u32>> {
        let layers = self.0.catalog().layers();
        layers.map(|all| (all[0].id.layer, all.iter().map(|it| it.id.expert).collect())).collect()
    }

    /// The bytes of all experts, without padding.
    #[getter]
    fn expert_bytes(&self) -> u64 {
        self.0.catalog().bytes()
    }

    /// The names of the tensors that the experts are cut from. An engine loads all the others.
    #[getter]
    fn expert_tensors(&self) -> BTreeSet<&str> {
        self.0.expert_tensors()
    }

    /// The `name`, `dtype`, `shape` and `bytes` of each part of one expert.
    fn parts<'py>(
        &self,
        py: Python<'py>,
        layer: Number,
        expert: Number,
    ) -> PyResult<Bound<'py, PyAny>> {
        let expert = self.0.catalog().expert(ExpertId::new(layer.0, expert.0)).or_raise()?;
        Ok(pythonize(py, &expert.parts)?)
    }
}

/// The number of a layer or an expert.
pub struct Number(pub u32);

impl FromPyObject<'_, '_> for Number {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        value.extract().map(Self).map_err(|error: PyErr| {
            if !error.is_instance_of::<PyOverflowError>(value.py()) {
                return error;
            }
            ArgumentError::new_err(format!("no layer or expert has the number {}", *value))
        })
    }
}

/// The experts of `layer` that an iterable, an array or a tensor names.
pub fn ids(layer: u32, experts: &Bound<'_, PyAny>) -> PyResult<Vec<ExpertId>> {
    // A tensor on a GPU would wait for its stream once for each element.
    let listed = experts.getattr_opt("tolist")?;
    let listed = listed.map(|tolist| interpreter::call(&tolist, ())).transpose()?;
    let numbers = interpreter::list(listed.as_ref().unwrap_or(experts))?;
    numbers.iter().map(|number| Ok(ExpertId::new(layer, number.extract::<Number>()?.0))).collect()
}

/// The expert that a `(layer, expert)` pair names.
pub fn pair(pair: &Bound<'_, PyAny>) -> PyResult<ExpertId> {
    let [Number(layer), Number(expert)] = pair.extract()?;
    Ok(ExpertId::new(layer, expert))
}

/// A profile as Python has it.
pub type Counts = BTreeMap<(u32, u32), f64>;

pub fn counts(profile: &Profile) -> Counts {
    profile.counts().map(|(id, count)| ((id.layer, id.expert), count)).collect()
}
