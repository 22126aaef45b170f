// The root posts one chunk a round, and fills the next while the others copy this one out.
#include <stdexcept>
#include <utility>

#include "collectives/collectives.h"

namespace fusedcomm {

Job broadcast(const Context& context, Stream tensors, int root, std::string label) {
  if (root < 0 || root >= context.channel.size()) {
    throw std::invalid_argument("root " + std::to_string(root) + " is not in a group of " +
                                std::to_string(context.channel.size()) + " ranks");
  }
  return [&context, tensors = std::move(tensors), root, label = std::move(label)] {
    const Channel& channel = context.channel;
    const Signature signature{.collective = Collective::kBroadcast,
                              .label = label,
                              .root = root,
                              .streams = {&tensors, 1}};
    Call call(context, signature);
    if (channel.size() == 1) return;
    if (const auto peers = call.share({&tensors, 1})) {
      peers->copy(root, tensors, tensors);
      call.round();
      return;
    }
    Range chunk{0, 0};
    do {
      chunk = {chunk.end, chunk.end + call.chunk_bytes()};
      if (channel.rank() == root) tensors.read(chunk, channel.outbox());
      call.round();
      if (channel.rank() != root) tensors.write(chunk, channel.inbox(root));
    } while (chunk.end < tensors.bytes());
  };
}

}  // namespace fusedcomm
