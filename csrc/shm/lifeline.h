#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "shm/error.h"

namespace fusedcomm {

enum class Presence : std::uint8_t { kExpected, kPresent, kLeft, kFailed, kDead };

// Tells peers whether a rank is still there. It lives in shared memory, and starts zeroed.
//
// One of the rank's threads holds a robust mutex, which the kernel marks when that thread dies.
// Unlike a socket, a forked child cannot keep it alive; unlike a PID, a zombie does not count; and
// a stopped or slow process still holds it.
class Lifeline {
 public:
  // The owner calls both from one thread that lives from the first to the second.
  void hold();
  void release();

  // The owner says, at most once, why it will not take part any more.
  void report_failure(const Fault& fault);

  Presence probe();
  // Valid after probe() gave kFailed.
  Fault failure() const;

 private:
  void depart(Presence how);

  pthread_mutex_t mutex_;
  std::atomic<Presence> presence_;
  std::array<char, 2048> failure_;
};

}  // namespace fusedcomm
