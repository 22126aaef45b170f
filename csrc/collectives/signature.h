#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "collectives/stream.h"
#include "shm/channel.h"

namespace fusedcomm {

// Everything about a call on which the ranks must agree.
struct Signature {
  Collective collective;
  const std::string& label;
  std::optional<ReduceOp> op{};
  std::optional<int> root{};
  // What every rank knows: one stream, or one for each rank.
  std::span<const Stream> streams{};
  // What only the two ends know: one stream to and one from each rank.
  std::span<const Stream> sent{};
  std::span<const Stream> received{};

  // Equal on ranks that agree.
  std::uint64_t fingerprint() const;
  // A hash of what is sent minus one of what is received. Over ranks that agree, it sums to zero.
  std::uint64_t balance(int rank) const;
};

// Hashes ignore dimensions of size 1, so shapes that differ only in those match.
std::uint64_t hash(const View& view);
std::uint64_t hash(const Stream& stream);
std::uint64_t mix(std::uint64_t state, std::uint64_t word);

}  // namespace fusedcomm
