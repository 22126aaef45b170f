// The CUDA runtime, with every status checked.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace fusedcomm::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or the next launch would report this error again
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// Where work is enqueued. The caller restores the thread's current device afterwards.
struct Queue {
  int device;
  cudaStream_t stream;

  void select() const { check(cudaSetDevice(device), "select the device"); }
};

}  // namespace fusedcomm::cuda
