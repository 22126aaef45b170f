#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "collectives/signature.h"
#include "collectives/stream.h"
#include "kernels/float_mode.h"
#include "kernels/kernels.h"
#include "shm/channel.h"
#include "shm/regions.h"

namespace fusedcomm {

// What a collective runs on.
struct Context {
  Channel& channel;
  Regions& regions;
  const Kernels& kernels;
};

// Finds the peers' counterparts of this rank's tensors in shared memory.
class Counterparts {
 public:
  Counterparts(int rank, std::vector<std::vector<std::size_t>> part_bytes)
      : rank_(rank), part_bytes_(std::move(part_bytes)) {}

  // The address, in `peer`'s tensor, of a piece of this rank's stream number `which`.
  std::byte* at(int peer, const Stream& stream, const Stream::Piece& piece,
                std::size_t which = 0) const {
    const auto distance = static_cast<std::ptrdiff_t>(part_bytes_[which][piece.index]);
    return stream.views()[piece.index].data() + (peer - rank_) * distance + piece.in_tensor;
  }

  // Copies `peer`'s counterpart of this rank's stream number `which` to `output`.
  void copy(int peer, const Stream& stream, const Stream& output, std::size_t which = 0) const {
    stream.for_each_piece({0, stream.bytes()}, [&](const Stream::Piece& piece) {
      output.views()[piece.index].write(0, piece.bytes, at(peer, stream, piece, which));
    });
  }

 private:
  int rank_;
  std::vector<std::vector<std::size_t>> part_bytes_;
};

// One collective's use of the channel. The first round carries the signature's hashes beside the
// data, so checking that the ranks agree costs no round of its own, and no output is written
// before they are known to.
class Call {
 public:
  Call(const Context& context, const Signature& signature);
  ~Call() { context_.channel.leave(); }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Tries to skip the staging; call it before any round. It succeeds if every rank has these
  // streams at the same place in shared memory. Then their contents are ready, and the collective
  // must end with one more round, after which nobody touches a peer's tensors.
  std::optional<Counterparts> share(std::span<const Stream> streams);

  // Channel::round. `extent` is for the collective's own use.
  void round(std::size_t extent = 0);

  // How much of a slot a round should use: little enough to stay in cache when ranks have cores,
  // and all of it when each round costs context switches.
  std::size_t chunk_bytes() const;
  // A chunk cut into one lane per rank.
  std::size_t lane_bytes() const;

 private:
  // Returns whether all ranks posted the same placement.
  bool first_round(std::uint64_t placement, std::size_t extent);

  const Context& context_;
  const Signature& signature_;
  bool checked_ = false;
  KeepDenormals keep_denormals_;
};

}  // namespace fusedcomm
