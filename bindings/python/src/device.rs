//! A backend as Python's frameworks see it: a DLPack device, and streams named by their handles.

use std::{
    collections::{BTreeMap, HashMap},
    ptr,
    sync::{Arc, Weak},
};

use expert_memory::{
    Report,
    hal::{Backend, DeviceInfo, HostTimeline, Timeline},
};
use hostpin_backends::{BackendKind, machine::Machine};
use parking_lot::Mutex;
use pyo3::{exceptions::PyBufferError, prelude::*};
use pythonize::pythonize;

use crate::{dlpack, error::OrRaise, events, interpreter};

/// CUDA's other name for stream 0, and the one that DLPack uses.
const CU_STREAM_LEGACY: usize = 1;

pub struct Device {
    pub backend: Arc<dyn Backend>,
    kind: Option<BackendKind>,
    /// One timeline for each stream in use, so that two uses of a stream are seen to be in order.
    streams: Mutex<HashMap<usize, Weak<dyn Timeline>>>,
    host: Arc<dyn Timeline>,
}

/// A stream on which a tensor will be used.
pub struct Stream {
    pub timeline: Arc<dyn Timeline>,
    /// False if its owner may destroy it while the tensor lives, as DLPack allows.
    pub is_permanent: bool,
}

impl Device {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let kind = backend.info().backend.parse().ok();
        Self { backend, kind, streams: Mutex::default(), host: HostTimeline::shared() }
    }

    /// Where a framework finds this backend's device memory.
    pub fn dlpack(&self) -> PyResult<dlpack::Device> {
        let info = self.backend.info();
        match self.kind {
            Some(BackendKind::Cuda) => Ok(dlpack::Device::cuda(info.index)),
            Some(BackendKind::Hip) => Ok(dlpack::Device::rocm(info.index)),
            Some(BackendKind::Host) => Ok(dlpack::Device::CPU),
            // oneAPI tensors must belong to SYCL's default context, and the simulator's addresses
            // are only numbers.
            _ => Err(PyBufferError::new_err(format!(
                "the {} backend's device memory cannot be a tensor",
                info.backend
            ))),
        }
    }

    /// The timeline of a `stream` argument: a PyTorch stream, a native handle, or by default
    /// PyTorch's current stream.
    pub fn timeline(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Arc<dyn Timeline>> {
        match stream {
            Some(stream) => self.adopt(handle(stream)?),
            None => Ok(self.current(py)?.timeline),
        }
    }

    fn adopt(&self, handle: usize) -> PyResult<Arc<dyn Timeline>> {
        let is_legacy = self.kind == Some(BackendKind::Cuda) && handle == CU_STREAM_LEGACY;
        let handle = if is_legacy { 0 } else { handle };
        let mut streams = self.streams.lock();
        if let Some(timeline) = streams.get(&handle).and_then(Weak::upgrade) {
            return Ok(timeline);
        }
        let stream = ptr::with_exposed_provenance_mut(handle);
        // SAFETY: whoever asks for a lease, a loan or a step on a stream vouches for it until that
        // ends. Any other stream is kept past the call that names it only if it is permanent.
        let timeline = unsafe { self.backend.adopt_stream(stream, None) }.or_raise()?;
        streams.retain(|_, timeline| timeline.strong_count() > 0);
        streams.insert(handle, Arc::downgrade(&timeline));
        Ok(timeline)
    }

    /// PyTorch's current stream. Until it has started on the GPU, if it ever does, that is the
    /// default one.
    pub fn current(&self, py: Python<'_>) -> PyResult<Stream> {
        if !matches!(self.kind, Some(BackendKind::Cuda | BackendKind::Hip)) {
            return Ok(Stream { timeline: self.host.clone(), is_permanent: true });
        }
        let modules = py.import("sys")?.getattr("modules")?;
        let cuda = modules.call_method1("get", ("torch.cuda",))?;
        if cuda.is_none() || !interpreter::method(&cuda, "is_initialized")?.is_truthy()? {
            return Ok(Stream { timeline: self.adopt(0)?, is_permanent: true });
        }
        let current_stream = cuda.getattr("current_stream")?;
        let stream = interpreter::call(&current_stream, (self.backend.info().index,))?;
        let handle = handle(&stream)?;
        // PyTorch never destroys its own streams. One that it only wraps has its handle for an id.
        let is_permanent = handle == 0 || stream.getattr("stream_id")?.ne(handle)?;
        Ok(Stream { timeline: self.adopt(handle)?, is_permanent })
    }

    /// The stream that a DLPack consumer names.
    pub fn consumer(&self, py: Python<'_>, handle: usize) -> PyResult<Stream> {
        let timeline = self.adopt(handle)?;
        if handle <= CU_STREAM_LEGACY {
            return Ok(Stream { timeline, is_permanent: true });
        }
        let current = self.current(py)?;
        let is_permanent = current.is_permanent && Arc::ptr_eq(&current.timeline, &timeline);
        Ok(Stream { timeline, is_permanent })
    }
}

fn handle(stream: &Bound<'_, PyAny>) -> PyResult<usize> {
    stream.getattr_opt("cuda_stream")?.as_ref().unwrap_or(stream).extract()
}

/// `report` with the device that it is about, as in the JSON of `hostpin load`.
pub fn report<'py>(
    py: Python<'py>,
    report: &Report,
    device: &DeviceInfo,
) -> PyResult<Bound<'py, PyAny>> {
    let report = pythonize(py, report)?;
    report.set_item("backend", device.backend)?;
    report.set_item("device", pythonize(py, device)?)?;
    Ok(report)
}

/// The devices of one backend, or by default every GPU here. A named backend that has none raises
/// `UnavailableError` with the reason.
#[pyfunction]
#[pyo3(signature = (backend=None))]
pub fn devices<'py>(py: Python<'py>, backend: Option<&str>) -> PyResult<Bound<'py, PyAny>> {
    let devices = events::call(py, || match backend {
        Some(name) => Ok(hostpin_backends::devices(name.parse()?)?),
        None => {
            let vendors = BackendKind::ALL.iter().filter(|kind| kind.is_gpu());
            Ok(vendors.flat_map(|&kind| hostpin_backends::devices(kind)).flatten().collect())
        }
    })?;
    Ok(pythonize(py, &devices)?)
}

/// The built-in machines that the `machine` setting takes, each with a line about it.
#[pyfunction]
pub fn machines() -> BTreeMap<String, String> {
    Machine::built_in().iter().map(|it| (it.name().into(), it.description().into())).collect()
}
