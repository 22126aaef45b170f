// From Python's Call, a named tuple, to the core's Arguments.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <optional>
#include <string>
#include <string_view>

#include "bindings/arguments.h"
#include "collectives/arguments.h"

namespace fusedcomm {

template <class Enum>
Enum by_name(std::string_view text, Enum last, const char* what) {
  for (int code = 0; code <= static_cast<int>(last); ++code) {
    if (text == name(static_cast<Enum>(code))) return static_cast<Enum>(code);
  }
  throw std::invalid_argument(std::string("there is no ") + what + " " + std::string(text));
}

inline Collective to_collective(std::string_view text) {
  return by_name(text, Collective::kBarrier, "collective");
}

inline std::optional<ReduceOp> to_op(nanobind::handle text) {
  if (text.is_none()) return std::nullopt;
  return by_name(nanobind::cast<std::string_view>(text), ReduceOp::kAdasum, "op");
}

// Returns false if a tensor cannot be read.
inline bool read_streams(nanobind::handle lists, std::optional<View> (*read)(nanobind::handle),
                         Streams& streams) {
  streams.reserve(nanobind::len(lists));
  for (const nanobind::handle tensors : lists) {
    std::vector<View> views;
    views.reserve(nanobind::len(tensors));
    for (const nanobind::handle tensor : tensors) {
      std::optional<View> view = read(tensor);
      if (!view) return false;
      views.push_back(std::move(*view));
    }
    streams.emplace_back(std::move(views));
  }
  return true;
}

// Nothing if a tensor is not addressable.
inline std::optional<Arguments> read_call(const nanobind::tuple& call) {
  enum Field : std::uint8_t { kKind, kOutputs, kInputs, kLabel, kOp, kRoot, kTag, kBallot };
  const auto field = [&](Field which) { return nanobind::handle(call[int{which}]); };
  Arguments arguments{.collective = to_collective(nanobind::cast<std::string_view>(field(kKind))),
                      .op = to_op(field(kOp)),
                      .root = nanobind::cast<std::optional<int>>(field(kRoot)),
                      .label = nanobind::cast<std::string>(field(kLabel))};
  const nanobind::handle ballot = field(kBallot);
  if (!ballot.is_none()) arguments.ballot = Stream({to_view(ballot)});
  const auto read = ballot.is_none() ? view_if_addressable : view_on_any_device;
  if (read_streams(field(kOutputs), read, arguments.outputs) &&
      read_streams(field(kInputs), read, arguments.inputs)) {
    return arguments;
  }
  if (arguments.ballot) throw std::invalid_argument("a tensor has no strided memory");
  return std::nullopt;
}

}  // namespace fusedcomm
