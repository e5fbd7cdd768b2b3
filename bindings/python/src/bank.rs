//! `Bank`.

use std::sync::Arc;

use pyo3::{prelude::*, types::PyTuple};

use crate::{
    buffer::{Buffer, Parts},
    grant::{Grant, Place},
    slot::Slot,
};

/// A layer's experts on the device, each part as one strided tensor `[slots, ...]`.
///
/// Index it with `Lease.slots` or with what `Store.resolve` gives, and enqueue that work while
/// those slots hold. The other slots can be read too, and hold other experts or zeros.
#[pyclass(module = "hostpin", frozen, mapping)]
pub struct Bank {
    parts: Parts,
    /// The device address of slot 0 in the first array. Layers whose experts are alike may share it.
    #[pyo3(get)]
    address: u64,
    /// The bytes from one slot of that array to the next. Each of `parts` has its own figures.
    #[pyo3(get)]
    stride: usize,
    /// One more than the highest slot number that a lease or a resolve can give.
    #[pyo3(get)]
    slots: usize,
    /// Whether the bank changes size in place. If not, `Store.resize` moves it, and leaves it as it
    /// is until it is released and its tensors are gone.
    #[pyo3(get)]
    is_mapped: bool,
}

impl Bank {
    pub fn new(bank: &expert_memory::Bank, grant: Grant) -> Self {
        let places = bank.part_views().map(|part| Place::Rows {
            address: part.address,
            stride: part.stride,
            count: bank.slots(),
        });
        Self {
            parts: Parts {
                grant: Arc::new(Slot::new(grant, "the bank was released")),
                places: bank.parts().iter().cloned().zip(places).collect(),
            },
            address: bank.address(),
            stride: bank.stride(),
            slots: bank.slots(),
            is_mapped: bank.is_mapped(),
        }
    }
}

#[pymethods]
impl Bank {
    /// The parts as PyTorch tensors, in the order of their names.
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.parts.tensors(py)
    }

    /// The parts for any framework. Each has the figures of one slot, and makes a tensor of all.
    #[getter]
    fn parts(&self) -> Vec<Buffer> {
        self.parts.buffers()
    }

    /// The one part whose dotted name contains `name`, such as `"down_proj"` or `"w2.weight"`.
    fn __getitem__(&self, name: &str) -> PyResult<Buffer> {
        self.parts.named(name)
    }

    /// Gives up the handle. Tensors made from it stay valid.
    fn release(&self, py: Python<'_>) {
        self.parts.grant.clear(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.release(py);
    }
}
