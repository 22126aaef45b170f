// In each round the ranks trade the next chunk of what they have for each other. No rank knows all
// sizes, so each stamps its longest input, and the longest of all decides how many rounds there
// are.
#include <algorithm>

#include "collectives/collectives.h"
#include "collectives/trade.h"

namespace fusedcomm {

void alltoall(const Channel& channel, Call& call, const Streams& outputs, const Streams& inputs) {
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
}

}  // namespace fusedcomm
