//! The tables through which Intel's loader reaches a driver, as in `ze_ddi.h` and `zes_ddi.h`.

use super::{devices::*, kernels::*, memory::*, work::*};

/// Each entry is a function's position in its table and, if it came after version 1.4, the minor
/// version that added it: an older loader's table is too short for it.
macro_rules! tables {
    ($($getter:ident { $($index:literal $function:ident $(since $minor:literal)?),* })*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $getter(_version: u32, _table: *mut *const ()) -> u32 {
            $(if true $(&& _version & 0xFFFF >= $minor)? {
                // SAFETY: the table of this version has this entry.
                unsafe { _table.add($index).write($function::entry as *const ()) };
            })*
            0
        }
    )*};
}

tables! {
    zeGetGlobalProcAddrTable {
        0 zeInit, 1 zeInitDrivers since 10
    }
    zeGetDriverProcAddrTable {
        0 zeDriverGet, 1 zeDriverGetApiVersion, 2 zeDriverGetProperties,
        4 zeDriverGetExtensionProperties
    }
    zeGetDeviceProcAddrTable {
        0 zeDeviceGet, 2 zeDeviceGetProperties, 5 zeDeviceGetCommandQueueGroupProperties,
        6 zeDeviceGetMemoryProperties, 17 zeDevicePciGetPropertiesExt
    }
    zeGetContextProcAddrTable {
        0 zeContextCreate, 1 zeContextDestroy
    }
    zeGetMemProcAddrTable {
        1 zeMemAllocDevice, 2 zeMemAllocHost, 3 zeMemFree
    }
    zeGetCommandListProcAddrTable {
        1 zeCommandListCreateImmediate, 2 zeCommandListDestroy, 6 zeCommandListAppendBarrier,
        8 zeCommandListAppendMemoryCopy, 9 zeCommandListAppendMemoryFill,
        22 zeCommandListAppendLaunchKernel, 33 zeCommandListIsImmediate since 9
    }
    zeGetModuleProcAddrTable {
        0 zeModuleCreate, 1 zeModuleDestroy
    }
    zeGetKernelProcAddrTable {
        0 zeKernelCreate, 1 zeKernelDestroy, 3 zeKernelSetGroupSize, 6 zeKernelSetArgumentValue,
        7 zeKernelSetIndirectAccess
    }
    zeGetEventPoolProcAddrTable {
        0 zeEventPoolCreate, 1 zeEventPoolDestroy
    }
    zeGetEventProcAddrTable {
        0 zeEventCreate, 1 zeEventDestroy, 4 zeEventQueryStatus, 5 zeEventHostReset
    }
    zesGetGlobalProcAddrTable {
        0 zesInit
    }
    zesGetDriverProcAddrTable {
        2 zesDriverGet since 5
    }
    zesGetDeviceProcAddrTable {
        4 zesDevicePciGetProperties, 16 zesDeviceEnumMemoryModules, 29 zesDeviceGet since 5
    }
    zesGetMemoryProcAddrTable {
        0 zesMemoryGetProperties, 1 zesMemoryGetState
    }

    // A loader drops a driver that lacks any of these.
    zeGetCommandQueueProcAddrTable {} zeGetDeviceExpProcAddrTable {} zeGetEventExpProcAddrTable {}
    zeGetFabricEdgeExpProcAddrTable {} zeGetFabricVertexExpProcAddrTable {}
    zeGetFenceProcAddrTable {} zeGetImageExpProcAddrTable {} zeGetImageProcAddrTable {}
    zeGetKernelExpProcAddrTable {} zeGetModuleBuildLogProcAddrTable {}
    zeGetPhysicalMemProcAddrTable {} zeGetSamplerProcAddrTable {}
    zeGetVirtualMemProcAddrTable {} zesGetDiagnosticsProcAddrTable {} zesGetEngineProcAddrTable {}
    zesGetFabricPortProcAddrTable {} zesGetFanProcAddrTable {} zesGetFirmwareProcAddrTable {}
    zesGetFrequencyProcAddrTable {} zesGetLedProcAddrTable {}
    zesGetPerformanceFactorProcAddrTable {} zesGetPowerProcAddrTable {} zesGetPsuProcAddrTable {}
    zesGetRasProcAddrTable {} zesGetSchedulerProcAddrTable {} zesGetStandbyProcAddrTable {}
    zesGetTemperatureProcAddrTable {} zetGetCommandListProcAddrTable {}
    zetGetContextProcAddrTable {} zetGetDebugProcAddrTable {} zetGetDeviceProcAddrTable {}
    zetGetKernelProcAddrTable {} zetGetMetricGroupExpProcAddrTable {}
    zetGetMetricGroupProcAddrTable {} zetGetMetricProcAddrTable {}
    zetGetMetricQueryPoolProcAddrTable {} zetGetMetricQueryProcAddrTable {}
    zetGetMetricStreamerProcAddrTable {} zetGetModuleProcAddrTable {}
    zetGetTracerExpProcAddrTable {}
}
