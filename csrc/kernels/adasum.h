#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/adasum_rule.h"
#include "kernels/adasum_tree.h"
#include "kernels/kernels.h"
#include "kernels/view.h"

namespace fusedcomm {

// Throws std::invalid_argument unless every tensor has a real floating-point dtype.
void require_adasum(const Kernels& kernels, const std::vector<View>& tensors);

// Adds as many sums as there are totals, from memory of any alignment.
void add_sums(std::span<Sum> totals, const std::byte* sums);

// The Adasum of each of several tensors, whose stretches may be spread over several holders. Each
// holder measures all of its rows once, solves, and combines them.
class Adasum {
 public:
  // Replaces this holder's sums by the totals over all holders, with the same bits for each.
  using Total = std::function<void(std::span<Sum>)>;

  // Takes only the dtypes from `tensors`.
  Adasum(const Kernels& kernels, const std::vector<View>& tensors, int inputs);
  Adasum(const Adasum&) = delete;
  Adasum& operator=(const Adasum&) = delete;

  void measure(const Rows& rows) { tensors_[rows.tensor].method->measure(rows); }
  // Calls `total` at least once, and equally often on every holder.
  void solve(std::span<const Rows> all, const Total& total);
  void combine(const Rows& rows, std::span<std::byte* const> targets) {
    tensors_[rows.tensor].method->combine(rows, targets);
  }

 private:
  struct Tensor {
    DType dtype;
    std::unique_ptr<AdasumMethod> method;
    bool solved = false;
  };

  std::unique_ptr<AdasumMethod> tree_method(DType dtype);
  // Returns whether all tensors are solved.
  bool advance(const Total& total);

  const Kernels& kernels_;
  std::size_t inputs_;
  TreeMethod::Scratch scratch_;
  std::vector<Tensor> tensors_;
};

}  // namespace fusedcomm
