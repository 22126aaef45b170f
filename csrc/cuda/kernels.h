// The device kernels. Each call only enqueues, and none waits for the device or for a peer.
#pragma once

#include <cstdint>
#include <span>

#include "cuda/runtime.h"
#include "kernels/types.h"

namespace fusedcomm::cuda {

// A null source stands for zeros.
struct Copy {
  void* target;
  const void* source;
  std::int64_t count;
};

// target = source * scale, with one launch for up to 1,024 copies of any alignment. Sets `flags[i]`
// to 1, unless `flags` is null, if a result of copy i is not finite. uint8 is copied as it is.
void convert(Queue queue, std::span<const Copy> copies, DType target, DType source, double scale,
             std::int32_t* flags);

constexpr int kMaxSources = 64;

// Folds the sources in their order, halves in float32. The target may be one of them.
void reduce(Queue queue, void* target, std::span<const void* const> sources, std::int64_t count,
            DType dtype, ReduceOp op);

// One level of Adasum's tree, on this rank's shard of several tensors. Each row is a subtree of
// `width` inputs, or fewer for the last, and node n joins rows 2n and 2n + 1. A tile is a stretch
// of columns within one tensor, and the work of one block.
struct Level {
  static constexpr std::int64_t kAlignment = 8;  // of `columns`, and of both ends of a tile

  struct Tile {
    std::int64_t tensor;
    std::int64_t begin;
    std::int64_t end;
  };

  const void* matrix;
  DType dtype;
  std::int64_t columns;
  int inputs;
  int width;
  const Tile* tiles;  // on the device, in the order of their tensors
  int tile_count;
  const std::int64_t* first_tiles;  // on the device: one for each tensor, and then `tile_count`
  int tensors;
};

// Writes a.a, a.b and b.b to `sums[node][tensor]`, by way of `scratch[node][tile]`. The order of
// the additions depends only on the tiles.
void adasum_measure(Queue queue, const Level& level, double* scratch, double* sums);

// Writes the next level's rows, given `sums[input][node][tensor]` from all shards.
void adasum_combine(Queue queue, const Level& level, const double* sums, void* target, DType dtype);

}  // namespace fusedcomm::cuda
