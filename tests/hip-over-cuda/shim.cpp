// A HIP runtime that runs on NVIDIA GPUs, for testing the HIP backend with real DMA.
//
// AMD's headers implement HIP over CUDA as inline functions. This file exports the ones that the
// backend calls. It checks our use of the HIP API, and says nothing about AMD's driver.

// The HIP 5 headers mention these, and CUDA 12 no longer has them.
#define cudaBindTexture(...) cudaErrorNotSupported
#define cudaBindTexture2D(...) cudaErrorNotSupported
#define cudaGetTextureAlignmentOffset(...) cudaErrorNotSupported

#include <dlfcn.h>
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
EXPORT(hipModuleLoadData, (hipModule_t *module, const void *image), (module, image))
EXPORT(hipModuleGetFunction, (hipFunction_t *kernel, hipModule_t module, const char *name),
       (kernel, module, name))
EXPORT(hipModuleUnload, (hipModule_t module), (module))

// AMD's runtime ends the extra arguments with 3, and CUDA with null.
extern "C" hipError_t shim_launch(hipFunction_t kernel, unsigned x, unsigned y, unsigned z,
                                  unsigned width, unsigned height, unsigned depth, unsigned shared,
                                  hipStream_t stream, void **arguments,
                                  void **extra) asm("hipModuleLaunchKernel");
hipError_t shim_launch(hipFunction_t kernel, unsigned x, unsigned y, unsigned z, unsigned width,
                       unsigned height, unsigned depth, unsigned shared, hipStream_t stream,
                       void **arguments, void **extra) {
    if (!extra || extra[4] != (void *)3) return hipErrorInvalidValue;
    void *ended[] = {extra[0], extra[1], extra[2], extra[3], CU_LAUNCH_PARAM_END};
    return hipModuleLaunchKernel(kernel, x, y, z, width, height, depth, shared, stream, arguments,
                                 ended);
}

// HIP 5's header leaves graphs out of this build, so these go straight to CUDA.
#define FORWARD(name, parameters, arguments)                             \
    extern "C" hipError_t shim_hip##name parameters asm("hip" #name);    \
    hipError_t shim_hip##name parameters { return hipCUDAErrorTohipError(cuda##name arguments); }

FORWARD(ThreadExchangeStreamCaptureMode, (hipStreamCaptureMode *mode), (mode))
FORWARD(StreamIsCapturing, (hipStream_t stream, hipStreamCaptureStatus *status), (stream, status))
FORWARD(StreamBeginCapture, (hipStream_t stream, hipStreamCaptureMode mode), (stream, mode))
FORWARD(StreamEndCapture, (hipStream_t stream, hipGraph_t *graph), (stream, graph))
FORWARD(GraphDestroy, (hipGraph_t graph), (graph))
FORWARD(GraphInstantiateWithFlags,
        (hipGraphExec_t *ready, hipGraph_t graph, unsigned long long flags), (ready, graph, flags))
FORWARD(GraphLaunch, (hipGraphExec_t graph, hipStream_t stream), (graph, stream))
FORWARD(GraphExecDestroy, (hipGraphExec_t graph), (graph))

// NVRTC has the same calls as hiprtc, and its PTX stands in for AMD's code. It is the toolkit's, so
// it is looked for only when the backend builds its kernels.
static void *nvrtc(const char *name) {
    void *library = dlopen("libnvrtc.so", RTLD_NOW);
    return library ? dlsym(library, name) : nullptr;
}

constexpr int HIPRTC_ERROR_INTERNAL_ERROR = 11;

#define COMPILER(name, theirs, parameters, arguments)                       \
    extern "C" int hiprtc##name parameters {                                \
        auto function = (int(*) parameters)nvrtc("nvrtc" #theirs);          \
        return function ? function arguments : HIPRTC_ERROR_INTERNAL_ERROR; \
    }

COMPILER(CreateProgram, CreateProgram,
         (void **program, const char *source, const char *name, int count, const char **headers,
          const char **names),
         (program, source, name, count, headers, names))
COMPILER(DestroyProgram, DestroyProgram, (void **program), (program))
COMPILER(CompileProgram, CompileProgram, (void *program, int count, const char **options),
         (program, count, options))
COMPILER(GetProgramLogSize, GetProgramLogSize, (void *program, size_t *len), (program, len))
COMPILER(GetProgramLog, GetProgramLog, (void *program, char *log), (program, log))
COMPILER(GetCodeSize, GetPTXSize, (void *program, size_t *len), (program, len))
COMPILER(GetCode, GetPTX, (void *program, char *code), (program, code))
