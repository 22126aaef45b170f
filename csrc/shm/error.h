#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace fusedcomm {

// Communication failed for good. Bad arguments are std::invalid_argument, and harm nothing.
class CommError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// "rank 2", or "ranks 0-3, 5".
std::string name_ranks(std::vector<int> ranks);

// The same words for a fault, whichever transport found it.
std::string describe_death(const std::vector<int>& ranks);
std::string describe_exit(const std::vector<int>& ranks);
// `history` says what the absent ranks did last.
std::string describe_absence(const std::string& call, int rank, double seconds,
                             const std::vector<int>& absent, const std::string& history);

}  // namespace fusedcomm
