#include "kernels/kernels.h"

#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace fusedcomm {

// One build of instruction_set.cpp defines each.
extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> sets;
#ifdef __x86_64__
  // Older clang has no name for F16C in __builtin_cpu_supports.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // NOLINT(readability-isolate-declaration)
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  if (f16c && __builtin_cpu_supports("avx2")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back(&avx512_kernels);
    }
    sets.push_back(&avx2_kernels);
  }
#endif
  sets.push_back(&portable_kernels);
  return sets;
}

const Kernels& select_kernels(const std::string& name) {
  std::string names;
  for (const Kernels* set : supported_kernels()) {
    if (name.empty() || name == set->name) return *set;
    names += (names.empty() ? "" : ", ") + std::string(set->name);
  }
  throw std::invalid_argument("This processor has no '" + name + "' kernels. It has: " + names);
}

}  // namespace fusedcomm
