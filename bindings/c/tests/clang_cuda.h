// Lets clang 15 compile examples/graph.cu. CUDA's headers are newer than clang's own wrapper for
// them, so this stands in for the little of it that the example needs.
#pragma clang system_header

// Makes the headers define __global__ and the like, without their device library.
#define __CUDA_LIBDEVICE__
#include <__clang_cuda_builtin_vars.h>
#include <cuda_runtime.h>

// What <<<>>> calls.
extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream);
