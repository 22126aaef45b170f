// The two passes of a level of Adasum; kernels/adasum_rule.h states the rule. Inner products are
// float64, which holds the square of any float32, and are added without atomics.
#include "cuda/elements.cuh"
#include "cuda/kernels.h"

namespace fusedcomm::cuda {
namespace {

constexpr int kDots = 3;  // a.a, a.b and b.b

__host__ __device__ int rows_of(const Level& level) {
  return (level.inputs + level.width - 1) / level.width;
}

template <class T>
__device__ const T* row_of(const Level& level, unsigned row) {
  return static_cast<const T*>(level.matrix) + row * level.columns;
}

// Adds up the threads' dots in a fixed tree, and writes them to this block's place in `totals`.
__device__ void total_over_block(const double (&dots)[kDots], double* totals) {
  __shared__ double shared[kDots][kThreads];
  const unsigned thread = threadIdx.x;
  for (int dot = 0; dot < kDots; ++dot) shared[dot][thread] = dots[dot];
  __syncthreads();
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    if (thread < half) {
      for (int dot = 0; dot < kDots; ++dot) shared[dot][thread] += shared[dot][thread + half];
    }
    __syncthreads();
  }
  const std::int64_t block = std::int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  if (thread < kDots) totals[block * kDots + thread] = shared[thread][0];
}

// A block for each tile and node.
template <class T>
__global__ void __launch_bounds__(kThreads) measure_tiles(Level level, double* scratch) {
  constexpr int kWidth = kLanes<T>;
  const Level::Tile tile = level.tiles[blockIdx.x];
  const T* const left = row_of<T>(level, 2 * blockIdx.y);
  const T* const right = left + level.columns;
  double dots[kDots] = {};
#pragma unroll 4
  for (auto at = tile.begin + threadIdx.x * kWidth; at < tile.end; at += kThreads * kWidth) {
    const auto as = load<kWidth>(left + at);
    const auto bs = load<kWidth>(right + at);
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      const double a = widen(as.lanes[lane]);
      const double b = widen(bs.lanes[lane]);
      dots[0] = fma(a, a, dots[0]);
      dots[1] = fma(a, b, dots[1]);
      dots[2] = fma(b, b, dots[2]);
    }
  }
  total_over_block(dots, scratch);
}

// A block for each tensor and node.
__global__ void __launch_bounds__(kThreads)
    total_tiles(Level level, const double* scratch, double* sums) {
  const double* const of_node = scratch + std::int64_t{blockIdx.y} * level.tile_count * kDots;
  const std::int64_t end = level.first_tiles[blockIdx.x + 1];
  double dots[kDots] = {};
  for (auto tile = level.first_tiles[blockIdx.x] + threadIdx.x; tile < end; tile += kThreads) {
    for (int dot = 0; dot < kDots; ++dot) dots[dot] += of_node[tile * kDots + dot];
  }
  total_over_block(dots, sums);
}

struct Weights {
  double left;
  double right;
};

// Every rank adds the shards' sums in rank order, and so finds the same weights.
__device__ Weights weigh(const Level& level, const double* sums, int node, std::int64_t tensor) {
  const std::int64_t nodes = rows_of(level) / 2;
  double dots[kDots] = {};
  for (int shard = 0; shard < level.inputs; ++shard) {
    const double* const part = sums + ((shard * nodes + node) * level.tensors + tensor) * kDots;
    for (int dot = 0; dot < kDots; ++dot) dots[dot] += part[dot];
  }
  const int beyond = level.inputs - (2 * node + 1) * level.width;
  const double m = level.width;
  const double n = beyond < level.width ? beyond : level.width;
  return {dots[0] == 0 ? 1 : 1 - dots[1] * m / (dots[0] * (m + n)),
          dots[2] == 0 ? 1 : 1 - dots[1] * n / (dots[2] * (m + n))};
}

// A block for each tile and row of the target. A last row without a partner is carried over.
template <class To, class From>
__global__ void __launch_bounds__(kThreads)
    combine_tiles(Level level, const double* sums, To* target) {
  constexpr int kWidth = kLanes<To, From>;
  const Level::Tile tile = level.tiles[blockIdx.x];
  const int node = static_cast<int>(blockIdx.y);
  const bool paired = 2 * node + 1 < rows_of(level);
  const Weights weights = paired ? weigh(level, sums, node, tile.tensor) : Weights{1, 0};
  const From* const left = row_of<From>(level, 2 * blockIdx.y);
  const From* const right = paired ? left + level.columns : left;
  target += node * level.columns;
#pragma unroll 2
  for (auto at = tile.begin + threadIdx.x * kWidth; at < tile.end; at += kThreads * kWidth) {
    const auto as = load<kWidth>(left + at);
    const auto bs = load<kWidth>(right + at);
    Vector<To, kWidth> result;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      result.lanes[lane] =
          narrow<To>(weights.left * widen(as.lanes[lane]) + weights.right * widen(bs.lanes[lane]));
    }
    store(target + at, result);
  }
}

void require_valid(const Level& level) {
  if (level.width < 1 || level.width >= level.inputs) {
    throw std::invalid_argument("Adasum's tree has no such level");
  }
  if (!aligned(level.matrix) || level.columns % Level::kAlignment != 0) {
    throw std::invalid_argument("Adasum's rows are not aligned");
  }
}

}  // namespace

void adasum_measure(Queue queue, const Level& level, double* scratch, double* sums) {
  require_valid(level);
  const int nodes = rows_of(level) / 2;
  with_float(level.dtype, [&]<class T>(T) {
    launch(queue, level.tile_count, nodes, measure_tiles<T>, level, scratch);
  });
  launch(queue, level.tensors, nodes, total_tiles, level, scratch, sums);
}

void adasum_combine(Queue queue, const Level& level, const double* sums, void* target,
                    DType dtype) {
  require_valid(level);
  with_float(dtype, [&]<class To>(To) {
    with_float(level.dtype, [&]<class From>(From) {
      if constexpr (std::is_same_v<To, From> || sizeof(To) == 8 || sizeof(From) == 8) {
        launch(queue, level.tile_count, (rows_of(level) + 1) / 2, combine_tiles<To, From>, level,
               sums, static_cast<To*>(target));
      } else {
        throw std::invalid_argument("Adasum changes dtype only to and from float64");
      }
    });
  });
}

}  // namespace fusedcomm::cuda
