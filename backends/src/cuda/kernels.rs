//! Kernels, which the driver builds from PTX, and graphs.

use std::{ffi::CStr, ptr};

use hostpin_hal::{
    Result,
    kernel::{Launch, PTX, THREADS},
};

use super::{driver::Cuda, sys::*};
use crate::native::{Driver, Handle, Kernels, out};

// SAFETY: a stream runs its kernels and graphs in order.
unsafe impl Kernels<CUstream> for Cuda {
    fn load(&self) -> Result<Handle> {
        // SAFETY: the text is terminated, and the answer goes to a handle.
        out(Handle::NULL, |to| unsafe { self.api.cuModuleLoadData(to, PTX.as_ptr().cast()) })
    }

    unsafe fn find(&self, module: Handle, name: &CStr) -> Result<Handle> {
        // SAFETY: the caller's promise, and the answer goes to a handle.
        out(Handle::NULL, |to| unsafe { self.api.cuModuleGetFunction(to, module, name.as_ptr()) })
    }

    unsafe fn unload(&self, module: Handle, _kernels: &[Handle]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuModuleUnload(module) }
    }

    fn create_stream(&self) -> Result<CUstream> {
        Driver::create_stream(self)
    }

    unsafe fn launch(&self, &stream: &CUstream, kernel: Handle, launch: &Launch) -> Result<()> {
        let argument = &mut launch.argument().as_ptr().cast_mut().cast();
        let (blocks, none) = (launch.blocks(), ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the one argument.
        unsafe {
            self.api.cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, argument, none)
        }
    }

    unsafe fn begin_capture(&self, stream: &CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuStreamBeginCapture_v2(*stream, CU_STREAM_CAPTURE_MODE_RELAXED) }
    }

    unsafe fn end_capture(&self, stream: &CUstream) -> Result<Handle> {
        // SAFETY: the caller's promise. What is made of a graph does not need it any more.
        unsafe {
            let graph = out(Handle::NULL, |to| self.api.cuStreamEndCapture(*stream, to))?;
            let ready = out(Handle::NULL, |to| self.api.cuGraphInstantiateWithFlags(to, graph, 0));
            let _ = self.api.cuGraphDestroy(graph);
            ready
        }
    }

    unsafe fn launch_graph(&self, stream: &CUstream, graph: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuGraphLaunch(graph, *stream) }
    }

    unsafe fn destroy_graph(&self, graph: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuGraphExecDestroy(graph) }
    }
}
