// The least that a staged float32 sum over two ranks can cost: no checks, no sleeping, no Python.
// Each round carries half a chunk to the rank that sums it, and the previous chunk's sums back.
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace {

constexpr std::size_t kHalf = 16384;  // floats

struct Slot {
  alignas(128) std::atomic<std::uint64_t> round;
  alignas(128) float input[kHalf];
  float sums[kHalf];
};

std::uint64_t round_number = 0;

}  // namespace

extern "C" std::size_t shared_bytes() { return 4 * sizeof(Slot); }

// `count` is a multiple of a whole chunk.
extern "C" void sum(void* shared, int rank, float* data, std::size_t count) {
  const auto slot = [shared](int owner, std::uint64_t round) -> Slot& {
    return static_cast<Slot*>(shared)[2 * owner + round % 2];
  };
  const std::size_t mine = rank * kHalf;
  const std::size_t theirs = kHalf - mine;
  for (std::size_t at = 0; at <= count; at += 2 * kHalf) {
    const std::uint64_t round = ++round_number;
    if (at < count) std::copy_n(data + at + theirs, kHalf, slot(rank, round).input);
    slot(rank, round).round.store(round, std::memory_order_release);
    const Slot& peer = slot(1 - rank, round);
    while (peer.round.load(std::memory_order_acquire) != round) {
    }
    if (at > 0) std::copy_n(peer.sums, kHalf, data + at - 2 * kHalf + theirs);
    if (at == count) return;
    float* __restrict own = data + at + mine;
    float* __restrict sums = slot(rank, round + 1).sums;
    for (std::size_t i = 0; i < kHalf; ++i) sums[i] = own[i] += peer.input[i];
  }
}
