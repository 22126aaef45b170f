#pragma once

#include <cstddef>

#include "collectives/call.h"

namespace fusedcomm {

// Consecutive rounds in which every rank has a lane's worth for every other. Each writes where it
// has just read, so a cache line moves between cores once a round and not twice.
class Trade {
 public:
  Trade(const Channel& channel, Call& call) : channel_(channel), call_(call) {}

  // Holds what `peer` sent in the last round, and takes what it is to get in the next.
  std::byte* place(int peer) const {
    return abroad_ ? channel_.inbox(peer) + lane(channel_.rank()) : channel_.outbox() + lane(peer);
  }

  void round(std::size_t extent = 0) {
    call_.round(extent);
    abroad_ = !abroad_;
  }

 private:
  std::size_t lane(int rank) const { return static_cast<std::size_t>(rank) * call_.lane_bytes(); }

  const Channel& channel_;
  Call& call_;
  bool abroad_ = false;
};

}  // namespace fusedcomm
