// Arithmetic in float64 on arrays of any real dtype. A batch is 16 elements whatever the width of a
// vector, so every instruction set adds in the same order.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/kernels.h"
#include "kernels/vector/formats.h"

namespace fusedcomm {
namespace {

constexpr std::size_t kBatch = 16;
constexpr std::size_t kDoubleLanes = Plain<double>::kLanes;
constexpr std::size_t kBatchVectors = kBatch / kDoubleLanes;
using Doubles = Plain<double>::Vector;
using FewFloats = VectorOf<float, kDoubleLanes>::Type;

template <class Format>
constexpr std::size_t kItemBytes = sizeof(typename Format::Stored) / Format::kLanes;

// GCC 12 splits the generic conversion into halves.
Doubles to_doubles(FewFloats floats) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, floats);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(floats);
#else
  return __builtin_convertvector(floats, Doubles);
#endif
}

// These loops do enough arithmetic to hide the wait for memory, but the processor's own prefetcher
// stops at the end of each page. The address need not be valid.
void prefetch_after(const std::byte* address) {
  constexpr std::uintptr_t kAhead = 3072;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) + kAhead));
}

// These two stay in registers, since a vector read from two fresh stores would stall.
template <std::size_t First, std::size_t... Lanes>
FewFloats half_of(Floats floats, std::index_sequence<Lanes...> /*lanes*/) {
  return FewFloats{floats[First + Lanes]...};
}

template <std::size_t... Lanes>
Floats join(FewFloats low, FewFloats high, std::index_sequence<Lanes...> /*lanes*/) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(low, high, Lanes..., (kDoubleLanes + Lanes)...);
#else
  return Floats{low[Lanes]..., high[Lanes]...};
#endif
}

constexpr std::make_index_sequence<kDoubleLanes> kHalf;

// Calls `use(v, values)` for each vector of the batch at `from`.
template <class Format, class Use>
[[gnu::always_inline]] inline void load_batch(const std::byte* from, Use use) {
  if constexpr (std::is_base_of_v<SixteenBits, Format>) {
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kBatchVectors; v += 2, from += sizeof(HalfWords)) {
      const Floats floats = Format::decode(read<HalfWords>(from));
      use(v, to_doubles(half_of<0>(floats, kHalf)));
      use(v + 1, to_doubles(half_of<kDoubleLanes>(floats, kHalf)));
    }
  } else {
#pragma GCC unroll 8
    for (std::size_t v = 0; v < kBatchVectors; ++v) {
      if constexpr (std::is_same_v<Format, Plain<double>>) {
        use(v, read<Doubles>(from + v * sizeof(Doubles)));
      } else {
        use(v, to_doubles(read<FewFloats>(from + v * sizeof(FewFloats))));
      }
    }
  }
}

template <class Format>
[[gnu::always_inline]] inline void store_batch(std::byte* to, const Doubles* values) {
  if constexpr (std::is_base_of_v<SixteenBits, Format>) {
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kBatchVectors; v += 2, to += sizeof(HalfWords)) {
      write(to, Format::encode(join(__builtin_convertvector(values[v], FewFloats),
                                    __builtin_convertvector(values[v + 1], FewFloats), kHalf)));
    }
  } else {
#pragma GCC unroll 8
    for (std::size_t v = 0; v < kBatchVectors; ++v) {
      if constexpr (std::is_same_v<Format, Plain<double>>) {
        write(to + v * sizeof(Doubles), values[v]);
      } else {
        write(to + v * sizeof(FewFloats), __builtin_convertvector(values[v], FewFloats));
      }
    }
  }
}

// The end of an array, padded with zeros to a whole batch.
template <class Format>
struct LastBatch {
  LastBatch(const std::byte* from, std::size_t count) {
    std::memcpy(bytes, from, count * kItemBytes<Format>);
  }
  std::byte bytes[kBatch * kItemBytes<Format>]{};
};

double add_lanes(const Doubles* vectors) {
  double total = 0;
  for (std::size_t i = 0; i < kBatch; ++i) total += vectors[i / kDoubleLanes][i % kDoubleLanes];
  return total;
}

template <class Format>
[[gnu::flatten]] Dots dots(const std::byte* a, const std::byte* b, std::size_t count) {
  constexpr std::size_t kStep = kBatch * kItemBytes<Format>;
  Doubles aa[kBatchVectors]{};
  Doubles ab[kBatchVectors]{};
  Doubles bb[kBatchVectors]{};
  const auto step = [&](const std::byte* from_a, const std::byte* from_b) {
    prefetch_after(from_a);
    prefetch_after(from_b);
    Doubles x[kBatchVectors];
    load_batch<Format>(from_a, [&](std::size_t v, Doubles values) { x[v] = values; });
    load_batch<Format>(from_b, [&](std::size_t v, Doubles y) {
      aa[v] += x[v] * x[v];
      ab[v] += x[v] * y;
      bb[v] += y * y;
    });
  };
  for (; count >= kBatch; count -= kBatch, a += kStep, b += kStep) step(a, b);
  if (count > 0) step(LastBatch<Format>(a, count).bytes, LastBatch<Format>(b, count).bytes);
  return {add_lanes(aa), add_lanes(ab), add_lanes(bb)};
}

template <class To, class From>
[[gnu::flatten]] void weigh(const Operands& operands, const double* weights) {
  const Operands on = operands;  // a copy, which no write through a byte pointer can alias
  const std::size_t count = on.bytes / kItemBytes<From>;
  Doubles totals[kBatchVectors];
  const auto add_up = [&](auto load) {
    load(on.sources[0], [&](std::size_t v, Doubles x) { totals[v] = x * weights[0]; });
    for (int s = 1; s < on.source_count; ++s) {
      load(on.sources[s], [&](std::size_t v, Doubles x) { totals[v] += x * weights[s]; });
    }
  };
  std::size_t at = 0;
  for (; at + kBatch <= count; at += kBatch) {
    add_up([&](const std::byte* from, auto use) {
      prefetch_after(from + at * kItemBytes<From>);
      load_batch<From>(from + at * kItemBytes<From>, use);
    });
    for (int t = 0; t < on.target_count; ++t) {
      store_batch<To>(on.targets[t] + at * kItemBytes<To>, totals);
    }
  }
  if (at == count) return;
  add_up([&](const std::byte* from, auto use) {
    load_batch<From>(LastBatch<From>(from + at * kItemBytes<From>, count - at).bytes, use);
  });
  std::byte last[kBatch * kItemBytes<To>];
  store_batch<To>(last, totals);
  for (int t = 0; t < on.target_count; ++t) {
    std::memcpy(on.targets[t] + at * kItemBytes<To>, last, (count - at) * kItemBytes<To>);
  }
}

DotsFn find_dots(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return dots<Float16>;
    case DType::kBFloat16: return dots<BFloat16>;
    case DType::kFloat32: return dots<Plain<float>>;
    case DType::kFloat64: return dots<Plain<double>>;
    default: return nullptr;
  }
}

template <class Format>
WeighFn find_weigh_of(DType target, DType source) {
  if (target == source) return weigh<Format, Format>;
  if (target == DType::kFloat64) return weigh<Plain<double>, Format>;
  return source == DType::kFloat64 ? weigh<Format, Plain<double>> : nullptr;
}

WeighFn find_weigh(DType target, DType source) {
  switch (target == DType::kFloat64 ? source : target) {
    case DType::kFloat16: return find_weigh_of<Float16>(target, source);
    case DType::kBFloat16: return find_weigh_of<BFloat16>(target, source);
    case DType::kFloat32: return find_weigh_of<Plain<float>>(target, source);
    case DType::kFloat64: return find_weigh_of<Plain<double>>(target, source);
    default: return nullptr;
  }
}

}  // namespace
}  // namespace fusedcomm
