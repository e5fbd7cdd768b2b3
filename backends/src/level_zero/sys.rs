//! The part of `ze_api.h` that we call. The required functions are all in version 1.0.

#![allow(non_camel_case_types, non_snake_case)]

use std::{
    ffi::{CStr, c_char, c_uint, c_void},
    path::Path,
};

use hostpin_hal::{Error, Result};

use crate::native::{
    Handle,
    declare::declare,
    library::{Library, Names},
};

pub const NAMES: Names = Names {
    linux: &["libze_loader.so.1"],
    // Where a build from source and NixOS put it.
    folders: &["/usr/local/lib", "/usr/local/lib64", "/run/opengl-driver/lib"],
    windows: &["ze_loader.dll"],
    redistributed: false,
};

declare! {
    result ze_result_t;
    types {
        ze_driver_handle_t = Handle;
        ze_device_handle_t = Handle;
        ze_context_handle_t = Handle;
        ze_command_list_handle_t = Handle;
        ze_event_pool_handle_t = Handle;
        ze_event_handle_t = Handle;
        ze_module_handle_t = Handle;
        ze_module_build_log_handle_t = Handle;
        ze_kernel_handle_t = Handle;
        ze_bool_t = u8;
        ze_module_format_t = c_uint;
        ze_structure_type_t = c_uint;
        ze_device_type_t = c_uint;
        ze_command_queue_mode_t = c_uint;
        ze_command_queue_priority_t = c_uint;
    }
    constants {
        ZE_RESULT_SUCCESS: ze_result_t = 0;
        ZE_RESULT_NOT_READY: ze_result_t = 1;
        ZE_RESULT_ERROR_DEVICE_LOST: ze_result_t = 0x7000_0001;
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY: ze_result_t = 0x7000_0002;
        ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY: ze_result_t = 0x7000_0003;
        ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET: ze_result_t = 0x7000_0006;
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE: ze_result_t = 0x7800_0003;
        ZE_RESULT_ERROR_INVALID_ARGUMENT: ze_result_t = 0x7800_0004;
        ZE_RESULT_ERROR_INVALID_ENUMERATION: ze_result_t = 0x7800_000C;
        ZE_HOST_MEM_ALLOC_FLAG_MEM_READ_ONLY: u32 = 1 << 4;
        ZE_RESULT_ERROR_UNSUPPORTED_SIZE: ze_result_t = 0x7800_0009;
        ZE_RESULT_QUERY_TRUE: ze_result_t = 0x7800_0022;
        ZE_RESULT_QUERY_FALSE: ze_result_t = 0x7800_0023;
        ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES: ze_structure_type_t = 0x3;
        ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES: ze_structure_type_t = 0x6;
        ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES: ze_structure_type_t = 0x7;
        ZE_STRUCTURE_TYPE_CONTEXT_DESC: ze_structure_type_t = 0xd;
        ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC: ze_structure_type_t = 0xe;
        ZE_STRUCTURE_TYPE_EVENT_POOL_DESC: ze_structure_type_t = 0x10;
        ZE_STRUCTURE_TYPE_EVENT_DESC: ze_structure_type_t = 0x11;
        ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC: ze_structure_type_t = 0x15;
        ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC: ze_structure_type_t = 0x16;
        ZE_STRUCTURE_TYPE_MODULE_DESC: ze_structure_type_t = 0x1b;
        ZE_STRUCTURE_TYPE_KERNEL_DESC: ze_structure_type_t = 0x1d;
        ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES: ze_structure_type_t = 0x1_0008;
        ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC: ze_structure_type_t = 0x2_0021;
        ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC: ze_structure_type_t = 0x2_0037;
        ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES: ze_structure_type_t = 0x2_0041;
        ZE_INIT_FLAG_GPU_ONLY: u32 = 1;
        ZE_INIT_DRIVER_TYPE_FLAG_GPU: u32 = 1;
        ZE_DEVICE_TYPE_GPU: ze_device_type_t = 1;
        ZE_DEVICE_PROPERTY_FLAG_INTEGRATED: u32 = 1;
        ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE: u32 = 1;
        ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY: u32 = 2;
        ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS: ze_command_queue_mode_t = 2;
        ZE_EVENT_POOL_FLAG_HOST_VISIBLE: u32 = 1;
        ZE_EVENT_SCOPE_FLAG_HOST: u32 = 4;
        ZE_MODULE_FORMAT_IL_SPIRV: ze_module_format_t = 0;
        ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST: u32 = 1;
        ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE: u32 = 2;
        ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED: u32 = 4;
        ZE_RECORD_REPLAY_GRAPH_EXT_NAME: &CStr = c"ZE_extension_record_replay_graph";
        ZE_EXTERNAL_MEMORY_MAPPING_EXT_NAME: &CStr = c"ZE_extension_external_memmap_sysmem";
        ZE_DEVICE_USABLEMEM_SIZE_PROPERTIES_EXT_NAME: &CStr =
            c"ZE_extension_device_usablemem_size_properties";
    }
    structs {
        ze_init_driver_type_desc_t { stype: ze_structure_type_t, pNext: *const c_void, flags: u32 }
        ze_driver_extension_properties_t { name: [c_char; 256], version: u32 }
        ze_device_uuid_t { id: [u8; 16] }
        ze_device_properties_t {
            stype: ze_structure_type_t, pNext: *mut c_void, r#type: ze_device_type_t,
            vendorId: u32, deviceId: u32, flags: u32, subdeviceId: u32, coreClockRate: u32,
            maxMemAllocSize: u64, maxHardwareContexts: u32, maxCommandQueuePriority: u32,
            numThreadsPerEU: u32, physicalEUSimdWidth: u32, numEUsPerSubslice: u32,
            numSubslicesPerSlice: u32, numSlices: u32, timerResolution: u64,
            timestampValidBits: u32, kernelTimestampValidBits: u32, uuid: ze_device_uuid_t,
            name: [c_char; 256]
        }
        ze_device_usablemem_size_ext_properties_t {
            stype: ze_structure_type_t, pNext: *mut c_void, currUsableMemSize: u64
        }
        ze_device_memory_properties_t {
            stype: ze_structure_type_t, pNext: *mut c_void, flags: u32, maxClockRate: u32,
            maxBusWidth: u32, totalSize: u64, name: [c_char; 256]
        }
        ze_pci_address_ext_t { domain: u32, bus: u32, device: u32, function: u32 }
        ze_pci_speed_ext_t { genVersion: i32, width: i32, maxBandwidth: i64 }
        ze_pci_ext_properties_t {
            stype: ze_structure_type_t, pNext: *mut c_void, address: ze_pci_address_ext_t,
            maxSpeed: ze_pci_speed_ext_t
        }
        ze_command_queue_group_properties_t {
            stype: ze_structure_type_t, pNext: *mut c_void, flags: u32,
            maxMemoryFillPatternSize: usize, numQueues: u32
        }
        ze_context_desc_t { stype: ze_structure_type_t, pNext: *const c_void, flags: u32 }
        ze_command_queue_desc_t {
            stype: ze_structure_type_t, pNext: *const c_void, ordinal: u32, index: u32, flags: u32,
            mode: ze_command_queue_mode_t, priority: ze_command_queue_priority_t
        }
        ze_event_pool_desc_t {
            stype: ze_structure_type_t, pNext: *const c_void, flags: u32, count: u32
        }
        ze_event_desc_t {
            stype: ze_structure_type_t, pNext: *const c_void, index: u32, signal: u32, wait: u32
        }
        ze_host_mem_alloc_desc_t { stype: ze_structure_type_t, pNext: *const c_void, flags: u32 }
        ze_external_memmap_sysmem_ext_desc_t {
            stype: ze_structure_type_t, pNext: *const c_void, pSystemMemory: *mut c_void, size: u64
        }
        ze_device_mem_alloc_desc_t {
            stype: ze_structure_type_t, pNext: *const c_void, flags: u32, ordinal: u32
        }
        ze_module_constants_t {
            numConstants: u32, pConstantIds: *const u32, pConstantValues: *mut *const c_void
        }
        ze_module_desc_t {
            stype: ze_structure_type_t, pNext: *const c_void, format: ze_module_format_t,
            inputSize: usize, pInputModule: *const u8, pBuildFlags: *const c_char,
            pConstants: *const ze_module_constants_t
        }
        ze_kernel_desc_t {
            stype: ze_structure_type_t, pNext: *const c_void, flags: u32, pKernelName: *const c_char
        }
        ze_group_count_t { groupCountX: u32, groupCountY: u32, groupCountZ: u32 }
    }
    required {
        fn zeInit(flags: u32);
        fn zeDriverGet(count: *mut u32, drivers: *mut ze_driver_handle_t);
        fn zeDriverGetExtensionProperties(
            driver: ze_driver_handle_t, count: *mut u32, list: *mut ze_driver_extension_properties_t
        );
        fn zeDeviceGet(driver: ze_driver_handle_t, count: *mut u32, list: *mut ze_device_handle_t);
        fn zeDeviceGetProperties(device: ze_device_handle_t, answer: *mut ze_device_properties_t);
        fn zeDeviceGetMemoryProperties(
            device: ze_device_handle_t, count: *mut u32, list: *mut ze_device_memory_properties_t
        );
        fn zeDeviceGetCommandQueueGroupProperties(
            device: ze_device_handle_t, count: *mut u32,
            list: *mut ze_command_queue_group_properties_t
        );
        fn zeContextCreate(
            driver: ze_driver_handle_t, desc: *const ze_context_desc_t,
            context: *mut ze_context_handle_t
        );
        fn zeContextDestroy(context: ze_context_handle_t);
        fn zeMemAllocHost(
            context: ze_context_handle_t, desc: *const ze_host_mem_alloc_desc_t, len: usize,
            align: usize, start: *mut *mut c_void
        );
        fn zeMemAllocDevice(
            context: ze_context_handle_t, desc: *const ze_device_mem_alloc_desc_t, len: usize,
            align: usize, device: ze_device_handle_t, address: *mut *mut c_void
        );
        fn zeMemFree(context: ze_context_handle_t, start: *mut c_void);
        fn zeCommandListCreateImmediate(
            context: ze_context_handle_t, device: ze_device_handle_t,
            desc: *const ze_command_queue_desc_t, list: *mut ze_command_list_handle_t
        );
        fn zeCommandListDestroy(list: ze_command_list_handle_t);
        fn zeCommandListAppendMemoryCopy(
            list: ze_command_list_handle_t, to: *mut c_void, from: *const c_void, len: usize,
            signal: ze_event_handle_t, wait_count: u32, waits: *mut ze_event_handle_t
        );
        fn zeCommandListAppendMemoryFill(
            list: ze_command_list_handle_t, to: *mut c_void, pattern: *const c_void,
            pattern_len: usize, len: usize, signal: ze_event_handle_t, wait_count: u32,
            waits: *mut ze_event_handle_t
        );
        fn zeCommandListAppendBarrier(
            list: ze_command_list_handle_t, signal: ze_event_handle_t, wait_count: u32,
            waits: *mut ze_event_handle_t
        );
        fn zeEventPoolCreate(
            context: ze_context_handle_t, desc: *const ze_event_pool_desc_t, device_count: u32,
            devices: *mut ze_device_handle_t, pool: *mut ze_event_pool_handle_t
        );
        fn zeEventPoolDestroy(pool: ze_event_pool_handle_t);
        fn zeEventCreate(
            pool: ze_event_pool_handle_t, desc: *const ze_event_desc_t,
            event: *mut ze_event_handle_t
        );
        fn zeEventDestroy(event: ze_event_handle_t);
        fn zeEventQueryStatus(event: ze_event_handle_t);
        fn zeEventHostReset(event: ze_event_handle_t);
    }
    optional {
        fn zeInitDrivers(
            count: *mut u32, drivers: *mut ze_driver_handle_t, desc: *mut ze_init_driver_type_desc_t
        );
        fn zeDevicePciGetPropertiesExt(
            device: ze_device_handle_t, answer: *mut ze_pci_ext_properties_t
        );
        fn zeCommandListIsImmediate(list: ze_command_list_handle_t, answer: *mut ze_bool_t);
        fn zeCommandListIsGraphCaptureEnabledExt(list: ze_command_list_handle_t);
        // Only `resolve` calls these.
        fn zeModuleCreate(
            context: ze_context_handle_t, device: ze_device_handle_t, desc: *const ze_module_desc_t,
            module: *mut ze_module_handle_t, log: *mut ze_module_build_log_handle_t
        );
        fn zeModuleDestroy(module: ze_module_handle_t);
        fn zeKernelCreate(
            module: ze_module_handle_t, desc: *const ze_kernel_desc_t,
            kernel: *mut ze_kernel_handle_t
        );
        fn zeKernelDestroy(kernel: ze_kernel_handle_t);
        fn zeKernelSetGroupSize(kernel: ze_kernel_handle_t, x: u32, y: u32, z: u32);
        fn zeKernelSetIndirectAccess(kernel: ze_kernel_handle_t, flags: u32);
        fn zeKernelSetArgumentValue(
            kernel: ze_kernel_handle_t, index: u32, len: usize, value: *const c_void
        );
        fn zeCommandListAppendLaunchKernel(
            list: ze_command_list_handle_t, kernel: ze_kernel_handle_t,
            groups: *const ze_group_count_t, signal: ze_event_handle_t, wait_count: u32,
            waits: *mut ze_event_handle_t
        );
    }
}

/// A struct of this type and these fields, the rest zero: `tagged!(name, TYPE, field: value)`.
macro_rules! tagged {
    ($record:ident, $stype:expr $(, $field:ident: $value:expr)*) => {
        $record { stype: $stype, $($field: $value,)* ..Default::default() }
    };
}
pub(super) use tagged;

/// Runs a call that lists things: first for their number, then to fill copies of `blank`.
pub fn enumerate<T: Clone>(
    blank: T,
    mut call: impl FnMut(*mut u32, *mut T) -> Result<()>,
) -> Result<Vec<T>> {
    let mut count = 0;
    call(&mut count, std::ptr::null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        call(&mut count, items.as_mut_ptr())?;
        items.truncate(count as usize);
    }
    Ok(items)
}

impl Api {
    pub fn load(path: Option<&Path>) -> Result<Self, String> {
        Self::resolve(&Library::load(path, &NAMES)?)
    }

    fn translate(&self, call: &'static str, result: ze_result_t) -> Result<()> {
        translate(call, result)
    }
}

pub fn translate(call: &'static str, result: ze_result_t) -> Result<()> {
    let code = result.into();
    Err(match result {
        ZE_RESULT_SUCCESS => return Ok(()),
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
        | ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
        | ZE_RESULT_ERROR_UNSUPPORTED_SIZE => Error::Refused { call, code },
        ZE_RESULT_ERROR_DEVICE_LOST | ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET => {
            Error::DeviceLost { call, code }
        }
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE => Error::Unsupported(call),
        _ => Error::Driver { call, code },
    })
}
