#pragma once

#include <string>

#include "collectives/collectives.h"

namespace fusedcomm {

// The allreduce for ReduceOp::kAdasum, which combines each tensor of the stream on its own.
Job adasum(const Context& context, Stream tensors, std::string label);

}  // namespace fusedcomm
