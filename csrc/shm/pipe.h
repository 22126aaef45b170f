#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "shm/waiting.h"

namespace fusedcomm {

// A ring of bytes from one rank to another, laid over zeroed shared memory. It never waits.
//
// Both ends move in whole grains, so nothing of that size or less is ever cut by the ring's end.
// Whatever the other end writes into the counters, the spans stay inside the ring.
class Pipe {
 public:
  static constexpr std::size_t kGrain = 64;

  explicit Pipe(std::span<std::byte> memory)
      : counters_(*reinterpret_cast<Counters*>(memory.data())),
        ring_(memory.subspan(sizeof(Counters))) {}

  // The writer fills some of the room, and then commits that much.
  std::span<std::byte> room() const {
    const std::uint64_t written = counters_.written.load(std::memory_order_relaxed);
    const std::uint64_t used = written - counters_.read.load(std::memory_order_acquire);
    return stretch(written, ring_.size() - used);
  }
  void commit(std::size_t bytes) const {
    counters_.written.fetch_add(whole_grains(bytes), std::memory_order_release);
  }

  // The reader copies some of the contents, and then consumes that much.
  std::span<const std::byte> contents() const {
    const std::uint64_t read = counters_.read.load(std::memory_order_relaxed);
    return stretch(read, counters_.written.load(std::memory_order_acquire) - read);
  }
  void consume(std::size_t bytes) const {
    counters_.read.fetch_add(whole_grains(bytes), std::memory_order_release);
  }

 private:
  struct Counters {
    alignas(kCacheLine) std::atomic<std::uint64_t> written;
    alignas(kCacheLine) std::atomic<std::uint64_t> read;
  };

  static std::size_t whole_grains(std::size_t bytes) {
    return (bytes + kGrain - 1) / kGrain * kGrain;
  }

  // At most half the ring, so that the two ends can copy at the same time.
  std::span<std::byte> stretch(std::uint64_t position, std::size_t bytes) const {
    const std::size_t start = position % ring_.size();
    const std::size_t length = std::min({bytes, ring_.size() - start, ring_.size() / 2});
    return ring_.subspan(start, length / kGrain * kGrain);
  }

  Counters& counters_;
  std::span<std::byte> ring_;
};

}  // namespace fusedcomm
