// The updates of torch's SGD, Adam and AdamW, on a gradient that is summed as it is read.
#pragma once

#include <type_traits>

#include "kernels/kernels.h"
#include "kernels/vector/formats.h"
#include "kernels/vector/wide.h"

namespace fusedcomm {
namespace {

// Correctly rounded on every instruction set.
template <class T>
typename Plain<T>::Vector square_root(typename Plain<T>::Vector value) {
  constexpr bool kSingle = std::is_same_v<T, float>;
#if defined(__AVX512F__)
  if constexpr (kSingle) return _mm512_maskz_sqrt_ps(0xffff, value);
  if constexpr (!kSingle) return _mm512_maskz_sqrt_pd(0xff, value);
#elif defined(__AVX2__)
  if constexpr (kSingle) return _mm256_sqrt_ps(value);
  if constexpr (!kSingle) return _mm256_sqrt_pd(value);
#else
  for (std::size_t lane = 0; lane < Plain<T>::kLanes; ++lane) {
    if constexpr (kSingle) value[lane] = __builtin_sqrtf(value[lane]);
    if constexpr (!kSingle) value[lane] = __builtin_sqrt(value[lane]);
  }
  return value;
#endif
}

template <class T>
[[gnu::flatten]] void update(const UpdateOperands& operands, const Rule& rule) {
  using Vector = typename Plain<T>::Vector;
  // Copies, which no write through a byte pointer can alias.
  const UpdateOperands on = operands;
  const bool adam = rule.adam;
  const bool nesterov = rule.nesterov;
  const auto scale = static_cast<T>(rule.gradient_scale);
  const auto penalty = static_cast<T>(rule.penalty);
  const auto shrink = static_cast<T>(rule.shrink);
  const auto step_size = static_cast<T>(rule.step_size);
  const auto keep = static_cast<T>(rule.keep);
  const auto take = static_cast<T>(rule.take);
  const auto keep_square = static_cast<T>(rule.keep_square);
  const auto take_square = static_cast<T>(1 - rule.keep_square);
  const auto root_scale = static_cast<T>(rule.root_scale);
  const auto epsilon = static_cast<T>(rule.epsilon);

  const auto step = [&](std::size_t at, auto load, auto store) {
    Vector gradient = load(on.gradients.sources[0] + at);
    for (int s = 1; s < on.gradients.source_count; ++s) {
      gradient += load(on.gradients.sources[s] + at);
    }
    Vector weight = load(on.weights + at);
    gradient *= scale;
    if (penalty != 0) gradient += weight * penalty;
    Vector direction = gradient;
    if (adam) {
      const Vector old_mean = load(on.mean + at);
      const Vector mean = old_mean + (gradient - old_mean) * take;
      Vector square = load(on.square + at) * keep_square + gradient * take_square * gradient;
      store(on.mean + at, mean);
      store(on.square + at, square);
      if (on.largest_square != nullptr) {
        const Vector largest = load(on.largest_square + at);
        square = largest > square ? largest : square;
        store(on.largest_square + at, square);
      }
      direction = mean / (square_root<T>(square) * root_scale + epsilon);
    } else if (on.mean != nullptr) {
      const Vector momentum = load(on.mean + at) * keep + gradient * take;
      store(on.mean + at, momentum);
      direction = nesterov ? gradient + momentum * keep : momentum;
    }
    weight = weight * shrink - direction * step_size;
    store(on.weights + at, weight);
    for (int t = 0; t < on.gradients.target_count; ++t) store(on.gradients.targets[t] + at, weight);
  };

  std::size_t at = 0;
  for (; at + sizeof(Vector) <= on.gradients.bytes; at += sizeof(Vector)) {
    step(
        at,
        [](const std::byte* from) {
          prefetch_after(from);
          return read<Vector>(from);
        },
        [](std::byte* to, Vector value) { write(to, value); });
  }
  if (const std::size_t rest = on.gradients.bytes - at; rest > 0) {
    step(
        at, [rest](const std::byte* from) { return read_part<Vector>(from, rest); },
        [rest](std::byte* to, Vector value) { std::memcpy(to, &value, rest); });
  }
}

UpdateFn find_update(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return update<float>;
    case DType::kFloat64: return update<double>;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace fusedcomm
