#pragma once

#include <vector>

#include "kernels/adasum_rule.h"
#include "kernels/kernels.h"

namespace fusedcomm {

// Every subtree is a weighted sum of the inputs, and the weights follow from the inputs' inner
// products, their Gram matrix. So one pass over the data measures, and one more combines.
class GramMethod final : public AdasumMethod {
 public:
  GramMethod(const Kernels& kernels, DType dtype, std::size_t inputs);

  void measure(const Rows& rows) override;
  std::span<Sum> sums() override { return gram_; }
  Progress advance() override;
  void combine(const Rows& rows, std::span<std::byte* const> targets) override;

 private:
  Sum& gram(std::size_t i, std::size_t j);
  // The inner product of the weighted sums over two ranges of inputs.
  Sum dot(std::size_t begin, std::size_t end, std::size_t other_begin, std::size_t other_end);
  bool nearly_cancels(const Node& node);

  DotsFn dots_;
  WeighFn weigh_;
  std::size_t item_bytes_;
  std::size_t inputs_;
  std::vector<Sum> gram_;  // the lower triangle
  std::vector<double> weights_;
  std::vector<const std::byte*> sources_;
};

}  // namespace fusedcomm
