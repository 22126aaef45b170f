#pragma once

#include <cstddef>
#include <memory>

namespace fusedcomm {

// Shared memory of one equal part per rank, all mapped by every rank.
//
// It is a memfd: it has no name that could outlive a killed job, and does not count against
// /dev/shm. Its size is sealed and each rank allocates its own part up front, so that a shortage
// is an error here and never a SIGBUS later, and the pages lie on their owner's NUMA node.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  // Returns a descriptor for the caller to pass to its peers and then close.
  static int create(int ranks, std::size_t part_bytes);

  Segment(int descriptor, int rank, int ranks, std::size_t part_bytes);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  std::size_t part_bytes() const { return part_bytes_; }
  std::byte* part(int rank) const { return base_ + static_cast<std::size_t>(rank) * part_bytes_; }

 private:
  int rank_;
  int ranks_;
  std::size_t part_bytes_;
  std::byte* base_ = nullptr;
};

}  // namespace fusedcomm
