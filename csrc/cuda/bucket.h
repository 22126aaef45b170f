// Pairs gradients with their places in a bucket. In Python that takes the host longer than the copy
// takes the device.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "bindings/tensor.h"
#include "cuda/kernels.h"

namespace fusedcomm::cuda {

class Bucket {
 public:
  // Each view fills one block of memory, which the caller keeps alive.
  Bucket(const nanobind::list& views, DType gradient_dtype) : plain_(gradient_dtype) {
    for (const nanobind::handle tensor : views) {
      const Tensor view = read_tensor(tensor).value();
      device_ = view.device;
      packed_ = view.dtype;
      places_.push_back({view.data,
                         view.count(),
                         {view.shape.begin(), view.shape.end()},
                         {view.strides.begin(), view.strides.end()}});
    }
  }

  // Both return false, and do nothing, unless each gradient lies like its view. None is packed as
  // zeros, and is passed over in unpacking.
  bool pack(Queue queue, const nanobind::list& gradients, double scale, std::int32_t* flags) const {
    std::vector<Copy> copies;
    const auto add = [&](const Place& place, const Tensor* gradient) {
      copies.push_back({place.data, gradient == nullptr ? nullptr : gradient->data, place.count});
    };
    if (!for_each_pair(gradients, add)) return false;
    const nanobind::gil_scoped_release unlocked;
    convert(queue, copies, packed_, plain_, scale, flags);
    return true;
  }

  bool unpack(Queue queue, const nanobind::list& gradients, double scale) const {
    std::vector<Copy> copies;
    const auto add = [&](const Place& place, const Tensor* gradient) {
      if (gradient != nullptr) copies.push_back({gradient->data, place.data, place.count});
    };
    if (!for_each_pair(gradients, add)) return false;
    const nanobind::gil_scoped_release unlocked;
    convert(queue, copies, plain_, packed_, scale, nullptr);
    return true;
  }

 private:
  struct Place {
    std::byte* data;
    std::int64_t count;
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
  };

  template <class Visit>
  bool for_each_pair(const nanobind::list& gradients, Visit visit) const {
    if (gradients.size() != places_.size()) return false;
    auto place = places_.begin();
    for (const nanobind::handle given : gradients) {
      std::optional<Tensor> gradient;
      if (!given.is_none()) {
        if (!is_disguised(given, plain_)) gradient = read_tensor(given);
        if (!gradient || !fits(*gradient, *place)) return false;
      }
      visit(*place++, gradient ? &*gradient : nullptr);
    }
    return true;
  }

  bool fits(const Tensor& gradient, const Place& place) const {
    return gradient.dtype == plain_ && (gradient.data != nullptr || place.count == 0) &&
           gradient.lies_like(device_, place.shape, place.strides);
  }

  DType plain_;
  DType packed_{};
  nanobind::dlpack::device device_;
  std::vector<Place> places_;
};

}  // namespace fusedcomm::cuda
