// A format says how elements are stored, and moves a vector of them to and from the type in which
// arithmetic is done. That type is float for both kinds of half.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace fusedcomm {
namespace {

#if defined(__AVX512F__)
constexpr std::size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr std::size_t kVectorBytes = 32;
#else
constexpr std::size_t kVectorBytes = 16;
#endif

template <class T, std::size_t Lanes>
struct VectorOf {
  // GCC drops the attribute from an alias of a dependent type.
  typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));  // NOLINT(modernize-use-using)
};

constexpr std::size_t kFloatLanes = kVectorBytes / sizeof(float);
using Floats = VectorOf<float, kFloatLanes>::Type;
using Words = VectorOf<std::uint32_t, kFloatLanes>::Type;
using HalfWords = VectorOf<std::uint16_t, kFloatLanes>::Type;

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void write(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

template <class To, class From>
To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
struct Plain {
  using Scalar = T;
  using Vector = typename VectorOf<T, kVectorBytes / sizeof(T)>::Type;
  using Stored = Vector;
  static constexpr std::size_t kLanes = kVectorBytes / sizeof(T);
  static constexpr double kOverflow = __builtin_inf();  // the least magnitude stored as infinity
  static Vector decode(Stored stored) { return stored; }
  static Stored encode(Vector value) { return value; }
};

struct SixteenBits {
  using Scalar = float;
  using Vector = Floats;
  using Stored = HalfWords;
  static constexpr std::size_t kLanes = kFloatLanes;

  static Words widen(Stored stored) {
#if defined(__AVX512F__)
    return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(stored)));
#elif defined(__AVX2__)
    return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(stored)));
#else
    return __builtin_convertvector(stored, Words);
#endif
  }
  static Stored narrow(Words words) { return __builtin_convertvector(words, Stored); }
};

struct BFloat16 : SixteenBits {
  static constexpr double kOverflow = 0x1.ffp127;
  static Vector decode(Stored stored) { return bits_as<Floats>(widen(stored) << 16); }
  static Stored encode(Vector value) {
    const auto bits = bits_as<Words>(value);
    const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return narrow(value == value ? nearest_even : Words{} + 0x7fc0);
  }
};

struct Float16 : SixteenBits {
  static constexpr double kOverflow = 65520;
#if defined(__AVX512F__)
  // The masked forms, because GCC 12 warns about the undefined register in the plain ones.
  static Vector decode(Stored stored) {
    return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(stored));
  }
  static Stored encode(Vector value) {
    return bits_as<Stored>(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__)
  static Vector decode(Stored stored) { return _mm256_cvtph_ps(bits_as<__m128i>(stored)); }
  static Stored encode(Vector value) {
    return bits_as<Stored>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static Vector decode(Stored stored) {
    const Words half = widen(stored);
    const Words shifted = (half & 0x7fff) << 13;
    // The product corrects the exponent's bias, and normalises denormals on the way.
    const auto finite = bits_as<Words>(bits_as<Floats>(shifted) * 0x1p112F);
    const Words magnitude = (half & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite;
    return bits_as<Floats>(magnitude | ((half & 0x8000) << 16));
  }
  static Stored encode(Vector value) {
    const auto bits = bits_as<Words>(value);
    const Words magnitude = bits & 0x7fffffff;
    const Words normal = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // A float near 0.5 has the spacing of half denormals, so the addition does the rounding.
    const Words denormal = bits_as<Words>(bits_as<Floats>(magnitude) + 0.5F) - 0x3f000000;
    Words half = magnitude < 0x38800000 ? denormal : normal;
    half = magnitude >= 0x47800000 ? Words{} + 0x7c00 : half;
    half = magnitude > 0x7f800000 ? Words{} + 0x7e00 : half;
    return narrow(half | ((bits >> 16) & 0x8000));
  }
#endif
};

// The first `bytes` of a stored vector, and zeros after them. With this, the end of an array runs
// through the same arithmetic as the rest.
template <class Stored>
Stored read_part(const std::byte* from, std::size_t bytes) {
  Stored stored{};
  std::memcpy(&stored, from, bytes);
  return stored;
}

}  // namespace
}  // namespace fusedcomm
