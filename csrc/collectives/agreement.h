#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "collectives/arguments.h"
#include "collectives/call.h"

namespace fusedcomm {

// The part in shared memory of checking that the ranks of several hosts make the same call.
//
// Each rank writes a record with its signature's hashes. The host's first rank, its leader, joins
// them into a frame, trades frames with the other leaders, and hands all of them to its host. Every
// rank then judges for itself. A small call's data rides in the records, so the whole call costs
// one trip over the network.
class Agreement {
 public:
  // No frame is longer.
  static std::size_t frame_bytes(int hosts);

  // `rank` and `size` are those in the whole group. Checks the arguments.
  Agreement(Arguments arguments, int rank, int size, int hosts, const Kernels& kernels);

  const Arguments& arguments() const { return arguments_; }
  int rank() const { return rank_; }
  // Whether `conclude` also gives the call's results.
  bool carries_data() const { return carries_data_; }

  // Each is one round. Only a leader uses the memory. The first returns the length of its frame.
  std::size_t gather(const Context& context, std::span<std::byte> frame) const;
  // `frames` is every host's, `frame_bytes` apart. Returns whether all ranks agree.
  bool conclude(const Context& context, std::span<const std::byte> frames) const;

 private:
  using Payloads = std::vector<const std::byte*>;  // by rank; null where there is none

  // The call whose data moves.
  const Arguments& moved() const { return vote_ ? *vote_ : arguments_; }
  // What this rank sends.
  std::span<const Stream> sent() const;
  // Whether each host reduces its own ranks' data first. An average cannot be taken in steps.
  bool reduces_by_host() const { return moved().op && moved().op != ReduceOp::kAverage; }
  void deliver(const Context& context, const Payloads& payloads) const;

  Arguments arguments_;
  std::optional<Arguments> vote_;
  int rank_;
  int size_;
  int hosts_;
  bool carries_data_ = false;
};

}  // namespace fusedcomm
