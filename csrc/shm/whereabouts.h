#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "shm/waiting.h"

namespace fusedcomm {

enum class Collective : std::uint8_t {
  kAllReduce,
  kAllGather,
  kBroadcast,
  kReduceScatter,
  kAllToAll,
  kBarrier,
  // Not collectives, but calls in which a timeout may find a rank.
  kSend,
  kReceive,
};
const char* name(Collective collective);

// Where a rank is, for a peer that has waited too long. It lives in shared memory, and starts
// zeroed. Nothing is ordered by it, so all accesses are relaxed.
//
// A thread that waits inside a call shows life whenever it wakes. So a rank that is inside a call
// and shows none is not waiting for anyone: its process has been stopped.
class Whereabouts {
 public:
  // The owner calls these. Messages may be open at the same time as a collective.
  void enter(Collective collective, std::uint64_t number);
  void leave() { collective_.store(0, std::memory_order_relaxed); }
  void open_message(Collective kind);
  void close_messages() { message_.store(0, std::memory_order_relaxed); }
  // Those to other hosts, which the mailbox does not see.
  void count_remote_send(int change) { remote_sends_.fetch_add(change, std::memory_order_relaxed); }
  void show_life() { seen_.store(Clock::now(), std::memory_order_relaxed); }

  // "all_reduce #41", "send", or nothing.
  std::string last_call() const;
  std::string open_call() const;
  bool is_in_collective_of(const Whereabouts& other) const {
    const std::uint64_t mine = collective_.load(std::memory_order_relaxed);
    return mine != 0 && mine == other.collective_.load(std::memory_order_relaxed);
  }
  Clock::duration silence() const { return Clock::now() - seen_.load(std::memory_order_relaxed); }

 private:
  // Each call is its number << 8 | its Collective, which is never 0.
  std::atomic<std::uint64_t> last_;
  std::atomic<std::uint64_t> collective_;
  std::atomic<std::uint64_t> message_;
  std::atomic<int> remote_sends_;
  std::atomic<Clock::time_point> seen_;
};

}  // namespace fusedcomm
