#include "collectives/collectives.h"

#include <utility>

namespace fusedcomm {
namespace {

void run(const Context& context, const Arguments& arguments) {
  const Channel& channel = context.channel;
  const Streams& outputs = arguments.outputs;
  const Streams& inputs = arguments.inputs;
  const ReduceOp op = arguments.op.value_or(ReduceOp::kSum);
  const Signature signature = arguments.signature();
  Call call(context, signature);
  if (arguments.ballot) return allreduce(context, call, *arguments.ballot, ReduceOp::kMax);
  switch (arguments.collective) {
    case Collective::kAllReduce:
      if (channel.size() == 1) return;
      if (op == ReduceOp::kAdasum) return adasum(context, call, outputs[0]);
      return allreduce(context, call, outputs[0], op);
    case Collective::kBroadcast:
      if (channel.size() == 1) return;
      return broadcast(channel, call, signature.streams[0], arguments.root.value_or(0));
    case Collective::kAllGather: return allgather(channel, call, outputs, inputs[0]);
    case Collective::kReduceScatter: return reduce_scatter(context, call, outputs[0], inputs, op);
    case Collective::kAllToAll: return alltoall(channel, call, outputs, inputs);
    // A barrier is one empty round. Jobs run in order, so all earlier work has ended too.
    default: return call.round();
  }
}

}  // namespace

Job make_job(const Context& context, Arguments arguments) {
  arguments.check(context.channel.rank(), context.channel.size(), context.kernels);
  return [&context, arguments = std::move(arguments)] { run(context, arguments); };
}

}  // namespace fusedcomm
