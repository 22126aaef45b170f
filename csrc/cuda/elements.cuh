// What the kernels share: element types, 16-byte accesses and the launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/runtime.h"
#include "kernels/types.h"

namespace fusedcomm::cuda {

constexpr int kThreads = 256;
constexpr int kAccessBytes = 16;

// The type in which to compute with a T.
template <class T>
using Wide = std::conditional_t<sizeof(T) == 2, float, T>;

template <class T>
__device__ Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}

template <class T, class From>
__device__ T narrow(From value) {
  return static_cast<T>(static_cast<Wide<T>>(value));
}

// So many elements of the narrower type fill one access.
template <class A, class B = A>
constexpr int kLanes = kAccessBytes / (sizeof(A) < sizeof(B) ? sizeof(A) : sizeof(B));

template <class T, int Lanes>
struct alignas(Lanes == 1 ? sizeof(T) : kAccessBytes) Vector {
  T lanes[Lanes];
};

template <int Lanes, class T>
__device__ Vector<T, Lanes> load(const T* from) {
  return *reinterpret_cast<const Vector<T, Lanes>*>(from);
}

template <int Lanes, class T>
__device__ void store(T* to, const Vector<T, Lanes>& vector) {
  *reinterpret_cast<Vector<T, Lanes>*>(to) = vector;
}

__host__ __device__ inline bool aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kAccessBytes == 0;
}

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

// Calls `visit` with a value of the dtype's type.
template <class Visit>
void with_float(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kFloat16: return visit(__half{});
    case DType::kBFloat16: return visit(__nv_bfloat16{});
    case DType::kFloat32: return visit(float{});
    case DType::kFloat64: return visit(double{});
    default: throw std::invalid_argument(std::string("no kernel takes ") + name(dtype));
  }
}

template <class... Parameters>
void launch(Queue queue, std::int64_t columns, int rows, void (*kernel)(Parameters...),
            const std::type_identity_t<Parameters>&... arguments) {
  if (columns == 0 || rows == 0) return;
  if (columns > INT32_MAX) throw std::invalid_argument("too many blocks for one launch");
  queue.select();
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(columns), static_cast<unsigned>(rows));
  config.blockDim = dim3(kThreads);
  config.stream = queue.stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace fusedcomm::cuda
