// Every rank posts one chunk of its input a round, until the longest input has ended.
#include <algorithm>

#include "collectives/collectives.h"

namespace fusedcomm {
namespace {

bool same_memory(const Stream& one, const Stream& other) {
  return std::ranges::equal(one.views(), other.views(), [](const View& a, const View& b) {
    return a.data() == b.data() && a.contiguous() && b.contiguous();
  });
}

}  // namespace

void allgather(const Channel& channel, Call& call, const Streams& outputs, const Stream& input) {
  // In place, the ranks' inputs lie at different offsets, but their outputs may still lie alike.
  const bool in_place = same_memory(input, outputs[channel.rank()]);
  if (const auto peers = call.share(in_place ? std::span(outputs) : std::span(&input, 1))) {
    for (int peer = 0; peer < channel.size(); ++peer) {
      peers->copy(peer, in_place ? outputs[peer] : input, outputs[peer], in_place ? peer : 0);
    }
    call.round();
    return;
  }
  const std::size_t total = longest(outputs);
  // With one peer nothing is written twice by trading, which moves cache lines half as often.
  if (channel.size() == 2 && total > call.chunk_bytes()) {
    return alltoall(channel, call, outputs, {input, input});
  }
  Range chunk{0, 0};
  do {
    chunk = {chunk.end, chunk.end + call.chunk_bytes()};
    input.read(chunk, channel.outbox());
    call.round();
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (in_place && peer == channel.rank()) continue;
      outputs[peer].write(chunk, channel.inbox(peer));
    }
  } while (chunk.end < total);
}

}  // namespace fusedcomm
