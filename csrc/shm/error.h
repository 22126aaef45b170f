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

}  // namespace fusedcomm
