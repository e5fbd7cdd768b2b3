//! hiprtc, the compiler that comes with HIP's runtime. AMD has no code that runs on every chip.

#![allow(non_camel_case_types, non_snake_case)]

use std::{
    ffi::{CStr, c_char, c_int},
    path::Path,
    ptr,
};

use hostpin_hal::{Error, Result, kernel::SOURCE};

use crate::native::{
    Handle,
    declare::declare,
    library::{Library, Names},
    out, text,
};

const NAMES: Names = Names {
    linux: &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5"],
    windows: &[
        "hiprtc0702.dll",
        "hiprtc0701.dll",
        "hiprtc0700.dll",
        "hiprtc0604.dll",
        "hiprtc0602.dll",
        "hiprtc0601.dll",
        "hiprtc0507.dll",
    ],
    ..super::sys::NAMES
};

declare! {
    result hiprtcResult;
    types { hiprtcProgram = Handle; }
    constants { HIPRTC_SUCCESS: hiprtcResult = 0; }
    structs {}
    required {
        fn hiprtcCreateProgram(
            program: *mut hiprtcProgram, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: *mut *const c_char, header_names: *mut *const c_char
        );
        fn hiprtcDestroyProgram(program: *mut hiprtcProgram);
        fn hiprtcCompileProgram(program: hiprtcProgram, count: c_int, options: *mut *const c_char);
        fn hiprtcGetProgramLogSize(program: hiprtcProgram, len: *mut usize);
        fn hiprtcGetProgramLog(program: hiprtcProgram, log: *mut c_char);
        fn hiprtcGetCodeSize(program: hiprtcProgram, len: *mut usize);
        fn hiprtcGetCode(program: hiprtcProgram, code: *mut c_char);
    }
    optional {}
}

/// The kernels as code for the current device, unless `options` name another chip. `runtime` is
/// the path that the user gave for HIP's library.
pub(super) fn build(runtime: Option<&Path>, options: &[&CStr]) -> Result<Vec<c_char>, String> {
    // On Linux, hiprtc is usually a part of the runtime's library too.
    let api = Api::resolve(&Library::load(runtime, &super::sys::NAMES)?)
        .or_else(|_| Api::resolve(&Library::load(None, &NAMES)?))?;
    let (source, name, none) = (SOURCE.as_ptr(), c"kernels.hip".as_ptr(), ptr::null_mut());
    // SAFETY: both texts are terminated, and the answer goes to a handle.
    let create = |to| unsafe { api.hiprtcCreateProgram(to, source, name, 0, none, none) };
    let mut program = out(Handle::NULL, create).map_err(|error| error.to_string())?;
    // SAFETY: the program is live until the last of these calls.
    unsafe {
        let code = api.compile(program, options).map_err(|error| {
            tracing::debug!(log = api.log(program).unwrap_or_default(), "hiprtc failed");
            error.to_string()
        });
        let _ = api.hiprtcDestroyProgram(&mut program);
        code
    }
}

impl Api {
    unsafe fn compile(&self, program: Handle, options: &[&CStr]) -> Result<Vec<c_char>> {
        let mut options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the caller's program is live, and the buffer has the length that it asks for.
        unsafe {
            self.hiprtcCompileProgram(program, options.len() as c_int, options.as_mut_ptr())?;
            let mut code = vec![0; out(0, |len| self.hiprtcGetCodeSize(program, len))?];
            self.hiprtcGetCode(program, code.as_mut_ptr()).map(|()| code)
        }
    }

    unsafe fn log(&self, program: Handle) -> Result<String> {
        // SAFETY: as above, with room for a terminator.
        unsafe {
            let mut log = vec![0; out(0, |len| self.hiprtcGetProgramLogSize(program, len))? + 1];
            self.hiprtcGetProgramLog(program, log.as_mut_ptr()).map(|()| text(&log))
        }
    }

    fn translate(&self, call: &'static str, result: hiprtcResult) -> Result<()> {
        match result {
            HIPRTC_SUCCESS => Ok(()),
            _ => Err(Error::Driver { call, code: result.into() }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs AMD's runtime: run `cargo xtask ci kernels`"]
    fn amds_own_compiler_builds_every_kernel() {
        let code = build(None, &[c"--gpu-architecture=gfx1030"]).unwrap();
        let code: Vec<u8> = code.iter().map(|byte| byte.to_ne_bytes()[0]).collect();
        for name in hostpin_hal::kernel::NAMES {
            let descriptor = [name.to_bytes(), b".kd"].concat();
            assert!(code.windows(descriptor.len()).any(|bytes| bytes == descriptor), "{name:?}");
        }
    }
}
