// Packs or unpacks many tensors in one launch. Each copy is cut into tiles of one size, a block
// takes one tile, and finds its copy by bisection. The table of copies travels as the kernel's
// argument, so that no memory has to outlive the call.
#include <algorithm>

#include "cuda/elements.cuh"
#include "cuda/kernels.h"

namespace fusedcomm::cuda {
namespace {

constexpr int kUnroll = 4;  // loads that a thread has in flight
// A launch copies its whole argument, so most take the short table. The limit is 32,764 bytes.
constexpr std::size_t kShortTable = 128;
constexpr std::size_t kLongTable = 1024;

template <class To, class From>
constexpr int kTile = kThreads * kUnroll * kLanes<To, From>;

template <std::size_t Capacity>
struct Table {
  Copy copies[Capacity];
  std::uint32_t first_tiles[Capacity];
  int size;
};

template <class To, class From>
struct Converter {
  Wide<To> scale;
  bool finite;

  __device__ To operator()(From value) {
    if constexpr (std::is_integral_v<To>) {
      return value;
    } else {
      const To result = narrow<To>(widen(value) * scale);
      finite &= static_cast<bool>(isfinite(widen(result)));
      return result;
    }
  }
};

// `count` is at most one tile.
template <class To, class From>
__device__ void convert_tile(To* target, const From* source, int count, Converter<To, From>& map) {
  constexpr int kWidth = kLanes<To, From>;
  const int thread = static_cast<int>(threadIdx.x);
  const int whole = aligned(target) && aligned(source) ? count / kWidth * kWidth : 0;
  // Bytes travel four to a register, or they would spill on sm_120.
  using Word = std::conditional_t<std::is_integral_v<From>, std::uint32_t, From>;
  constexpr int kWords = kWidth * sizeof(From) / sizeof(Word);
  Vector<Word, kWords> loaded[kUnroll] = {};
#pragma unroll
  for (int step = 0; step < kUnroll; ++step) {
    const int at = (step * kThreads + thread) * kWidth;
    if (at < whole) loaded[step] = load<kWords>(reinterpret_cast<const Word*>(source + at));
  }
#pragma unroll
  for (int step = 0; step < kUnroll; ++step) {
    const int at = (step * kThreads + thread) * kWidth;
    if (at >= whole) break;
    if constexpr (std::is_integral_v<To>) {
      store(reinterpret_cast<Word*>(target + at), loaded[step]);
    } else {
      Vector<To, kWidth> result;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) result.lanes[lane] = map(loaded[step].lanes[lane]);
      store(target + at, result);
    }
  }
  for (int at = whole + thread; at < count; at += kThreads) target[at] = map(source[at]);
}

template <class To, class From, std::size_t Capacity>
__global__ void __launch_bounds__(kThreads)
    convert_kernel(const __grid_constant__ Table<Capacity> table, double scale,
                   std::int32_t* flags) {
  // The last copy that starts at or before this tile, which passes over empty ones.
  int index = 0;
  for (int end = table.size; end - index > 1;) {
    const int middle = (index + end) / 2;
    if (table.first_tiles[middle] <= blockIdx.x) {
      index = middle;
    } else {
      end = middle;
    }
  }
  const Copy copy = table.copies[index];
  const std::int64_t begin = std::int64_t{blockIdx.x - table.first_tiles[index]} * kTile<To, From>;
  const std::int64_t left = copy.count - begin;
  const int count = left < kTile<To, From> ? static_cast<int>(left) : kTile<To, From>;
  To* const target = static_cast<To*>(copy.target) + begin;
  if (copy.source == nullptr) {
    for (int at = static_cast<int>(threadIdx.x); at < count; at += kThreads) {
      target[at] = narrow<To>(0);
    }
    return;
  }
  Converter<To, From> map{static_cast<Wide<To>>(scale), true};
  convert_tile(target, static_cast<const From*>(copy.source) + begin, count, map);
  if (!map.finite && flags != nullptr) flags[index] = 1;
}

template <class To, class From, std::size_t Capacity>
void launch_table(Queue queue, std::span<const Copy> copies, double scale, std::int32_t* flags) {
  Table<Capacity> table{};
  std::int64_t tiles = 0;
  for (const Copy& copy : copies) {
    table.copies[table.size] = copy;
    table.first_tiles[table.size++] = static_cast<std::uint32_t>(tiles);
    tiles += divide_up(copy.count, kTile<To, From>);
  }
  launch(queue, tiles, 1, convert_kernel<To, From, Capacity>, table, scale, flags);
}

template <class To, class From>
void convert_as(Queue queue, std::span<const Copy> copies, double scale, std::int32_t* flags) {
  for (std::size_t first = 0; first < copies.size(); first += kLongTable) {
    const auto part = copies.subspan(first, std::min(kLongTable, copies.size() - first));
    const auto run = part.size() <= kShortTable ? launch_table<To, From, kShortTable>
                                                : launch_table<To, From, kLongTable>;
    run(queue, part, scale, flags == nullptr ? nullptr : flags + first);
  }
}

}  // namespace

void convert(Queue queue, std::span<const Copy> copies, DType target, DType source, double scale,
             std::int32_t* flags) {
  if (target == DType::kUInt8 && source == target && scale == 1) {
    return convert_as<std::uint8_t, std::uint8_t>(queue, copies, scale, nullptr);
  }
  with_float(target, [&]<class To>(To) {
    with_float(source, [&]<class From>(From) {
      if constexpr (std::is_same_v<To, From> || sizeof(To) + sizeof(From) == 6) {
        convert_as<To, From>(queue, copies, scale, flags);
      } else {
        throw std::invalid_argument(std::string("no kernel converts ") + name(source) + " to " +
                                    name(target));
      }
    });
  });
}

}  // namespace fusedcomm::cuda
