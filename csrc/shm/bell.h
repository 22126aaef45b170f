#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

namespace fusedcomm {

// Lets processes sleep until a condition in shared memory holds. Zeroed memory is a valid Bell.
//
// No wake-up is lost if the condition is written and read with sequentially consistent atomics:
// either the ringer sees the sleeper's count, or the sleeper sees the condition.
class Bell {
 public:
  // Call after making the condition true. Without sleepers this is one load.
  void ring() {
    if (sleepers_.load() == 0) return;
    rings_.fetch_add(1);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Returns after a ring, a signal or `limit`, or at once if the condition holds.
  template <class Condition>
  void sleep_unless(Condition holds, std::chrono::nanoseconds limit) {
    sleepers_.fetch_add(1);
    const std::uint32_t seen = rings_.load();
    if (!holds()) {
      const timespec span{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
      syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &span, nullptr, 0);
    }
    sleepers_.fetch_sub(1);
  }

 private:
  std::atomic<std::uint32_t> rings_;
  std::atomic<std::uint32_t> sleepers_;
};

// A bell whose condition is that the count of announcements has changed.
class News : public Bell {
 public:
  std::uint64_t count() const { return count_.load(); }
  void announce() {
    count_.fetch_add(1);
    ring();
  }

 private:
  std::atomic<std::uint64_t> count_;
};

}  // namespace fusedcomm
