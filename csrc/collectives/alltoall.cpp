// In each round the ranks trade the next chunk of what they have for each other. No rank knows all
// sizes, so each stamps its longest input, and the longest of all decides how many rounds there
// are.
#include <algorithm>
#include <utility>

#include "collectives/arguments.h"
#include "collectives/collectives.h"
#include "collectives/trade.h"

namespace fusedcomm {

Job alltoall(const Context& context, Streams outputs, Streams inputs, std::string label) {
  require_one_per_rank(context, outputs);
  require_one_per_rank(context, inputs);
  require_alike(outputs[context.channel.rank()], inputs[context.channel.rank()]);
  return [&context, outputs = std::move(outputs), inputs = std::move(inputs),
          label = std::move(label)] {
    const Channel& channel = context.channel;
    const Signature signature{
        .collective = Collective::kAllToAll, .label = label, .sent = inputs, .received = outputs};
    Call call(context, signature);
    const std::size_t lane_bytes = call.lane_bytes();
    Trade trade(channel, call);
    std::size_t total = longest(inputs);
    Range chunk{0, 0};
    do {
      chunk = {chunk.end, chunk.end + lane_bytes};
      for (int peer = 0; peer < channel.size(); ++peer) {
        inputs[peer].read(chunk, trade.place(peer));
      }
      trade.round(total);
      for (int peer = 0; peer < channel.size(); ++peer) {
        total = std::max<std::size_t>(total, channel.stamp(peer).extent);
        outputs[peer].write(chunk, trade.place(peer));
      }
    } while (chunk.end < total);
  };
}

}  // namespace fusedcomm
