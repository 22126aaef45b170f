#include "kernels/types.h"

#include <array>

namespace fusedcomm {
namespace {

struct DTypeFacts {
  const char* name;
  std::size_t bytes;
};

// Spelt as torch spells them: Python finds its codes by these names.
constexpr std::array<DTypeFacts, kDTypeCount> kDTypes{{
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"uint16", 2},
    {"int16", 2},
    {"uint32", 4},
    {"int32", 4},
    {"uint64", 8},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
    {"opaque8", 1},
}};

constexpr std::array<const char*, kReduceOpCount> kOps{"sum",  "average", "product", "min",   "max",
                                                       "band", "bor",     "bxor",    "adasum"};

}  // namespace

std::size_t item_bytes(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)].bytes; }
const char* name(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)].name; }
const char* name(ReduceOp op) { return kOps[static_cast<std::size_t>(op)]; }

}  // namespace fusedcomm
