// Every rank posts one chunk of its input a round, until the longest input has ended.
#include <algorithm>
#include <utility>

#include "collectives/arguments.h"
#include "collectives/collectives.h"

namespace fusedcomm {
namespace {

bool same_memory(const Stream& one, const Stream& other) {
  return std::ranges::equal(one.views(), other.views(), [](const View& a, const View& b) {
    return a.data() == b.data() && a.contiguous() && b.contiguous();
  });
}

}  // namespace

Job allgather(const Context& context, Streams outputs, Stream input, std::string label) {
  require_one_per_rank(context, outputs);
  require_alike(outputs[context.channel.rank()], input);
  return
      [&context, outputs = std::move(outputs), input = std::move(input), label = std::move(label)] {
        const Channel& channel = context.channel;
        const Signature signature{
            .collective = Collective::kAllGather, .label = label, .streams = outputs};
        Call call(context, signature);
        if (const auto peers = call.share({&input, 1})) {
          for (int peer = 0; peer < channel.size(); ++peer) peers->copy(peer, input, outputs[peer]);
          call.round();
          return;
        }
        const std::size_t total = longest(outputs);
        const bool in_place = same_memory(input, outputs[channel.rank()]);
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
      };
}

}  // namespace fusedcomm
