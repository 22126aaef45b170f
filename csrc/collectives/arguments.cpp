#include "collectives/arguments.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace fusedcomm {
namespace {

void require_disjoint(const Stream& stream) {
  std::vector<const View*> sorted;
  for (const View& view : stream.views()) {
    if (view.bytes() > 0) sorted.push_back(&view);
  }
  std::ranges::sort(sorted, std::less{}, &View::data);
  for (std::size_t i = 1; i < sorted.size(); ++i) {
    // Strided tensors may interleave without touching, so only their first element counts.
    const View& before = *sorted[i - 1];
    if (sorted[i]->data() < before.data() + (before.contiguous() ? before.bytes() : 1)) {
      throw std::invalid_argument(before.describe() + " and " + sorted[i]->describe() +
                                  " share memory, which would be reduced twice");
    }
  }
}

}  // namespace

void require_one_per_rank(const Context& context, const Streams& streams) {
  if (std::cmp_not_equal(streams.size(), context.channel.size())) {
    throw std::invalid_argument("expected one entry for each of " +
                                std::to_string(context.channel.size()) + " ranks, got " +
                                std::to_string(streams.size()));
  }
}

void require_alike(const Stream& output, const Stream& input) {
  if (output.views().size() != input.views().size()) {
    throw std::invalid_argument("this rank's part has " + std::to_string(input.views().size()) +
                                " inputs but " + std::to_string(output.views().size()) +
                                " outputs");
  }
  for (std::size_t i = 0; i < input.views().size(); ++i) {
    if (hash(output.views()[i]) != hash(input.views()[i])) {
      throw std::invalid_argument("this rank's input is " + input.views()[i].describe() +
                                  " but the output for it is " + output.views()[i].describe());
    }
  }
}

void require_reducible(const Context& context, const Stream& output, ReduceOp op) {
  for (const View& view : output.views()) {
    if (context.kernels.find_reduce(view.dtype(), op) == nullptr) {
      throw std::invalid_argument(std::string("op ") + name(op) + " is not defined for " +
                                  view.describe());
    }
  }
  require_writable(output);
}

void require_writable(const Stream& output) {
  for (const View& view : output.views()) {
    if (view.expanded()) {
      throw std::invalid_argument(view.describe() +
                                  " is expanded, so it cannot hold a result; clone() it first");
    }
  }
  if (output.views().size() > 1) require_disjoint(output);
}

}  // namespace fusedcomm
