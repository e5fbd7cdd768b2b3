//! Running Python code from this module. All of it goes through here.
//!
//! Before 3.14, an interpreter that is shutting down ends a daemon thread when that next asks for
//! the GIL, which any Python code may do. On Unix it unwinds the thread's stack, and unwinding
//! through Rust's frames aborts the process. So the thread stops here for good, as it does in 3.14.

use std::{hint, mem, path::PathBuf, thread};

use pyo3::{
    ffi,
    prelude::*,
    types::{PyList, PyString, PyTuple},
};

/// `callable(*arguments)`.
pub fn call<'py>(
    callable: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<
        'py,
        Target = PyTuple,
        Output = Bound<'py, PyTuple>,
        Error: Into<PyErr>,
    >,
) -> PyResult<Bound<'py, PyAny>> {
    type Object = *mut ffi::PyObject;
    type Call = unsafe extern "C" fn(Object, Object) -> Object;
    type Unwinding = unsafe extern "C-unwind" fn(Object, Object) -> Object;

    let py = callable.py();
    let arguments = arguments.into_pyobject(py).map_err(Into::into)?;
    // SAFETY: the two types differ only in whether the function may unwind, and this one may.
    let call = unsafe { mem::transmute::<Call, Unwinding>(ffi::PyObject_CallObject) };
    // Or the optimiser would believe PyO3's declaration, and leave the guard out.
    let call = hint::black_box(call);
    let guard = StopThread;
    // SAFETY: the thread is attached, both objects are alive, and the second is a tuple.
    let result = unsafe { call(callable.as_ptr(), arguments.as_ptr()) };
    mem::forget(guard);
    // SAFETY: the result is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, result) }
}

struct StopThread;

impl Drop for StopThread {
    fn drop(&mut self) {
        loop {
            thread::park();
        }
    }
}

/// A function of a module. `forks` must list the module, unless Python always has it loaded.
pub fn function<'py>(py: Python<'py>, module: &str, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let import = py.import("builtins")?.getattr("__import__")?;
    // With names to import from it, the answer is the module itself and not its package.
    call(&import, (module, py.None(), py.None(), (name,)))?.getattr(name)
}

/// `object.name()`.
pub fn method<'py>(object: &Bound<'py, PyAny>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    call(&object.getattr(name)?, ())
}

/// `list(iterable)`.
pub fn list<'py>(iterable: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
    Ok(call(&iterable.py().get_type::<PyList>(), (iterable,))?.cast_into()?)
}

/// `str(value)`.
pub fn text(value: &Bound<'_, PyAny>) -> PyResult<String> {
    call(&value.py().get_type::<PyString>(), (value,))?.extract()
}

/// A path argument. `pathlib` is written in Python.
pub struct FilePath(pub PathBuf);

impl FromPyObject<'_, '_> for FilePath {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        call(&function(value.py(), "os", "fspath")?, (value,))?.extract().map(Self)
    }
}
