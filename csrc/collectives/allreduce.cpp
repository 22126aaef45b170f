// A chunk is the stretch of the stream that one round carries. A shard is one rank's share of a
// chunk, which that rank alone reduces. A lane is the place in a slot for one rank's shard.
#include <algorithm>

#include "collectives/collectives.h"
#include "collectives/reduction.h"

namespace fusedcomm {
namespace {

// Up to this many bytes read by each rank, repeating the arithmetic is cheaper than a second round.
constexpr std::size_t kOneRoundReadBytes = std::size_t{64} * 1024;

Range shard_of(Range chunk, int rank, int size) {
  const std::size_t lines = (chunk.end - chunk.begin + kCacheLine - 1) / kCacheLine;
  const auto edge = [&](int index) {
    const std::size_t line =
        lines * static_cast<std::size_t>(index) / static_cast<std::size_t>(size);
    return std::min(chunk.end, chunk.begin + line * kCacheLine);
  };
  return {edge(rank), edge(rank + 1)};
}

// Small: every rank posts its whole stream, and every rank reduces all of it.
void in_one_round(const Channel& channel, Call& call, const Stream& tensors, Reduction& reduction) {
  const Range all{0, tensors.bytes()};
  tensors.read(all, channel.outbox());
  call.round();
  reduction.from_inboxes(all, 0, false);
}

// Large: a reduce-scatter and an allgather that share their rounds. In round n a rank's slot holds
// its inputs to the peers' shards of chunk n, each in that peer's lane. The peer overwrites them
// with the result, which the rank collects a round later. Answering in the cache lines that were
// just read moves them between cores half as often as a separate buffer would.
void pipelined(const Channel& channel, Call& call, const Stream& tensors, Reduction& reduction) {
  const int size = channel.size();
  const std::size_t lane_bytes = call.lane_bytes();
  const auto lane = [&](int rank) { return static_cast<std::size_t>(rank) * lane_bytes; };
  for (Range previous{0, 0};;) {
    const Range chunk{previous.end, std::min(tensors.bytes(), previous.end + lane(size))};
    for (int peer = 0; peer < size; ++peer) {
      if (peer == channel.rank()) continue;
      tensors.read(shard_of(chunk, peer, size), channel.outbox() + lane(peer));
    }
    call.round();
    for (int peer = 0; peer < size; ++peer) {
      if (peer == channel.rank()) continue;
      tensors.write(shard_of(previous, peer, size), channel.outbox() + lane(peer));
    }
    if (chunk.begin == chunk.end) return;
    reduction.from_inboxes(shard_of(chunk, channel.rank(), size), lane(channel.rank()), true);
    previous = chunk;
  }
}

}  // namespace

void allreduce(const Context& context, Call& call, const Stream& tensors, ReduceOp op) {
  const Channel& channel = context.channel;
  Reduction reduction(context, tensors, tensors, op);
  if (const auto peers = call.share({&tensors, 1})) {
    // Shared: the stream is one chunk, and each rank writes its shard into every rank's tensors.
    const Range shard = shard_of({0, tensors.bytes()}, channel.rank(), channel.size());
    reduction.from_counterparts(shard, *peers, 0, true);
    call.round();
  } else if (tensors.bytes() * static_cast<std::size_t>(channel.size()) <= kOneRoundReadBytes) {
    in_one_round(channel, call, tensors, reduction);
  } else {
    pipelined(channel, call, tensors, reduction);
  }
}

}  // namespace fusedcomm
