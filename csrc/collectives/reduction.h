#pragma once

#include <array>

#include "collectives/call.h"
#include "collectives/stream.h"

namespace fusedcomm {

// Reduces ranges of `input` over all ranks, in rank order, into `output`. They may be one stream.
class Reduction {
 public:
  Reduction(const Context& context, const Stream& output, const Stream& input, ReduceOp op)
      : context_(context), output_(output), input_(input), op_(op) {}

  // The peers' values are at `offset` in their inboxes. The outbox at that offset is used as
  // scratch space. With `publish` the peers' values are overwritten with the result.
  void from_inboxes(Range range, std::size_t offset, bool publish);

  // The peers' values are in their stream number `which`. With `publish` they are overwritten
  // with the result. A long range is divided among this rank's cores.
  void from_counterparts(Range range, const Counterparts& peers, std::size_t which, bool publish);

 private:
  void on_this_thread(Range range, const Counterparts& peers, std::size_t which, bool publish);
  void apply(const Stream::Piece& piece, int target_count) const;

  const Context& context_;
  const Stream& output_;
  const Stream& input_;
  ReduceOp op_;
  std::array<const std::byte*, kMaxRanks> sources_;
  std::array<std::byte*, kMaxRanks> targets_;
};

}  // namespace fusedcomm
