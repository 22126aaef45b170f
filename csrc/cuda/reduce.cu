// Folds several ranks' buffers in rank order, to the same bits as the CPU kernels.
#include <algorithm>

#include "cuda/elements.cuh"
#include "cuda/kernels.h"

namespace fusedcomm::cuda {
namespace {

struct Sources {
  const void* addresses[kMaxSources];
  int size;
};

template <class T>
__device__ T fold(ReduceOp op, T a, T b) {
  // A NaN wins, as in torch.minimum and torch.maximum.
  if (op == ReduceOp::kMin) return a <= b || a != a ? a : b;
  if (op == ReduceOp::kMax) return a >= b || a != a ? a : b;
  if constexpr (std::is_integral_v<T>) {
    const auto x = static_cast<std::make_unsigned_t<T>>(a);  // which wraps
    const auto y = static_cast<std::make_unsigned_t<T>>(b);
    return static_cast<T>(op == ReduceOp::kProduct ? x * y : x + y);
  } else {
    return op == ReduceOp::kProduct ? a * b : a + b;
  }
}

template <int Lanes, class T>
__device__ void reduce_at(T* target, const Sources& sources, std::int64_t at, ReduceOp op) {
  Wide<T> totals[Lanes] = {};
  for (int source = 0; source < sources.size; ++source) {
    const auto next = load<Lanes>(static_cast<const T*>(sources.addresses[source]) + at);
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      const Wide<T> value = widen(next.lanes[lane]);
      totals[lane] = source == 0 ? value : fold(op, totals[lane], value);
    }
  }
  Vector<T, Lanes> result;
#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane) {
    if constexpr (!std::is_integral_v<T>) {
      if (op == ReduceOp::kAverage) totals[lane] /= static_cast<Wide<T>>(sources.size);
    }
    result.lanes[lane] = narrow<T>(totals[lane]);
  }
  store(target + at, result);
}

// The first `vectors` threads take a vector each, and the others one element of what is left.
template <class T>
__global__ void __launch_bounds__(kThreads)
    reduce_kernel(T* target, const __grid_constant__ Sources sources, std::int64_t vectors,
                  std::int64_t count, ReduceOp op) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread < vectors) {
    reduce_at<kLanes<T>>(target, sources, thread * kLanes<T>, op);
  } else if (const std::int64_t at = vectors * (kLanes<T> - 1) + thread; at < count) {
    reduce_at<1>(target, sources, at, op);
  }
}

}  // namespace

void reduce(Queue queue, void* target, std::span<const void* const> sources, std::int64_t count,
            DType dtype, ReduceOp op) {
  if (sources.empty() || sources.size() > kMaxSources) {
    throw std::invalid_argument("cannot reduce " + std::to_string(sources.size()) + " buffers");
  }
  const bool integral = dtype == DType::kInt32 || dtype == DType::kInt64;
  if (op > ReduceOp::kMax || (integral && op == ReduceOp::kAverage)) {
    throw std::invalid_argument(std::string("no kernel takes the ") + name(op) + " of " +
                                name(dtype));
  }
  Sources table{{}, static_cast<int>(sources.size())};
  std::copy(sources.begin(), sources.end(), table.addresses);
  const bool all_aligned = aligned(target) && std::all_of(sources.begin(), sources.end(), aligned);
  const auto run = [&]<class T>(T) {
    const std::int64_t vectors = all_aligned ? count / kLanes<T> : 0;
    const std::int64_t threads = count - vectors * (kLanes<T> - 1);
    launch(queue, divide_up(threads, kThreads), 1, reduce_kernel<T>, static_cast<T*>(target), table,
           vectors, count, op);
  };
  if (dtype == DType::kInt32) return run(std::int32_t{});
  if (dtype == DType::kInt64) return run(std::int64_t{});
  with_float(dtype, run);
}

}  // namespace fusedcomm::cuda
