//! `Block`, and the memory behind an array that `Pins` allocates.

use std::{mem, sync::Arc};

use expert_memory::{
    Part, Tier,
    hal::{self, Backend},
};
use pyo3::{
    PyTraverseError, PyVisit,
    prelude::*,
    types::{PyDict, PyRange},
};
use pythonize::pythonize;

use crate::{
    dlpack::{self, Export, Layout},
    slot::Slot,
};

/// A block that waits for the device before it is unpinned, since PyTorch's users may drop a pinned
/// tensor while it is being copied.
pub struct Guarded {
    block: Arc<expert_memory::Block>,
    backend: Arc<dyn Backend>,
}

impl Guarded {
    pub fn new(block: expert_memory::Block, backend: &Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { block: Arc::new(block), backend: backend.clone() })
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if self.block.tier() != Tier::Pinned {
            return;
        }
        match self.backend.synchronize() {
            Ok(()) | Err(hal::Error::Unsupported(_) | hal::Error::DeviceLost { .. }) => {}
            Err(error) => {
                tracing::debug!(%error, "leaking memory that the device may still be using");
                mem::forget(self.block.clone());
            }
        }
    }
}

/// What keeps an array in its tier. An empty array needs nothing, nor does one that was pinned.
pub type Hold = Slot<Option<Arc<Guarded>>>;

/// One array of `Pins`, and how its memory is held.
#[pyclass(module = "hostpin", frozen)]
pub struct Block {
    array: Py<PyAny>,
    /// The bytes from the array's first to its last.
    #[pyo3(get)]
    nbytes: usize,
    hold: Arc<Hold>,
}

impl Block {
    pub fn new(array: Py<PyAny>, nbytes: usize, block: Option<Arc<Guarded>>) -> Self {
        Self { array, nbytes, hold: Arc::new(Slot::new(block, "the pins are closed")) }
    }

    pub fn hold(&self) -> Arc<Hold> {
        self.hold.clone()
    }
}

#[pymethods]
impl Block {
    /// What was given to `pin`, or made by `allocate`. `None` if the RAM budget left no room for it.
    #[getter]
    fn array(&self) -> PyResult<&Py<PyAny>> {
        self.hold.check_process().map(|()| &self.array)
    }

    /// How it is held. `"file"` means that the RAM budget left it out: a read-only array is as it
    /// was, and a new one was not made.
    #[getter]
    fn tier<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let tier = self.hold.get()?.as_deref().map_or(Tier::Pinned, |it| it.block.tier());
        Ok(pythonize(py, &tier)?)
    }

    /// The addresses of all that hostpin pinned with it, or `None`. A copy must lie wholly inside
    /// them or wholly outside.
    #[getter]
    fn chunk<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyRange>>> {
        let chunk = self.hold.get()?.as_deref().and_then(|it| it.block.chunk());
        chunk.map(|it| PyRange::new(py, it.start.try_into()?, it.end.try_into()?)).transpose()
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let tier = self.tier(py).map_or("released".into(), |tier| tier.to_string());
        format!("<hostpin.Block: {} bytes, {tier}>", self.nbytes)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.array)
    }
}

/// An allocated block as flat bytes, for `_arrays.py` to give a type and a shape.
#[pyclass(module = "hostpin", frozen)]
pub struct Memory {
    guarded: Slot<Arc<Guarded>>,
    address: usize,
}

impl Memory {
    /// Nothing for a block that the RAM budget left out.
    pub fn of(guarded: Arc<Guarded>) -> Option<Self> {
        let address = guarded.block.start()?.as_ptr().expose_provenance();
        Some(Self { guarded: Slot::new(guarded, "the memory was freed"), address })
    }
}

#[pymethods]
impl Memory {
    /// For NumPy, whose older versions make every array from DLPack read-only.
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.guarded.get()?.block.size(),))?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }

    /// For PyTorch.
    fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let owner = self.guarded.get()?;
        let (device, address) = (dlpack::Device::CPU, self.address as u64);
        let layout = Layout::of(&Part::new("block", owner.block.size()));
        Export { device, address, layout, writable: true, owner }.into_capsule(py, false)
    }
}
