// A call as torch.distributed passes it, read without the Python that would cut its tensors into a
// part for each rank. That takes several times as long as the whole of a small call.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "bindings/call.h"

namespace fusedcomm {

inline void append(Streams& streams, View view) {
  std::vector<View> views;
  views.push_back(std::move(view));
  streams.emplace_back(std::move(views));
}

inline bool is_whole(nanobind::handle side) {
  return !side.is_none() && !nanobind::isinstance<nanobind::list>(side) &&
         !nanobind::isinstance<nanobind::tuple>(side);
}

// Appends the parts of `tensor` that have these numbers of rows.
inline bool read_rows(nanobind::handle tensor, nanobind::handle splits, Streams& streams) {
  const std::optional<View> whole = view_if_addressable(tensor);
  std::vector<std::int64_t> counts;
  if (!whole || !whole->contiguous() || whole->shape().empty()) return false;
  if (!nanobind::try_cast(splits, counts, false)) return false;
  std::vector<std::int64_t> shape = whole->shape();
  std::int64_t left = shape[0];
  std::byte* data = whole->data();
  for (const std::int64_t count : counts) {
    if (count < 0 || count > left) return false;
    shape[0] = count;
    append(streams, {data, whole->dtype(), shape});
    data += streams.back().bytes();
    left -= count;
  }
  return left == 0 && !streams.empty();
}

// `side` is None, a tensor, a list of tensors, or a tensor and its splits. Each part is a stream.
inline bool read_side(nanobind::handle side, Streams& streams) {
  const auto read = [&](nanobind::handle tensor) {
    std::optional<View> view = view_if_addressable(tensor);
    if (view) append(streams, std::move(*view));
    return view.has_value();
  };
  if (side.is_none()) return true;
  if (is_whole(side)) return read(side);
  if (nanobind::isinstance<nanobind::tuple>(side)) return read_rows(side[0], side[1], streams);
  for (const nanobind::handle tensor : side) {
    if (!read(tensor)) return false;
  }
  return !streams.empty();
}

// Replaces one whole tensor with its equal parts of this shape.
inline bool cut(Streams& streams, int parts, const std::vector<std::int64_t>& shape) {
  const View whole = streams.at(0).views()[0];
  streams.clear();
  for (std::byte* data = whole.data(); std::cmp_less(streams.size(), parts);) {
    append(streams, {data, whole.dtype(), shape});
    data += streams.back().bytes();
  }
  return whole.contiguous() && streams.size() * streams[0].bytes() == whole.bytes();
}

inline bool cut_rows(Streams& streams, int parts) {
  std::vector<std::int64_t> shape = streams.at(0).views()[0].shape();
  if (shape.empty() || shape[0] % parts != 0) return false;
  shape[0] /= parts;
  return cut(streams, parts, shape);
}

// A reduce or a gather, in which every rank has an input for the root, or else a scatter.
inline std::optional<Arguments> from_rooted(Arguments call, bool to_root, int size) {
  Streams& single = to_root ? call.inputs : call.outputs;
  Streams& at_root = to_root ? call.outputs : call.inputs;
  const auto alike = [&](const Stream& one) { return hash(one) == hash(single.at(0)); };
  if (!std::ranges::all_of(at_root, alike)) return std::nullopt;
  Streams by_rank(static_cast<std::size_t>(size));
  std::swap(by_rank.at(static_cast<std::size_t>(call.root.value_or(0))), single.at(0));
  single = std::move(by_rank);
  if (at_root.empty()) at_root.resize(call.collective == Collective::kAllToAll ? single.size() : 1);
  call.root.reset();
  return call;
}

// Nothing for whatever is unusual, which is then left to the general path and its errors. Where a
// tensor stands for a list of one for each rank, it is their whole.
inline std::optional<Arguments> read_short_cut(Arguments call, nanobind::handle outputs,
                                               nanobind::handle inputs, int size) {
  if (call.collective == Collective::kAllReduce && !is_whole(outputs)) return std::nullopt;
  if (!read_side(outputs, call.outputs) || !read_side(inputs, call.inputs)) return std::nullopt;
  if (call.root && call.collective != Collective::kBroadcast) {
    return from_rooted(std::move(call), is_whole(inputs), size);
  }
  if (call.outputs.empty() || call.inputs.empty()) return call;
  const View& first = call.inputs[0].views()[0];
  const auto alike = [&](const Stream& one) { return one.views()[0].dtype() == first.dtype(); };
  if (!std::ranges::all_of(call.outputs, alike) || !std::ranges::all_of(call.inputs, alike)) {
    return std::nullopt;
  }
  bool usual = true;
  if (call.collective == Collective::kAllGather && is_whole(outputs)) {
    usual = cut(call.outputs, size, first.shape());
  } else if (call.collective == Collective::kReduceScatter && is_whole(inputs)) {
    usual = cut(call.inputs, size, call.outputs[0].views()[0].shape());
  } else if (call.collective == Collective::kAllToAll && is_whole(inputs)) {
    usual = first.shape() == call.outputs[0].views()[0].shape() && cut_rows(call.inputs, size) &&
            cut_rows(call.outputs, size);
  }
  if (!usual) return std::nullopt;
  return call;
}

}  // namespace fusedcomm
