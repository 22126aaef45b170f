#pragma once

#include <type_traits>

#include "kernels/kernels.h"
#include "kernels/vector/formats.h"

namespace fusedcomm {
namespace {

template <ReduceOp Op, class V>
V combine(V a, V b) {
  if constexpr (Op == ReduceOp::kSum || Op == ReduceOp::kAverage) return a + b;
  if constexpr (Op == ReduceOp::kProduct) return a * b;
  // A NaN wins, as in torch.minimum and torch.maximum.
  if constexpr (Op == ReduceOp::kMin) return ((a <= b) | (a != a)) ? a : b;
  if constexpr (Op == ReduceOp::kMax) return ((a >= b) | (a != a)) ? a : b;
  if constexpr (Op == ReduceOp::kAnd) return a & b;
  if constexpr (Op == ReduceOp::kOr) return a | b;
  if constexpr (Op == ReduceOp::kXor) return a ^ b;
}

template <class Format, ReduceOp Op>
struct Fold {
  using Vector = typename Format::Vector;
  static Vector next(Vector so_far, Vector value) { return combine<Op>(so_far, value); }
  static Vector finish(Vector total, int count) {
    if constexpr (Op == ReduceOp::kAverage) {
      const auto divisor = static_cast<typename Format::Scalar>(count);
      // Multiplying is faster, but gives the same bits only for a power of two.
      const auto bits = static_cast<unsigned>(count);
      return (bits & (bits - 1U)) == 0 ? total * (1 / divisor) : total / divisor;
    }
    return total;
  }
};

// Lanes alternate between real and imaginary parts.
template <class Format>
struct ComplexProduct {
  using Vector = typename Format::Vector;
  static Vector next(Vector a, Vector b) {
    Vector product{};
    for (std::size_t i = 0; i < Format::kLanes; i += 2) {
      product[i] = a[i] * b[i] - a[i + 1] * b[i + 1];
      product[i + 1] = a[i] * b[i + 1] + a[i + 1] * b[i];
    }
    return product;
  }
  static Vector finish(Vector total, int /*count*/) { return total; }
};

// Reduces `Width` vectors at offset `at`. They stay in registers across all sources.
template <class Format, class Rule, std::size_t Width, class Read, class Write>
[[gnu::always_inline]] inline void reduce_step(const Operands& on, std::size_t at, Read read_at,
                                               Write write_at) {
  constexpr std::size_t kStep = sizeof(typename Format::Stored);
  typename Format::Vector totals[Width];
  for (std::size_t w = 0; w < Width; ++w) {
    totals[w] = Format::decode(read_at(on.sources[0] + at + w * kStep));
  }
  for (int s = 1; s < on.source_count; ++s) {
    const std::byte* source = on.sources[s] + at;
    for (std::size_t w = 0; w < Width; ++w) {
      totals[w] = Rule::next(totals[w], Format::decode(read_at(source + w * kStep)));
    }
  }
  typename Format::Stored results[Width];
  for (std::size_t w = 0; w < Width; ++w) {
    results[w] = Format::encode(Rule::finish(totals[w], on.source_count));
  }
  for (int t = 0; t < on.target_count; ++t) {
    std::byte* target = on.targets[t] + at;
    for (std::size_t w = 0; w < Width; ++w) write_at(target + w * kStep, results[w]);
  }
}

template <class Format, class Rule>
void reduce(const Operands& operands) {
  using Stored = typename Format::Stored;
  constexpr std::size_t kStep = sizeof(Stored);
  constexpr std::size_t kWidth = 4;
  const Operands on = operands;  // a copy, which no write through a byte pointer can alias
  std::size_t at = 0;
  for (; at + kWidth * kStep <= on.bytes; at += kWidth * kStep) {
    reduce_step<Format, Rule, kWidth>(
        on, at, [](const std::byte* from) { return read<Stored>(from); },
        [](std::byte* to, Stored value) { write(to, value); });
  }
  for (; at < on.bytes; at += kStep) {
    const std::size_t part = on.bytes - at < kStep ? on.bytes - at : kStep;
    reduce_step<Format, Rule, 1>(
        on, at, [part](const std::byte* from) { return read_part<Stored>(from, part); },
        [part](std::byte* to, Stored value) { std::memcpy(to, &value, part); });
  }
}

template <class Format, ReduceOp Op>
constexpr ReduceFn kReduce = reduce<Format, Fold<Format, Op>>;

// The exact mean, rounded toward zero: the sum is taken in a type that cannot overflow.
template <class T>
void average_integers(const Operands& on) {
  using Wide = std::conditional_t<sizeof(T) == 8, __int128_t, std::int64_t>;
  for (std::size_t at = 0; at < on.bytes; at += sizeof(T)) {
    Wide total = 0;
    for (int s = 0; s < on.source_count; ++s) total += read<T>(on.sources[s] + at);
    const auto mean = static_cast<T>(total / on.source_count);
    for (int t = 0; t < on.target_count; ++t) write(on.targets[t] + at, mean);
  }
}

template <class Format>
ReduceFn find_real(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum: return kReduce<Format, ReduceOp::kSum>;
    case ReduceOp::kAverage: return kReduce<Format, ReduceOp::kAverage>;
    case ReduceOp::kProduct: return kReduce<Format, ReduceOp::kProduct>;
    case ReduceOp::kMin: return kReduce<Format, ReduceOp::kMin>;
    case ReduceOp::kMax: return kReduce<Format, ReduceOp::kMax>;
    default: return nullptr;
  }
}

template <class Format>
ReduceFn find_complex(ReduceOp op) {
  if (op == ReduceOp::kProduct) return reduce<Format, ComplexProduct<Format>>;
  return op == ReduceOp::kSum || op == ReduceOp::kAverage ? find_real<Format>(op) : nullptr;
}

template <class T>
ReduceFn find_integer(ReduceOp op) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  using Bytes = Plain<std::uint8_t>;
  switch (op) {
    case ReduceOp::kSum: return kReduce<Wrapping, ReduceOp::kSum>;
    case ReduceOp::kAverage: return average_integers<T>;
    case ReduceOp::kProduct: return kReduce<Wrapping, ReduceOp::kProduct>;
    case ReduceOp::kMin: return kReduce<Plain<T>, ReduceOp::kMin>;
    case ReduceOp::kMax: return kReduce<Plain<T>, ReduceOp::kMax>;
    case ReduceOp::kAnd: return kReduce<Bytes, ReduceOp::kAnd>;
    case ReduceOp::kOr: return kReduce<Bytes, ReduceOp::kOr>;
    case ReduceOp::kXor: return kReduce<Bytes, ReduceOp::kXor>;
    default: return nullptr;
  }
}

// The arithmetic result cast to bool: a sum or a mean is true when any input is.
ReduceFn find_bool(ReduceOp op) {
  if (op == ReduceOp::kSum || op == ReduceOp::kAverage) op = ReduceOp::kOr;
  return find_integer<std::uint8_t>(op);
}

ReduceFn find_reduce(DType dtype, ReduceOp op) {
  switch (dtype) {
    case DType::kBool: return find_bool(op);
    case DType::kUInt8: return find_integer<std::uint8_t>(op);
    case DType::kInt8: return find_integer<std::int8_t>(op);
    case DType::kUInt16: return find_integer<std::uint16_t>(op);
    case DType::kInt16: return find_integer<std::int16_t>(op);
    case DType::kUInt32: return find_integer<std::uint32_t>(op);
    case DType::kInt32: return find_integer<std::int32_t>(op);
    case DType::kUInt64: return find_integer<std::uint64_t>(op);
    case DType::kInt64: return find_integer<std::int64_t>(op);
    case DType::kFloat16: return find_real<Float16>(op);
    case DType::kBFloat16: return find_real<BFloat16>(op);
    case DType::kFloat32: return find_real<Plain<float>>(op);
    case DType::kFloat64: return find_real<Plain<double>>(op);
    case DType::kComplex32: return find_complex<Float16>(op);
    case DType::kComplex64: return find_complex<Plain<float>>(op);
    case DType::kComplex128: return find_complex<Plain<double>>(op);
    default: return nullptr;
  }
}

}  // namespace
}  // namespace fusedcomm
