#pragma once

#include "collectives/arguments.h"
#include "collectives/call.h"
#include "shm/work_queue.h"

namespace fusedcomm {

using Job = WorkQueue::Job;

// Checks the arguments before anything is sent. The tensors' memory must outlive the job.
Job make_job(const Context& context, Arguments arguments);

// What the jobs run, one to a file.
void allreduce(const Context& context, Call& call, const Stream& tensors, ReduceOp op);
void adasum(const Context& context, Call& call, const Stream& tensors);
void broadcast(const Channel& channel, Call& call, const Stream& tensors, int root);
void allgather(const Channel& channel, Call& call, const Streams& outputs, const Stream& input);
void reduce_scatter(const Context& context, Call& call, const Stream& output, const Streams& inputs,
                    ReduceOp op);
void alltoall(const Channel& channel, Call& call, const Streams& outputs, const Streams& inputs);

}  // namespace fusedcomm
