#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/view.h"

namespace fusedcomm {

struct Range {
  std::size_t begin;
  std::size_t end;
};

// A list of tensors seen as one run of bytes. This is all that fusion is: no flat copy exists.
//
// Each tensor starts at a multiple of its item size, so that cutting the stream at a multiple of 16
// never cuts an element. A range may reach past the end of the stream.
class Stream {
 public:
  // Where a range meets one tensor.
  struct Piece {
    std::size_t index;      // of the tensor
    std::size_t in_tensor;  // where the piece starts, in the tensor and in the range
    std::size_t in_range;
    std::size_t bytes;
  };

  Stream() = default;
  explicit Stream(std::vector<View> views);

  const std::vector<View>& views() const { return views_; }
  std::size_t bytes() const { return ends_.empty() ? 0 : ends_.back(); }

  template <class Visit>
  void for_each_piece(Range range, Visit visit) const {
    auto index =
        static_cast<std::size_t>(std::ranges::upper_bound(ends_, range.begin) - ends_.begin());
    for (; index < views_.size(); ++index) {
      const std::size_t start = ends_[index] - views_[index].bytes();
      if (start >= range.end) return;
      const std::size_t begin = std::max(start, range.begin);
      const std::size_t end = std::min(ends_[index], range.end);
      if (begin < end) visit(Piece{index, begin - start, begin - range.begin, end - begin});
    }
  }

  void read(Range range, std::byte* to) const;
  void write(Range range, const std::byte* from) const;

 private:
  std::vector<View> views_;
  std::vector<std::size_t> ends_;
};

// One stream per rank.
using Streams = std::vector<Stream>;

std::size_t longest(const Streams& streams);

}  // namespace fusedcomm
