// A slot has one lane per rank. In each round, lane r carries the next chunk of the input for rank
// r, and rank r reduces that lane of every slot.
#include "collectives/collectives.h"
#include "collectives/reduction.h"

namespace fusedcomm {
namespace {

// Without staging, an output must not lie on an input that a peer may still be reading.
bool can_write_directly(const Stream& output, const Streams& inputs, std::size_t me) {
  for (std::size_t i = 0; i < output.views().size(); ++i) {
    const View& out = output.views()[i];
    if (!out.contiguous()) return false;
    for (std::size_t peer = 0; peer < inputs.size(); ++peer) {
      if (peer == me || i >= inputs[peer].views().size()) continue;
      const View& in = inputs[peer].views()[i];
      if (in.data() < out.data() + out.bytes() && out.data() < in.data() + in.bytes()) return false;
    }
  }
  return true;
}

}  // namespace

void reduce_scatter(const Context& context, Call& call, const Stream& output, const Streams& inputs,
                    ReduceOp op) {
  const Channel& channel = context.channel;
  const auto me = static_cast<std::size_t>(channel.rank());
  Reduction reduction(context, output, inputs[me], op);
  const bool direct = can_write_directly(output, inputs, me);
  if (const auto peers = direct ? call.share(inputs) : std::nullopt) {
    reduction.from_counterparts({0, output.bytes()}, *peers, me, false);
    call.round();
    return;
  }
  const std::size_t lane_bytes = call.lane_bytes();
  const std::size_t total = longest(inputs);
  Range chunk{0, 0};
  do {
    chunk = {chunk.end, chunk.end + lane_bytes};
    for (std::size_t peer = 0; peer < inputs.size(); ++peer) {
      if (peer != me) inputs[peer].read(chunk, channel.outbox() + peer * lane_bytes);
    }
    call.round();
    reduction.from_inboxes(chunk, me * lane_bytes, false);
  } while (chunk.end < total);
}

}  // namespace fusedcomm
