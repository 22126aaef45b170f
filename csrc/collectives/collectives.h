// Each function checks its arguments, throwing std::invalid_argument before anything is sent, and
// returns the job that does the work. The tensors' memory must outlive the job. Ranks must also
// agree on the label, which errors show.
#pragma once

#include <string>

#include "collectives/call.h"
#include "collectives/stream.h"
#include "shm/work_queue.h"

namespace fusedcomm {

using Job = WorkQueue::Job;

// In place.
Job allreduce(const Context& context, Stream tensors, ReduceOp op, std::string label);
Job broadcast(const Context& context, Stream tensors, int root, std::string label);

// outputs[r] receives rank r's input. The ranks' sizes may differ.
Job allgather(const Context& context, Streams outputs, Stream input, std::string label);
// Rank r's output receives the reduction of everyone's inputs[r]. The ranks' sizes may differ.
Job reduce_scatter(const Context& context, Stream output, Streams inputs, ReduceOp op,
                   std::string label);
// inputs[r] goes to rank r, and outputs[r] comes from it.
Job alltoall(const Context& context, Streams outputs, Streams inputs, std::string label);

Job barrier(const Context& context, std::string label);

}  // namespace fusedcomm
