//! The kernels, built and run by an OpenCL runtime for CPUs.

use std::{
    ffi::{c_char, c_void},
    mem::ManuallyDrop,
    path::Path,
    ptr::{null, null_mut},
};

use anyhow::{Result, ensure};
use hostpin_hal::kernel::{Launch, NAMES, SPIRV, THREADS};
use libloading::Library;

const CL_DEVICE_TYPE_CPU: u64 = 2;
const NONE: *const c_void = null();

type Handle = usize;

/// It is made once, and its objects stay until the process ends.
pub struct Runtime {
    library: ManuallyDrop<Library>,
    queue: Handle,
    /// One for each of [`NAMES`].
    kernels: Vec<Handle>,
}

/// Calls a function with the parameter types that are written beside its arguments.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*) -> $result:ty) => {
        $library.get::<unsafe extern "system" fn($($type),*) -> $result>(stringify!($name))?(
            $($value),*
        )
    };
}

/// Calls a function that returns a status.
macro_rules! check {
    ($library:expr, $name:ident($($arguments:tt)*)) => {{
        let status = call!($library, $name($($arguments)*) -> i32);
        ensure!(status == 0, "{} returned {status}", stringify!($name));
    }};
}

/// Calls a function that returns a handle, and whose last parameter takes the status.
macro_rules! create {
    ($library:expr, $name:ident($($arguments:tt)*)) => {{
        let mut status = 0;
        let handle = call!($library, $name($($arguments)*, &mut status => *mut i32) -> Handle);
        ensure!(status == 0, "{} returned {status}", stringify!($name));
        handle
    }};
}

impl Runtime {
    /// # Safety
    ///
    /// `path` is an OpenCL library.
    pub unsafe fn open(path: &Path) -> Result<Self> {
        let (mut platform, mut device, mut kernels) = (0, 0, Vec::new());
        // SAFETY: the caller's promise. The types are those of `cl.h`, each handle comes from an
        // earlier call, and each list has the length that is given with it.
        unsafe {
            let library = ManuallyDrop::new(Library::new(path)?);
            check!(library, clGetPlatformIDs(
                1 => u32, &mut platform => *mut Handle, null_mut() => *mut u32
            ));
            check!(library, clGetDeviceIDs(
                platform => Handle, CL_DEVICE_TYPE_CPU => u64,
                1 => u32, &mut device => *mut Handle, null_mut() => *mut u32
            ));
            let context = create!(library, clCreateContext(
                NONE => *const c_void, 1 => u32, &device => *const Handle,
                NONE => *const c_void, NONE => *const c_void
            ));
            let queue = create!(library, clCreateCommandQueueWithProperties(
                context => Handle, device => Handle, NONE => *const c_void
            ));
            let program = create!(library, clCreateProgramWithIL(
                context => Handle, SPIRV.as_ptr() => *const u8, SPIRV.len() => usize
            ));
            check!(library, clBuildProgram(
                program => Handle, 1 => u32, &device => *const Handle,
                c"".as_ptr() => *const c_char, NONE => *const c_void, NONE => *const c_void
            ));
            for name in NAMES {
                kernels.push(create!(library, clCreateKernel(
                    program => Handle, name.as_ptr() => *const c_char
                )));
            }
            Ok(Self { library, queue, kernels })
        }
    }

    /// Runs a kernel to its end.
    ///
    /// # Safety
    ///
    /// The addresses that the launch names are pointers, and valid for what it does.
    pub unsafe fn run(&mut self, launch: &Launch) -> Result<()> {
        let (kernel, argument) = (self.kernels[launch.kernel()], launch.argument());
        let (block, all) = (THREADS as usize, THREADS as usize * launch.blocks() as usize);
        // SAFETY: the caller's promise, and as in `open`. Nothing else sets the argument meanwhile.
        unsafe {
            check!(self.library, clSetKernelArg(
                kernel => Handle, 0 => u32, argument.len() => usize, argument.as_ptr() => *const u8
            ));
            check!(self.library, clEnqueueNDRangeKernel(
                self.queue => Handle, kernel => Handle,
                1 => u32, null() => *const usize, &all => *const usize, &block => *const usize,
                0 => u32, NONE => *const c_void, NONE => *const c_void
            ));
            check!(self.library, clFinish(self.queue => Handle));
        }
        Ok(())
    }
}
