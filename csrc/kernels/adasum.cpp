#include "kernels/adasum.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels/adasum_gram.h"

namespace fusedcomm {

void require_adasum(const Kernels& kernels, const std::vector<View>& tensors) {
  for (const View& view : tensors) {
    if (kernels.find_dots(view.dtype()) == nullptr) {
      throw std::invalid_argument("Adasum takes float16, bfloat16, float32 or float64, not " +
                                  view.describe());
    }
  }
}

void add_sums(std::span<Sum> totals, const std::byte* sums) {
  for (Sum& total : totals) {
    Sum sum = 0;
    std::memcpy(&sum, sums, sizeof(Sum));
    total += sum;
    sums += sizeof(Sum);
  }
}

Adasum::Adasum(const Kernels& kernels, const std::vector<View>& tensors, int inputs)
    : kernels_(kernels), inputs_(static_cast<std::size_t>(inputs)) {
  if (inputs < 1) throw std::invalid_argument("Adasum needs at least one input");
  require_adasum(kernels, tensors);
  for (const View& view : tensors) {
    const DType dtype = view.dtype();
    // A Gram matrix in float64 has no digits to spare for a result in float64.
    tensors_.push_back({dtype, dtype == DType::kFloat64
                                   ? tree_method(dtype)
                                   : std::make_unique<GramMethod>(kernels, dtype, inputs_)});
  }
}

std::unique_ptr<AdasumMethod> Adasum::tree_method(DType dtype) {
  return std::make_unique<TreeMethod>(kernels_, dtype, inputs_, scratch_);
}

void Adasum::solve(std::span<const Rows> all, const Total& total) {
  while (!advance(total)) {
    for (const Rows& rows : all) {
      if (!tensors_[rows.tensor].solved) measure(rows);
    }
  }
}

bool Adasum::advance(const Total& total) {
  std::vector<Sum> sums;
  for (const Tensor& tensor : tensors_) {
    if (!tensor.solved) std::ranges::copy(tensor.method->sums(), std::back_inserter(sums));
  }
  total(sums);
  const Sum* next = sums.data();
  for (Tensor& tensor : tensors_) {
    if (tensor.solved) continue;
    for (Sum& sum : tensor.method->sums()) sum = *next++;
    const auto progress = tensor.method->advance();
    tensor.solved = progress == AdasumMethod::Progress::kSolved;
    if (progress == AdasumMethod::Progress::kTooInaccurate) {
      tensor.method = tree_method(tensor.dtype);
    }
  }
  return std::ranges::all_of(tensors_, &Tensor::solved);
}

}  // namespace fusedcomm
