#include "kernels/adasum_tree.h"

#include <cmath>

namespace fusedcomm {
namespace {

constexpr std::size_t kBlock = 512;  // elements

// The power of two that lets a block with this squared norm be squared in float64.
double factor_for_squaring(double norm) {
  if (norm < 0x1p-800) return 0x1p600;
  return norm > 0x1p800 ? 0x1p-600 : 1;
}

// Lowers no more than overflow demands, since that costs the smallest elements their last bits.
Sum lift_for(Sum norm) {
  if (norm < 0x1p-1000L) return 0x1p600L;
  return norm > 0x1p2000L ? 0x1p-48L : 1;
}

}  // namespace

TreeMethod::TreeMethod(const Kernels& kernels, DType dtype, std::size_t inputs, Scratch& scratch)
    : kernels_(kernels),
      dtype_(dtype),
      inputs_(inputs),
      scratch_(scratch),
      sums_(inputs / 2 * 3),
      weights_(inputs),
      lifts_(inputs, 1) {
  scratch.resize(inputs * kBlock);
}

std::byte* TreeMethod::block(std::size_t input) const {
  return reinterpret_cast<std::byte*>(&scratch_[input * kBlock]);
}

void TreeMethod::scale(std::size_t input, std::size_t count, double factor) const {
  std::byte* const values = block(input);
  const WeighFn weigh = kernels_.find_weigh(DType::kFloat64, DType::kFloat64);
  weigh({&values, 1, &values, 1, count * sizeof(double)}, &factor);
}

// A tiny subtree beside a huge one gets a weight that float64 cannot hold. This multiplies the
// block by the excess, and returns the rest.
double TreeMethod::within_range(std::size_t input, std::size_t count, Sum weight) const {
  while (std::isfinite(weight) && std::abs(weight) > 0x1p1000L) {
    scale(input, count, 0x1p500);
    weight *= 0x1p-500L;
  }
  return static_cast<double>(weight);
}

std::size_t TreeMethod::build(const Rows& rows) {
  const std::size_t count = rows.bytes / item_bytes(dtype_);
  const WeighFn widen = kernels_.find_weigh(DType::kFloat64, dtype_);
  const WeighFn weigh = kernels_.find_weigh(DType::kFloat64, DType::kFloat64);
  for (std::size_t input = 0; input < inputs_; ++input) {
    const std::byte* const source = rows.row(input);
    std::byte* const target = block(input);
    const double one = 1;
    widen({&source, 1, &target, 1, rows.bytes}, &one);
  }
  for (std::size_t width = 1; width < width_; width *= 2) {
    for_each_node(inputs_, width, [&](const Node& node) {
      const std::array blocks{block(node.begin), block(node.middle)};
      const std::array weights{within_range(node.begin, count, weights_[node.middle][0]),
                               within_range(node.middle, count, weights_[node.middle][1])};
      weigh({blocks.data(), 2, blocks.data(), 1, count * sizeof(double)}, weights.data());
    });
  }
  return count;
}

void TreeMethod::measure(const Rows& rows) {
  const DotsFn dots_of = kernels_.find_dots(DType::kFloat64);
  const std::size_t step = kBlock * item_bytes(dtype_);
  for (std::size_t at = 0; at < rows.bytes; at += step) {
    const std::size_t count = build(rows.part(at, step));
    Sum* sum = sums_.data();
    for_each_node(inputs_, width_, [&](const Node& node) {
      Dots dots = dots_of(block(node.begin), block(node.middle), count);
      const double a = factor_for_squaring(dots.aa);
      const double b = factor_for_squaring(dots.bb);
      if (a != 1 || b != 1) {
        scale(node.begin, count, a);
        scale(node.middle, count, b);
        dots = dots_of(block(node.begin), block(node.middle), count);
      }
      *sum++ += Sum{dots.aa} / a / a;
      *sum++ += Sum{dots.ab} / a / b;
      *sum++ += Sum{dots.bb} / b / b;
    });
  }
}

AdasumMethod::Progress TreeMethod::advance() {
  const Sum* sum = sums_.data();
  for_each_node(inputs_, width_, [&](const Node& node) {
    const Sum a = lifts_[node.begin];
    const Sum b = lifts_[node.middle];
    const Sum aa = *sum++ / a / a;
    const Sum ab = *sum++ / a / b;
    const Sum bb = *sum++ / b / b;
    const auto [left, right] = node.coefficients(aa, ab, bb);
    const Sum lift = lifts_[node.begin] = lift_for(std::max(aa, bb));
    weights_[node.middle] = {left * lift / a, right * lift / b};
  });
  std::ranges::fill(sums_, 0);
  width_ *= 2;
  return width_ < inputs_ ? Progress::kMeasureAgain : Progress::kSolved;
}

void TreeMethod::combine(const Rows& rows, std::span<std::byte* const> targets) {
  const WeighFn narrow = kernels_.find_weigh(dtype_, DType::kFloat64);
  const std::size_t step = kBlock * item_bytes(dtype_);
  const auto drop = static_cast<double>(1 / lifts_[0]);
  const std::byte* const root = block(0);
  for (std::size_t at = 0; at < rows.bytes; at += step) {
    const std::size_t count = build(rows.part(at, step));
    for (std::byte* target : targets) {
      target += at;
      narrow({&root, 1, &target, 1, count * sizeof(double)}, &drop);
    }
  }
}

}  // namespace fusedcomm
