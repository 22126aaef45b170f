#include "collectives/stream.h"

#include <utility>

namespace fusedcomm {

Stream::Stream(std::vector<View> views) : views_(std::move(views)) {
  ends_.reserve(views_.size());
  for (const View& view : views_) {
    const std::size_t item = item_bytes(view.dtype());
    ends_.push_back(((bytes() + item - 1) & ~(item - 1)) + view.bytes());
  }
}

void Stream::read(Range range, std::byte* to) const {
  for_each_piece(range, [&](const Piece& piece) {
    views_[piece.index].read(piece.in_tensor, piece.bytes, to + piece.in_range);
  });
}

void Stream::write(Range range, const std::byte* from) const {
  for_each_piece(range, [&](const Piece& piece) {
    views_[piece.index].write(piece.in_tensor, piece.bytes, from + piece.in_range);
  });
}

std::size_t longest(const Streams& streams) {
  std::size_t bytes = 0;
  for (const Stream& stream : streams) bytes = std::max(bytes, stream.bytes());
  return bytes;
}

}  // namespace fusedcomm
