// In each round the ranks trade the next chunk of what they have for each other. No rank knows all
// sizes, so each stamps its longest input, and the longest of all decides how many rounds there
// are. A chunk of every input is read before that chunk of any output is written, so an output may
// be an input too.
#include <algorithm>
#include <cstring>

#include "collectives/collectives.h"
#include "collectives/trade.h"

namespace fusedcomm {
namespace {

// Both are contiguous, and laid out alike.
void copy(Range range, const Stream& from, const Stream& to) {
  from.for_each_piece(range, [&](const Stream::Piece& piece) {
    std::memmove(to.views()[piece.index].data() + piece.in_tensor,
                 from.views()[piece.index].data() + piece.in_tensor, piece.bytes);
  });
}

}  // namespace

void alltoall(const Channel& channel, Call& call, const Streams& outputs, const Streams& inputs) {
  const int me = channel.rank();
  const bool keeps_own = std::ranges::all_of(inputs[me].views(), &View::contiguous) &&
                         std::ranges::all_of(outputs[me].views(), &View::contiguous);
  const std::size_t lane_bytes = call.lane_bytes();
  Trade trade(channel, call);
  std::size_t total = longest(inputs);
  Range chunk{0, 0};
  do {
    chunk = {chunk.end, chunk.end + lane_bytes};
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer != me || !keeps_own) inputs[peer].read(chunk, trade.place(peer));
    }
    trade.round(total);
    if (keeps_own) copy(chunk, inputs[me], outputs[me]);
    for (int peer = 0; peer < channel.size(); ++peer) {
      total = std::max<std::size_t>(total, channel.stamp(peer).extent);
      if (peer != me || !keeps_own) outputs[peer].write(chunk, trade.place(peer));
    }
  } while (chunk.end < total);
}

}  // namespace fusedcomm
