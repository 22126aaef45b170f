// Stands in for the CUDA runtime, so that the unchanged sources of csrc/cuda run on a CPU.
// A launch runs block after block. It goes on the queues of tests/cuda/streams.py, or runs at once
// if that is not installed.
#pragma once

#include <cmath>
#include <cstddef>
#include <functional>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

using std::fma;
using std::isfinite;

struct dim3 {
  dim3(unsigned columns = 1, unsigned rows = 1) : x(columns), y(rows) {}
  unsigned x;
  unsigned y;
};

extern dim3 gridDim, blockIdx, threadIdx;
void __syncthreads();

enum cudaError_t { cudaSuccess, cudaErrorUnknown };
enum { cudaIpcMemLazyEnablePeerAccess = 1 };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

cudaError_t launch_grid(const cudaLaunchConfig_t& config, std::function<void()> thread);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 32764);
  return launch_grid(*config, [=] { kernel(arguments...); });
}

struct cudaIpcMemHandle_t {
  int process;
  int descriptor;
  std::size_t bytes;
};

cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* memory);
cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned flags);
cudaError_t cudaIpcCloseMemHandle(void* memory);

inline const char* cudaGetErrorString(cudaError_t) { return "the emulated call failed"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
