#pragma once

#include <sched.h>

#include <chrono>

namespace fusedcomm {

using Clock = std::chrono::steady_clock;

// How often a sleeping thread looks for dead peers, failures and Ctrl-C.
constexpr std::chrono::milliseconds kWatchInterval{50};

// Throws if the user asked to stop. Null on threads that cannot be asked.
using InterruptCheck = void (*)();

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
