#include "shm/error.h"

#include <algorithm>
#include <sstream>

namespace fusedcomm {

std::string name_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += (first == 0 ? "" : ", ") + std::to_string(ranks[first]);
    if (last > first) text += "-" + std::to_string(ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string describe_death(const std::vector<int>& ranks) {
  return name_ranks(ranks) +
         " died. Look in its output for the cause; a kill without any is often a lack of memory.";
}

std::string describe_exit(const std::vector<int>& ranks) {
  return name_ranks(ranks) +
         " closed the group or exited without making this call. If it raised an error, that is the "
         "cause; otherwise every rank must make the same calls.";
}

std::string describe_absence(const std::string& call, int rank, double seconds,
                             const std::vector<int>& absent, const std::string& history) {
  std::ostringstream text;
  text << call << " timed out on " << name_ranks({rank}) << " after " << seconds << " s";
  if (absent.empty()) {
    text << ", although no rank is missing. Raise the timeout if the data is only slow.";
  } else {
    text << ": " << name_ranks(absent) << " did not arrive"
         << (history.empty() ? "" : " (" + history + ")")
         << ". Find out where it is stuck, or raise the timeout if it is only slow.";
  }
  return text.str();
}

}  // namespace fusedcomm
