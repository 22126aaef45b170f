#pragma once

#include "kernels/kernels.h"
#include "kernels/vector/formats.h"

namespace fusedcomm {
namespace {

template <class To, class From>
bool convert(std::byte* target, const std::byte* source, std::size_t count, double scale) {
  using In = typename From::Stored;
  using Out = typename To::Stored;
  using Scalar = typename To::Scalar;
  constexpr std::size_t kLanes = To::kLanes;
  constexpr auto kLimit = static_cast<Scalar>(To::kOverflow);

  const auto factor = static_cast<Scalar>(scale);
  auto finite = typename To::Vector{} < kLimit;  // true in every lane
  const auto step = [&](In stored) {
    const auto value = From::decode(stored) * factor;
    finite &= (value < kLimit) & (value > -kLimit);
    return To::encode(value);
  };
  for (; count >= kLanes; count -= kLanes, source += sizeof(In), target += sizeof(Out)) {
    write(target, step(read<In>(source)));
  }
  if (count > 0) {
    const Out last = step(read_part<In>(source, count * (sizeof(In) / kLanes)));
    std::memcpy(target, &last, count * (sizeof(Out) / kLanes));
  }
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    if (finite[lane] == 0) return false;
  }
  return true;
}

template <class To>
ConvertFn find_convert_to(DType source) {
  switch (source) {
    case DType::kFloat16: return convert<To, Float16>;
    case DType::kBFloat16: return convert<To, BFloat16>;
    case DType::kFloat32: return convert<To, Plain<float>>;
    default: return nullptr;
  }
}

ConvertFn find_convert(DType target, DType source) {
  switch (target) {
    case DType::kFloat16: return find_convert_to<Float16>(source);
    case DType::kBFloat16: return find_convert_to<BFloat16>(source);
    case DType::kFloat32: return find_convert_to<Plain<float>>(source);
    case DType::kFloat64: return source == target ? convert<Plain<double>, Plain<double>> : nullptr;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace fusedcomm
