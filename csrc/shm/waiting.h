#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstddef>

namespace fusedcomm {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kCacheLine = 128;  // two of x86's lines, which it prefetches in pairs

// How often a sleeping thread looks for dead peers, failures and Ctrl-C.
constexpr std::chrono::milliseconds kWatchInterval{50};

// Throws if the user asked to stop. Null on threads that cannot be asked.
using InterruptCheck = void (*)();

// Measures a wait that looks often. A long gap between looks hardly counts, because a job that was
// suspended as a whole has not been waiting for anyone.
class Patience {
 public:
  Clock::duration waited() {
    const auto now = Clock::now();
    waited_ += std::min<Clock::duration>(now - looked_, std::chrono::seconds(1));
    looked_ = now;
    return waited_;
  }

 private:
  Clock::time_point looked_ = Clock::now();
  Clock::duration waited_{};
};

// Whether the condition came true soon enough to save a sleep and its wake-up.
//
// Only the first microseconds are a true spin. After them each look yields the core, because the
// awaited rank may be queued on this very core even when others are idle.
template <class Condition>
bool poll_briefly(Condition holds, bool own_core) {
  constexpr int kSpins = 128;
  constexpr std::chrono::microseconds kWithCore{1000};
  constexpr std::chrono::microseconds kWithoutCore{100};
  for (int spin = 0; own_core && spin < kSpins; ++spin) {
    if (holds()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
  }
  const auto end = Clock::now() + (own_core ? kWithCore : kWithoutCore);
  while (!holds()) {
    if (Clock::now() > end) return false;
    sched_yield();
  }
  return true;
}

}  // namespace fusedcomm
