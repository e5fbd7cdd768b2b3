//! Running every one-time initialisation when the module is imported.
//!
//! A thread holds a lock while it initialises a lazy static or imports a module, and it may lose
//! the GIL meanwhile. A child that is forked then inherits the lock but not the thread, and hangs
//! when it needs the same value. `_imports.py` covers the imports that cannot be made here.

use expert_memory::hal::{PinLedger, os};
use pyo3::{
    panic::PanicException,
    prelude::*,
    types::{PyDict, PyInt, PySequence, PyType},
};

use crate::{block::Memory, error, interpreter};

/// The modules that `interpreter::function` is asked for, and those that showing a warning needs.
const MODULES: [&str; 10] = [
    "collections.abc",
    "hostpin._arrays",
    "hostpin._imports",
    "hostpin._routing",
    "linecache",
    "logging",
    "os",
    "pathlib",
    "tokenize",
    "warnings",
];

pub fn initialise(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    for name in MODULES {
        interpreter::function(py, name, "__name__")?;
    }
    error::import_classes(py);
    py.get_type::<Memory>();
    initialise_pyo3(module)?;

    // Each of these calls fills a static of the HAL. The first real use reports any error.
    os::Process::current();
    let _ = os::available_ram();
    PinLedger::of_process().overlaps(&(0..0));
    Ok(())
}

/// Takes the paths on which PyO3 fills its own lazy statics, which it has no function for. After
/// an upgrade of PyO3, `nm -C` on a debug build lists the statics that are linked.
fn initialise_pyo3(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    py.get_type::<PanicException>();
    py.get_type::<PySequence>().qualname()?;

    // Extracting a NumPy bool, which PyO3 knows by the names of its class and module.
    let members = PyDict::new(py);
    members.set_item("__module__", "numpy")?;
    let bases = (py.get_type::<PyInt>(),);
    let class = interpreter::call(&py.get_type::<PyType>(), ("bool", bases, members))?;
    interpreter::call(&class, ())?.extract::<bool>()?;

    // Raising the error for an argument of the wrong type.
    let _ = interpreter::call(&module.getattr("devices")?, (0,));
    Ok(())
}
