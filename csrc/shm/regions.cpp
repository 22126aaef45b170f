#include "shm/regions.h"

namespace fusedcomm {

void Regions::add(const std::shared_ptr<Segment>& segment) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [](const Entry& entry) { return entry.owner.expired(); });
  const auto begin = reinterpret_cast<std::uintptr_t>(segment->part(segment->rank()));
  entries_.push_back({++added_, begin, segment->part_bytes(), segment});
}

std::optional<Regions::Place> Regions::find(const std::byte* data, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (const Entry& entry : entries_) {
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(data) - entry.begin;
    if (offset < entry.part_bytes && bytes <= entry.part_bytes - offset && !entry.owner.expired()) {
      return Place{entry.region, offset, entry.part_bytes};
    }
  }
  return std::nullopt;
}

}  // namespace fusedcomm
