#include "collectives/arguments.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "kernels/adasum.h"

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

void require_count(const Streams& streams, int count) {
  if (std::cmp_not_equal(streams.size(), count)) {
    throw std::invalid_argument("expected one entry for each of " + std::to_string(count) +
                                " ranks, got " + std::to_string(streams.size()));
  }
}

// A rank's own part of a call is both an input and an output, and the two must match.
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

void require_reducible(const Kernels& kernels, const Stream& output, ReduceOp op) {
  for (const View& view : output.views()) {
    if (kernels.find_reduce(view.dtype(), op) == nullptr) {
      throw std::invalid_argument(std::string("op ") + name(op) + " is not defined for " +
                                  view.describe());
    }
  }
}

void require_unexpanded(const Stream& output) {
  for (const View& view : output.views()) {
    if (view.expanded()) {
      throw std::invalid_argument(view.describe() +
                                  " is expanded, so it cannot hold a result; clone() it first");
    }
  }
}

// No element may be written twice.
void require_writable(const Stream& output) {
  require_unexpanded(output);
  if (output.views().size() > 1) require_disjoint(output);
}

}  // namespace

void Arguments::check(int rank, int size, const Kernels& kernels) const {
  const auto me = static_cast<std::size_t>(rank);
  const ReduceOp reduction = op.value_or(ReduceOp::kSum);
  if (ballot) std::ranges::for_each(outputs, require_unexpanded);  // a device would raise too late
  switch (collective) {
    case Collective::kAllReduce:
      if (reduction == ReduceOp::kAdasum) {
        require_adasum(kernels, outputs.at(0).views());
      } else {
        require_reducible(kernels, outputs.at(0), reduction);
      }
      return require_writable(outputs[0]);
    case Collective::kBroadcast:
      if (const int from = root.value_or(0); from < 0 || from >= size) {
        throw std::invalid_argument("root " + std::to_string(from) + " is not in a group of " +
                                    std::to_string(size) + " ranks");
      }
      return require_count(root == rank ? inputs : outputs, 1);
    case Collective::kAllGather:
      require_count(outputs, size);
      return require_alike(outputs[me], inputs.at(0));
    case Collective::kReduceScatter:
      require_count(inputs, size);
      require_alike(outputs.at(0), inputs[me]);
      // Between hosts, a rank also reduces what is meant for others.
      for (const Stream& input : inputs) require_reducible(kernels, input, reduction);
      return require_writable(outputs[0]);
    case Collective::kAllToAll:
      require_count(outputs, size);
      require_count(inputs, size);
      return require_alike(outputs[me], inputs[me]);
    default: return;
  }
}

Signature Arguments::signature() const {
  if (collective == Collective::kAllToAll) {
    return {.collective = collective, .label = label, .sent = inputs, .received = outputs};
  }
  const bool by_inputs = collective == Collective::kReduceScatter || outputs.empty();
  return {collective, label, op, root, by_inputs ? inputs : outputs};
}

}  // namespace fusedcomm
