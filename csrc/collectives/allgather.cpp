// Every rank posts one chunk of its input a round, until the longest input has ended.
#include <utility>

#include "collectives/arguments.h"
#include "collectives/collectives.h"

namespace fusedcomm {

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
        Range chunk{0, 0};
        do {
          chunk = {chunk.end, chunk.end + call.chunk_bytes()};
          input.read(chunk, channel.outbox());
          call.round();
          for (int peer = 0; peer < channel.size(); ++peer) {
            outputs[peer].write(chunk, channel.inbox(peer));
          }
        } while (chunk.end < total);
      };
}

}  // namespace fusedcomm
