// From Python's values to the core's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <vector>

#include "bindings/tensor.h"
#include "collectives/stream.h"
#include "kernels/types.h"

namespace fusedcomm {

inline std::byte* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline DType to_dtype(int code) {
  if (code < 0 || code >= kDTypeCount) throw std::invalid_argument("unknown dtype code");
  return static_cast<DType>(code);
}

inline ReduceOp to_op(int code) {
  if (code < 0 || code >= kReduceOpCount) throw std::invalid_argument("unknown op code");
  return static_cast<ReduceOp>(code);
}

inline View to_view(const Tensor& tensor) {
  return {tensor.data, tensor.dtype, {tensor.shape.begin(), tensor.shape.end()}, tensor.strides};
}

// Nothing unless the tensor's values are just the bytes at its address in host memory.
inline std::optional<View> view_if_addressable(nanobind::handle tensor) {
  const std::optional<Tensor> fields = read_tensor(tensor);
  if (!fields || !fields->on_cpu()) return std::nullopt;
  View view = to_view(*fields);
  if (is_disguised(tensor, view.dtype())) return std::nullopt;
  return view;
}

// Only for describing the tensor, and never for reaching its memory.
inline std::optional<View> view_on_any_device(nanobind::handle tensor) {
  const std::optional<Tensor> fields = read_tensor(tensor);
  return fields ? std::optional(to_view(*fields)) : std::nullopt;
}

// For a tensor that is known to be addressable.
inline View to_view(nanobind::handle tensor) {
  const std::optional<Tensor> fields = read_tensor(tensor);
  if (!fields || !fields->on_cpu()) throw std::invalid_argument("a tensor is not in host memory");
  return to_view(*fields);
}

inline Stream to_stream(const nanobind::list& tensors) {
  std::vector<View> views;
  views.reserve(tensors.size());
  for (const nanobind::handle tensor : tensors) views.push_back(to_view(tensor));
  return Stream(std::move(views));
}

}  // namespace fusedcomm
