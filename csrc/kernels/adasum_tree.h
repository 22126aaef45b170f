#pragma once

#include <array>
#include <vector>

#include "kernels/adasum_rule.h"
#include "kernels/kernels.h"

namespace fusedcomm {

// Follows the definition, with one pass over the data for each level. Subtrees are never stored:
// each pass rebuilds them in float64, a block at a time, from the coefficients found so far.
class TreeMethod final : public AdasumMethod {
 public:
  // A block for each input. A subtree's values replace those of its first input.
  using Scratch = std::vector<double>;

  TreeMethod(const Kernels& kernels, DType dtype, std::size_t inputs, Scratch& scratch);

  void measure(const Rows& rows) override;
  std::span<Sum> sums() override { return sums_; }
  Progress advance() override;
  void combine(const Rows& rows, std::span<std::byte* const> targets) override;

 private:
  std::byte* block(std::size_t input) const;
  // Builds the solved levels for at most one block of elements, and returns how many there are.
  std::size_t build(const Rows& rows);
  void scale(std::size_t input, std::size_t count, double factor) const;
  double within_range(std::size_t input, std::size_t count, Sum weight) const;

  const Kernels& kernels_;
  DType dtype_;
  std::size_t inputs_;
  Scratch& scratch_;
  std::size_t width_ = 1;                    // of the level being measured
  std::vector<Sum> sums_;                    // a.a, a.b and b.b for each node of that level
  std::vector<std::array<Sum, 2>> weights_;  // by a node's middle
  // By a subtree's first input: its block holds its values times this power of two, which keeps
  // them clear of both ends of float64's range.
  std::vector<Sum> lifts_;
};

}  // namespace fusedcomm
