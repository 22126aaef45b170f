// Checks that need no peer. Each throws std::invalid_argument.
#pragma once

#include "collectives/call.h"
#include "collectives/stream.h"

namespace fusedcomm {

void require_one_per_rank(const Context& context, const Streams& streams);
// A rank's own part of a call is both an input and an output, and the two must match.
void require_alike(const Stream& output, const Stream& input);
// The op must exist for every dtype, and the output must be writable.
void require_reducible(const Context& context, const Stream& output, ReduceOp op);
// No element may be written twice.
void require_writable(const Stream& output);

}  // namespace fusedcomm
