#pragma once

#include "kernels/kernels.h"
#include "kernels/vector/formats.h"
#include "kernels/vector/wide.h"

namespace fusedcomm {
namespace {

// A streaming store saves reading the line that it overwrites. `to` is aligned to the vector.
template <class Stored>
void stream(std::byte* to, Stored value) {
#ifdef __AVX2__
  if constexpr (sizeof(Stored) == 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), bits_as<__m128i>(value));
  } else if constexpr (sizeof(Stored) == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bits_as<__m256i>(value));
  } else {
#ifdef __AVX512F__
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bits_as<__m512i>(value));
#endif
  }
#else
  write(to, value);
#endif
}

// Orders the streaming stores before whatever tells a peer of them.
void end_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

template <class To, class From>
bool convert(std::byte* target, const std::byte* source, std::size_t count, double scale,
             bool past_cache) {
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
  if (past_cache && reinterpret_cast<std::uintptr_t>(target) % sizeof(Out) == 0) {
    for (; count >= kLanes; count -= kLanes, source += sizeof(In), target += sizeof(Out)) {
      prefetch_after(source);
      stream(target, step(read<In>(source)));
    }
    end_streaming();
  }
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
