// A HIP runtime that runs on NVIDIA GPUs, for testing the HIP backend with real DMA.
//
// AMD's headers implement HIP over CUDA as inline functions. This file exports the ones that the
// backend calls. It checks our use of the HIP API, and says nothing about AMD's driver.

// The HIP 5 headers mention these, and CUDA 12 no longer has them.
#define cudaBindTexture(...) cudaErrorNotSupported
#define cudaBindTexture2D(...) cudaErrorNotSupported
#define cudaGetTextureAlignmentOffset(...) cudaErrorNotSupported

#include <hip/hip_runtime_api.h>

// The inline function has the C++ name, so the exported one gets its symbol from an asm label.
#define EXPORT(name, parameters, arguments)                    \
    extern "C" hipError_t shim_##name parameters asm(#name);   \
    hipError_t shim_##name parameters { return name arguments; }

EXPORT(hipInit, (unsigned flags), (flags))
EXPORT(hipGetLastError, (), ())
EXPORT(hipGetDeviceCount, (int *count), (count))
EXPORT(hipGetDevice, (int *device), (device))
EXPORT(hipSetDevice, (int device), (device))
EXPORT(hipDeviceGetName, (char *name, int len, hipDevice_t device), (name, len, device))
EXPORT(hipDeviceGetPCIBusId, (char *id, int len, int device), (id, len, device))
EXPORT(hipDeviceGetAttribute, (int *value, hipDeviceAttribute_t which, int device),
       (value, which, device))
EXPORT(hipDeviceTotalMem, (size_t *bytes, hipDevice_t device), (bytes, device))
EXPORT(hipMemGetInfo, (size_t *free, size_t *total), (free, total))
EXPORT(hipMalloc, (void **address, size_t len), (address, len))
EXPORT(hipDeviceSynchronize, (), ())
EXPORT(hipFree, (void *address), (address))
EXPORT(hipHostMalloc, (void **start, size_t len, unsigned flags), (start, len, flags))
EXPORT(hipHostFree, (void *start), (start))
EXPORT(hipHostRegister, (void *start, size_t len, unsigned flags), (start, len, flags))
EXPORT(hipHostUnregister, (void *start), (start))
EXPORT(hipHostGetDevicePointer, (void **alias, void *start, unsigned flags), (alias, start, flags))
EXPORT(hipMemcpyAsync,
       (void *to, const void *from, size_t len, hipMemcpyKind kind, hipStream_t stream),
       (to, from, len, kind, stream))
EXPORT(hipMemsetAsync, (void *address, int value, size_t len, hipStream_t stream),
       (address, value, len, stream))
EXPORT(hipStreamCreateWithFlags, (hipStream_t *stream, unsigned flags), (stream, flags))
EXPORT(hipStreamDestroy, (hipStream_t stream), (stream))
EXPORT(hipStreamWaitEvent, (hipStream_t stream, hipEvent_t event, unsigned flags),
       (stream, event, flags))
EXPORT(hipEventCreateWithFlags, (hipEvent_t *event, unsigned flags), (event, flags))
EXPORT(hipEventDestroy, (hipEvent_t event), (event))
EXPORT(hipEventRecord, (hipEvent_t event, hipStream_t stream), (event, stream))
EXPORT(hipEventQuery, (hipEvent_t event), (event))

// HIP 5's header leaves graph capture out of this build, so these go straight to CUDA. The matrix
// calls the last two, as an engine would.
#define FORWARD(name, parameters, arguments)                             \
    extern "C" hipError_t shim_hip##name parameters asm("hip" #name);    \
    hipError_t shim_hip##name parameters { return hipCUDAErrorTohipError(cuda##name arguments); }

FORWARD(ThreadExchangeStreamCaptureMode, (hipStreamCaptureMode *mode), (mode))
FORWARD(StreamIsCapturing, (hipStream_t stream, hipStreamCaptureStatus *status), (stream, status))
FORWARD(StreamBeginCapture, (hipStream_t stream, hipStreamCaptureMode mode), (stream, mode))
FORWARD(StreamEndCapture, (hipStream_t stream, hipGraph_t *graph), (stream, graph))
