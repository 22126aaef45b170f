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
// `past_cache` says that the target is not in cache, and would not stay there until it is read.
using ConvertFn = bool (*)(std::byte* target, const std::byte* source, std::size_t count,
                           double scale, bool past_cache);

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

// One step of SGD or Adam, as coefficients. With g the sum of the gradients and w the weight:
//   g = g * gradient_scale + w * penalty
//   mean = mean * keep + g * take
//   square = square * keep_square + g * g * (1 - keep_square)
//   w = w * shrink - direction * step_size
// Adam's direction is mean / (sqrt(square) * root_scale + epsilon), and its keep is 1 - take.
// SGD's is g without a mean, g + mean * keep with `nesterov`, and otherwise the mean.
struct Rule {
  double gradient_scale;
  double penalty;
  double shrink;
  double step_size;
  double keep;
  double take;
  bool nesterov;
  bool adam;
  double keep_square;
  double root_scale;
  double epsilon;
};

// Arrays as long as the gradients. A moment that the optimizer does not keep is null.
struct UpdateOperands {
  Operands gradients;  // the targets receive copies of the new weights
  std::byte* weights;
  std::byte* mean;
  std::byte* square;
  std::byte* largest_square;  // AMSGrad's, which then takes the place of `square` in the direction
};

using UpdateFn = void (*)(const UpdateOperands&, const Rule&);

// The arithmetic for one instruction set. A finder returns null for what is not defined.
struct Kernels {
  const char* name;
  ReduceFn (*find_reduce)(DType dtype, ReduceOp op);
  ConvertFn (*find_convert)(DType target, DType source);
  DotsFn (*find_dots)(DType dtype);
  WeighFn (*find_weigh)(DType target, DType source);  // equal, or one of them float64
  UpdateFn (*find_update)(DType dtype);
};

// The sets that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// The set of that name, or the fastest for an empty name.
const Kernels& select_kernels(const std::string& name);

}  // namespace fusedcomm
