//! Modules and kernels. The only module is the project's, and the simulator runs its logic.

use std::{
    ffi::{CStr, c_char},
    slice,
};

use hostpin_hal::kernel::{Launch, NAMES, SPIRV, THREADS};

use super::{Struct, code, work::Command};
use crate::gpu::{Fault, Outcome, require};

const SPIRV_FORMAT: u32 = 0;
const HOST_AND_DEVICE: u32 = 1 | 2;

#[derive(Default)]
pub struct Kernel {
    module: usize,
    /// Its position in [`NAMES`].
    position: usize,
    group_size: [u32; 3],
    indirect_access: u32,
    argument: Vec<u8>,
}

impl Kernel {
    fn launch(&self, blocks: u32) -> Outcome<Launch> {
        require(
            self.group_size == [THREADS, 1, 1],
            "the kernel is written for another group size",
        )?;
        let reaches = self.indirect_access & HOST_AND_DEVICE == HOST_AND_DEVICE;
        require(reaches, "memory that the kernel follows addresses to might not be resident")?;
        let launch = Launch::from_parts(self.position, blocks, &self.argument);
        launch.ok_or(Fault::Breach("the argument is not set, or there is no group".into()))
    }
}

face! { code, gpu;
    fn zeModuleCreate(context: usize, device: usize, desc: Struct, module: *mut usize, log: usize) {
        desc.typed(0x1B)?;
        gpu.level_zero.contexts.get(context)?;
        gpu.ze_working(device)?;
        require(log == 0, "build logs are not emulated")?;
        let input = slice::from_raw_parts(desc.get::<*const u8>(32), desc.get(24));
        require(desc.get::<u32>(16) == SPIRV_FORMAT && input == SPIRV, "not the kernels' SPIR-V")?;
        *module = gpu.level_zero.modules.add(())
    }
    fn zeModuleDestroy(module: usize) {
        let is_unused = gpu.level_zero.kernels.live.values().all(|kernel| kernel.module != module);
        require(is_unused, "the module has kernels")?;
        gpu.level_zero.modules.remove(module)?
    }

    fn zeKernelCreate(module: usize, desc: Struct, kernel: *mut usize) {
        desc.typed(0x1D)?;
        gpu.level_zero.modules.get(module)?;
        let name = CStr::from_ptr(desc.get::<*const c_char>(24));
        let position = NAMES.iter().position(|&it| it == name);
        let position = position.ok_or(Fault::Breach(format!("there is no kernel {name:?}")))?;
        *kernel = gpu.level_zero.kernels.add(Kernel { module, position, ..Kernel::default() })
    }
    fn zeKernelDestroy(kernel: usize) {
        require(!gpu.is_kernel_pending()?, "a list that runs kernels has work pending")?;
        gpu.level_zero.kernels.remove(kernel)?
    }
    fn zeKernelSetGroupSize(kernel: usize, x: u32, y: u32, z: u32) {
        gpu.level_zero.kernels.get(kernel)?.group_size = [x, y, z]
    }
    fn zeKernelSetIndirectAccess(kernel: usize, flags: u32) {
        gpu.level_zero.kernels.get(kernel)?.indirect_access = flags
    }
    fn zeKernelSetArgumentValue(kernel: usize, index: u32, len: usize, value: *const u8) {
        let kernel = gpu.level_zero.kernels.get(kernel)?;
        require(index == 0 && !value.is_null(), "the kernel has one argument, a struct")?;
        let argument = slice::from_raw_parts(value, len);
        let fits = Launch::from_parts(kernel.position, 1, argument).is_some();
        require(fits, "the argument has the wrong size")?;
        kernel.argument = argument.to_vec()
    }

    fn zeCommandListAppendLaunchKernel(
        list: usize, kernel: usize, groups: *const [u32; 3], signal: usize, count: u32, waits: usize
    ) {
        require(gpu.level_zero.lists.get(list)?.computes, "the list's engine only copies")?;
        let [blocks, rest @ ..] = *groups;
        require(rest == [1, 1], "the kernel is written for one dimension")?;
        let launch = gpu.level_zero.kernels.get(kernel)?.launch(blocks)?;
        gpu.append(list, Command::Launch(launch), signal, count)?
    }
}
