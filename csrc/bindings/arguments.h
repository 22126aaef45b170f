// From Python's values to the core's. A tensor is (address, dtype code, shape, strides), where
// empty strides mean contiguous.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <vector>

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

// torch.Size is a subclass of tuple, for which nanobind's own conversion takes a slow path.
inline std::vector<std::int64_t> to_sizes(nanobind::handle sizes) {
  std::vector<std::int64_t> values;
  const auto tuple = nanobind::cast<nanobind::tuple>(sizes);
  values.reserve(tuple.size());
  for (const nanobind::handle size : tuple) values.push_back(nanobind::cast<std::int64_t>(size));
  return values;
}

inline View to_view(nanobind::handle tensor) {
  const auto fields = nanobind::cast<nanobind::tuple>(tensor);
  if (fields.size() != 4) throw std::invalid_argument("a tensor has four fields");
  return {to_pointer(nanobind::cast<std::uintptr_t>(fields[0])),
          to_dtype(nanobind::cast<int>(fields[1])), to_sizes(fields[2]), to_sizes(fields[3])};
}

inline Stream to_stream(const nanobind::list& tensors) {
  std::vector<View> views;
  views.reserve(tensors.size());
  for (const nanobind::handle tensor : tensors) views.push_back(to_view(tensor));
  return Stream(std::move(views));
}

inline Streams to_streams(const nanobind::list& lists) {
  Streams streams;
  streams.reserve(lists.size());
  for (const nanobind::handle list : lists) {
    streams.push_back(to_stream(nanobind::cast<nanobind::list>(list)));
  }
  return streams;
}

}  // namespace fusedcomm
