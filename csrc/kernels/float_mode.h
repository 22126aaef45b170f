#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fusedcomm {

// Keeps denormals while in scope. torch.set_flush_denormal acts on one thread, and any thread may
// run a collective, so without this two ranks could compute different bits.
class KeepDenormals {
 public:
  KeepDenormals() : saved_(mode()) {
    if ((saved_ & kFlush) != 0) set_mode(saved_ & ~kFlush);
  }
  ~KeepDenormals() {
    if ((saved_ & kFlush) != 0) set_mode(saved_);
  }
  KeepDenormals(const KeepDenormals&) = delete;
  KeepDenormals& operator=(const KeepDenormals&) = delete;

 private:
#ifdef __x86_64__
  using Mode = unsigned;
  static constexpr Mode kFlush = 0x8040;  // MXCSR.FTZ and MXCSR.DAZ
  static Mode mode() { return _mm_getcsr(); }
  static void set_mode(Mode mode) { _mm_setcsr(mode); }
#else
  using Mode = std::uint64_t;
  static constexpr Mode kFlush = Mode{1} << 24;  // FPCR.FZ
  static Mode mode() {
    Mode mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(Mode mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#endif
  Mode saved_;
};

}  // namespace fusedcomm
