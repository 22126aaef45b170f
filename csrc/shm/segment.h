#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace fusedcomm {

// Shared memory of one equal part per rank, all mapped by every rank.
//
// It is a memfd: it has no name that could outlive a killed job, and does not count against
// /dev/shm. Its size is sealed and each rank allocates its own part up front, so that a shortage
// is an error here and never a SIGBUS later, and the pages lie on their owner's NUMA node.
// What the system refuses is a std::system_error.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  // Returns a descriptor for the caller to pass to its peers and then close.
  static int create(int ranks, std::size_t part_bytes);

  Segment(int descriptor, int rank, int ranks, std::size_t part_bytes);
  // Every rank's segment, in ordinary memory, for a rank on its own or ranks that are threads.
  static std::vector<std::shared_ptr<Segment>> within_process(int ranks, std::size_t part_bytes);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  std::size_t part_bytes() const { return part_bytes_; }
  std::byte* part(int rank) const {
    return base_.get() + static_cast<std::size_t>(rank) * part_bytes_;
  }

 private:
  Segment(std::shared_ptr<std::byte> base, int rank, int ranks, std::size_t part_bytes);

  int rank_;
  int ranks_;
  std::size_t part_bytes_;
  std::shared_ptr<std::byte> base_;
};

}  // namespace fusedcomm
