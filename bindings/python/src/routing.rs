//! The arrays of `Store.resolve`. What it knows of PyTorch and NumPy is in `_routing.py`.

use expert_memory::{IdWidth, Routing};
use pyo3::prelude::*;

use crate::{device::Device, error::OrRaise, interpreter};

/// The ids and their slots, which stay alive for as long as this does.
pub struct Arrays<'py> {
    pub routing: Routing,
    pub slots: Bound<'py, PyAny>,
    _ids: Bound<'py, PyAny>,
}

impl<'py> Arrays<'py> {
    /// Checks them for a resolve on the current stream of `device`.
    pub fn new(
        device: &Device,
        ids: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        let info = device.backend.info();
        let prepare = interpreter::function(ids.py(), "hostpin._routing", "prepare")?;
        let prepared = interpreter::call(&prepare, (ids, out, info.backend, info.index))?;
        let (ids, slots, from, to, count, size): (_, _, _, _, _, usize) = prepared.extract()?;
        let width = if size == IdWidth::Bits64.bytes() { IdWidth::Bits64 } else { IdWidth::Bits32 };
        // SAFETY: `prepare` found both to be dense memory of this device. By the host, the work is
        // over before they are dropped. A kernel is on PyTorch's current stream, so its tensors are
        // as safe as those of PyTorch's own, and its step keeps the store alive. Whoever replays a
        // graph vouches for what that names, as for every graph.
        let routing = unsafe { Routing::new(from, to, count, width) }.or_raise()?;
        Ok(Self { routing, slots, _ids: ids })
    }
}
