#pragma once

#include <cstddef>
#include <cstdint>

namespace fusedcomm {

// kOpaque stands for any other one-byte type, such as float8: it is moved but never reduced.
enum class DType : std::uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
  kOpaque,
};
constexpr int kDTypeCount = static_cast<int>(DType::kOpaque) + 1;

enum class ReduceOp : std::uint8_t {
  kSum,
  kAverage,
  kProduct,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor,
  kAdasum
};
constexpr int kReduceOpCount = static_cast<int>(ReduceOp::kAdasum) + 1;

std::size_t item_bytes(DType dtype);
const char* name(DType dtype);
const char* name(ReduceOp op);

}  // namespace fusedcomm
