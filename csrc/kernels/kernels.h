#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "kernels/types.h"

namespace fusedcomm {

// Equally long arrays of any alignment. A target may be one of the sources.
struct Operands {
  const std::byte* const* sources;
  int source_count;
  std::byte* const* targets;
  int target_count;
  std::size_t bytes;
};

// Folds the sources in their order, element by element, and writes the result to every target.
using ReduceFn = void (*)(const Operands&);

// target = source * scale, for `count` elements. Returns whether every result is finite.
using ConvertFn = bool (*)(std::byte* target, const std::byte* source, std::size_t count,
                           double scale);

struct Dots {
  double aa;
  double ab;
  double bb;
};

// The inner products of two arrays of `count` elements, in float64.
using DotsFn = Dots (*)(const std::byte* a, const std::byte* b, std::size_t count);

// Sums the sources times their weights, in order and in float64, and writes the result to every
// target. The operands' `bytes` is the length of a source.
using WeighFn = void (*)(const Operands&, const double* weights);

// The arithmetic for one instruction set. A finder returns null for what is not defined.
struct Kernels {
  const char* name;
  ReduceFn (*find_reduce)(DType dtype, ReduceOp op);
  ConvertFn (*find_convert)(DType target, DType source);
  DotsFn (*find_dots)(DType dtype);
  WeighFn (*find_weigh)(DType target, DType source);  // equal, or one of them float64
};

// The sets that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// The set of that name, or the fastest for an empty name.
const Kernels& select_kernels(const std::string& name);

}  // namespace fusedcomm
