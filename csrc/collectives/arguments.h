#pragma once

#include <optional>
#include <string>

#include "collectives/signature.h"
#include "collectives/stream.h"
#include "kernels/kernels.h"

namespace fusedcomm {

// One rank's side of a collective. Whatever it writes is in `outputs`.
//
//   allreduce       outputs[0] is reduced in place
//   broadcast       the root's inputs[0] goes to the other ranks' outputs[0]
//   allgather       outputs[r] receives rank r's inputs[0]
//   reduce_scatter  rank r's outputs[0] receives the reduction of everyone's inputs[r]
//   alltoall        inputs[r] goes to rank r, and outputs[r] comes from it
//
// Sizes may differ from one r to another.
struct Arguments {
  Collective collective;
  Streams outputs{};
  Streams inputs{};
  std::optional<ReduceOp> op{};
  std::optional<int> root{};
  std::string label{};  // on which the ranks must agree too, and which errors show
  // With a ballot the ranks only compare the call, whose data a device moves. The ballot becomes
  // the maximum of all ranks' ballots.
  std::optional<Stream> ballot{};

  // Throws std::invalid_argument for whatever one rank can tell is wrong.
  void check(int rank, int size, const Kernels& kernels) const;
  // It borrows from these arguments.
  Signature signature() const;
};

}  // namespace fusedcomm
