#include "kernels/adasum_gram.h"

#include <cmath>

namespace fusedcomm {
namespace {

// All pairs of rows are measured a block at a time, so that each row is read from memory once.
constexpr std::size_t kBlockBytes = std::size_t{16} * 1024;

// A subtree's squared norm comes from the matrix with an error of about 1e-16 of what it would be
// without cancellation. Below this share of that, too few digits remain for a float32 result.
constexpr Sum kLeastSurvivingShare = 1e-7;

}  // namespace

GramMethod::GramMethod(const Kernels& kernels, DType dtype, std::size_t inputs)
    : dots_(kernels.find_dots(dtype)),
      weigh_(kernels.find_weigh(dtype, dtype)),
      item_bytes_(item_bytes(dtype)),
      inputs_(inputs),
      gram_(inputs * (inputs + 1) / 2),
      weights_(inputs, 1),
      sources_(inputs) {}

Sum& GramMethod::gram(std::size_t i, std::size_t j) {
  const auto [column, row] = std::minmax(i, j);
  return gram_[row * (row + 1) / 2 + column];
}

void GramMethod::measure(const Rows& rows) {
  for (std::size_t at = 0; at < rows.bytes; at += kBlockBytes) {
    const Rows block = rows.part(at, kBlockBytes);
    for (std::size_t j = 1; j < inputs_; ++j) {
      for (std::size_t i = 0; i < j; ++i) {
        const Dots dots = dots_(block.row(i), block.row(j), block.bytes / item_bytes_);
        gram(i, j) += dots.ab;
        if (j == 1) gram(0, 0) += dots.aa;
        if (i == 0) gram(j, j) += dots.bb;
      }
    }
  }
}

Sum GramMethod::dot(std::size_t begin, std::size_t end, std::size_t other_begin,
                    std::size_t other_end) {
  Sum total = 0;
  for (std::size_t i = begin; i < end; ++i) {
    for (std::size_t j = other_begin; j < other_end; ++j) {
      total += gram(i, j) * weights_[i] * weights_[j];
    }
  }
  return total;
}

bool GramMethod::nearly_cancels(const Node& node) {
  Sum reach = 0;
  for (std::size_t i = node.begin; i < node.end; ++i) {
    reach += std::abs(weights_[i]) * std::sqrt(gram(i, i));
  }
  return dot(node.begin, node.end, node.begin, node.end) < kLeastSurvivingShare * reach * reach;
}

AdasumMethod::Progress GramMethod::advance() {
  bool accurate = true;
  for (std::size_t width = 1; width < inputs_; width *= 2) {
    for_each_node(inputs_, width, [&](const Node& node) {
      const auto [begin, middle, end] = node;
      const auto [left, right] =
          node.coefficients(dot(begin, middle, begin, middle), dot(begin, middle, middle, end),
                            dot(middle, end, middle, end));
      for (std::size_t i = begin; i < end; ++i) {
        weights_[i] = static_cast<double>(weights_[i] * (i < middle ? left : right));
      }
      accurate = accurate && !nearly_cancels(node);
    });
  }
  return accurate ? Progress::kSolved : Progress::kTooInaccurate;
}

void GramMethod::combine(const Rows& rows, std::span<std::byte* const> targets) {
  for (std::size_t i = 0; i < inputs_; ++i) sources_[i] = rows.row(i);
  weigh_({sources_.data(), static_cast<int>(inputs_), targets.data(),
          static_cast<int>(targets.size()), rows.bytes},
         weights_.data());
}

}  // namespace fusedcomm
