// The root posts one chunk a round, and fills the next while the others copy this one out.
#include "collectives/collectives.h"

namespace fusedcomm {

void broadcast(const Channel& channel, Call& call, const Stream& tensors, int root) {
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
}

}  // namespace fusedcomm
