#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shm/segment.h"

namespace fusedcomm {

// The segments from which tensors were handed out. Tensors own them; this only finds them.
class Regions {
 public:
  struct Place {
    std::uint64_t region;  // the same number on every rank
    std::size_t offset;    // within this rank's part
    std::size_t part_bytes;
  };

  // All ranks add their segments in the same order.
  void add(const std::shared_ptr<Segment>& segment);
  std::optional<Place> find(const std::byte* data, std::size_t bytes);

 private:
  struct Entry {
    std::uint64_t region;
    std::uintptr_t begin;
    std::size_t part_bytes;
    std::weak_ptr<Segment> owner;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::uint64_t added_ = 0;
};

}  // namespace fusedcomm
