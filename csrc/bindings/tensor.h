// Reads a torch tensor through DLPack's C exchange API. That is a stable ABI, so it needs no
// libtorch, and it takes half the time that the tensor's Python properties do.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string_view>

#include "kernels/types.h"

namespace fusedcomm {

// It borrows from the tensor, and lasts only until Python code runs.
struct Tensor {
  std::byte* data;
  nanobind::dlpack::device device;
  DType dtype;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;

  bool on_cpu() const {
    return device.device_type == nanobind::device::cpu::value ||
           device.device_type == nanobind::device::cuda_host::value;  // pinned
  }
  std::int64_t count() const {
    return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
  }
  // Whether its elements lie in memory as those of such a tensor do. The stride of a dimension of
  // size 1 means nothing, and autograd's often differs from a parameter's.
  bool lies_like(nanobind::dlpack::device place, std::span<const std::int64_t> sizes,
                 std::span<const std::int64_t> steps) const {
    if (device.device_type != place.device_type || device.device_id != place.device_id ||
        !std::ranges::equal(shape, sizes)) {
      return false;
    }
    for (std::size_t i = 0; i < shape.size(); ++i) {
      if (shape[i] > 1 && strides[i] != steps[i]) return false;
    }
    return true;
  }
};

namespace dlpack {

// DLPackExchangeAPI, as far as the one function that is used here.
struct Exchange {
  std::uint32_t major;
  std::uint32_t minor;
  const Exchange* older;
  std::array<void (*)(), 3> owning_conversions;
  int (*describe)(void* object, nanobind::dlpack::dltensor* out);
};

inline const Exchange& exchange_of(nanobind::handle tensor) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nanobind::object capsule = nanobind::getattr(tensor.type(), attribute, nanobind::none());
  if (capsule.is_none()) {
    nanobind::raise_type_error("expected a tensor, got %s", nanobind::inst_name(tensor).c_str());
  }
  const auto* table =
      static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (table == nullptr) throw nanobind::python_error();
  while (table != nullptr && table->major != 1) table = table->older;
  if (table == nullptr || table->describe == nullptr) {
    nanobind::raise("this torch does not offer version 1 of DLPack's exchange API");
  }
  return *table;
}

inline std::optional<DType> to_dtype(nanobind::dlpack::dtype type) {
  using Code = nanobind::dlpack::dtype_code;
  constexpr auto key = [](Code code, int bits) { return static_cast<int>(code) << 16 | bits; };
  const int bits = type.bits * type.lanes;
  switch (key(static_cast<Code>(type.code), bits)) {
    case key(Code::Bool, 8): return DType::kBool;
    case key(Code::UInt, 8): return DType::kUInt8;
    case key(Code::Int, 8): return DType::kInt8;
    case key(Code::UInt, 16): return DType::kUInt16;
    case key(Code::Int, 16): return DType::kInt16;
    case key(Code::UInt, 32): return DType::kUInt32;
    case key(Code::Int, 32): return DType::kInt32;
    case key(Code::UInt, 64): return DType::kUInt64;
    case key(Code::Int, 64): return DType::kInt64;
    case key(Code::Float, 16): return DType::kFloat16;
    case key(Code::Bfloat, 16): return DType::kBFloat16;
    case key(Code::Float, 32): return DType::kFloat32;
    case key(Code::Float, 64): return DType::kFloat64;
    case key(Code::Complex, 32): return DType::kComplex32;
    case key(Code::Complex, 64): return DType::kComplex64;
    case key(Code::Complex, 128): return DType::kComplex128;
    default: return bits == 8 ? std::optional(DType::kOpaque) : std::nullopt;
  }
}

}  // namespace dlpack

// Nothing for a tensor without strided memory, such as a sparse one, or of an unknown dtype.
inline std::optional<Tensor> read_tensor(nanobind::handle tensor) {
  nanobind::dlpack::dltensor fields;
  if (dlpack::exchange_of(tensor).describe(tensor.ptr(), &fields) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = dlpack::to_dtype(fields.dtype);
  if (!dtype) return std::nullopt;
  const auto dimensions = static_cast<std::size_t>(fields.ndim);
  return Tensor{static_cast<std::byte*>(fields.data) + fields.byte_offset,
                fields.device,
                *dtype,
                {fields.shape, dimensions},
                {fields.strides, dimensions}};
}

// Whether the values differ from the bytes in a way that DLPack does not tell: torch negates and
// conjugates lazily, and exports int1 to int7 as int8.
inline bool is_disguised(nanobind::handle tensor, DType dtype) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  if (tensor.attr(is_neg)().is(Py_True)) return true;
  switch (dtype) {
    case DType::kComplex32:
    case DType::kComplex64:
    case DType::kComplex128: return tensor.attr("is_conj")().is(Py_True);
    case DType::kInt8:
    case DType::kUInt8: {
      const nanobind::str name = nanobind::repr(tensor.attr("dtype"));
      return !std::string_view(name.c_str()).ends_with('8');
    }
    default: return false;
  }
}

}  // namespace fusedcomm
