#include "bindings/endpoint.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <pthread.h>

#include "bindings/bindings.h"
#include "bindings/call.h"
#include "bindings/short_cut.h"

namespace nb = nanobind;

namespace fusedcomm {
namespace {

using Self = const OwnedEndpoint&;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

std::optional<Clock::duration> to_limit(std::optional<double> seconds) {
  if (!seconds) return std::nullopt;
  return duration_cast<Clock::duration>(Seconds(std::min(*seconds, 1e9)));  // which fits the clock
}

// Nothing, and no effect, if a tensor is not addressable.
std::optional<Ticket> start(Self self, const nb::tuple& call, bool blocking) {
  std::optional<Arguments> arguments = read_call(call);
  if (!arguments) return std::nullopt;
  return self.start(make_job(self->context, std::move(*arguments)), blocking);
}

bool try_now(Self self, std::string_view kind, nb::handle outputs, nb::handle inputs, nb::handle op,
             std::optional<int> root, std::string label) {
  try {
    std::optional<Arguments> arguments = read_short_cut({.collective = to_collective(kind),
                                                         .op = to_op(op),
                                                         .root = root,
                                                         .label = std::move(label)},
                                                        outputs, inputs, self->channel.size());
    if (arguments) self.start(make_job(self->context, std::move(*arguments)), true);
    return arguments.has_value();
  } catch (const std::invalid_argument&) {  // which comes before anything is sent
    return false;
  }
}

void bind_collectives(nb::class_<OwnedEndpoint>& type) {
  type.def("start", start);
  type.def("try_now", try_now, nb::arg("kind"), nb::arg("outputs").none(), nb::arg("inputs").none(),
           nb::arg("op").none(), nb::arg("root").none(), nb::arg("label"));
  type.def(
      "wait",
      [](Self self, Ticket ticket, std::optional<double> seconds) {
        return self->queue.wait(ticket, check_for_ctrl_c, to_limit(seconds));
      },
      nb::arg("ticket"), nb::arg("seconds").none(), Unlocked());
  type.def("finished", [](Self self, Ticket ticket) { return self->queue.finished(ticket); });
  type.def("set_timeout",
           [](Self self, double seconds) { self->channel.set_timeout(Seconds(seconds)); });
  type.def("explain_timeout", [](Self self, Ticket /*ticket*/, double seconds) {
    return self->channel.explain_timeout("A wait", self->channel.absent_job_ranks(), seconds);
  });
}

// The collectives here are then stages of one that Python runs.
void bind_across_hosts(nb::class_<OwnedEndpoint>& type) {
  type.def("enter", [](Self self, std::string_view kind, std::uint64_t number, std::string label) {
    self->channel.enter_across_hosts(to_collective(kind), number, std::move(label));
  });
  type.def("leave", [](Self self) { self->channel.whereabouts().leave(); });
  type.def("count_remote_send",
           [](Self self, int change) { self->channel.whereabouts().count_remote_send(change); });
  type.def("show_life", [](Self self) { self->channel.whereabouts().show_life(); });
  type.def("stalled_ranks", [](Self self, double seconds) {
    const Channel& channel = self->channel;
    nb::dict stalled;
    for (int peer = 0; peer < channel.size(); ++peer) {
      const Sighting sighting = channel.sight(peer, Seconds(seconds));
      if (sighting.stalled) stalled[nb::int_(channel.job_rank(peer))] = sighting.call;
    }
    return stalled;
  });
}

void bind_messages(nb::class_<OwnedEndpoint>& type) {
  type.def("send", [](Self self, nb::handle tensor, int peer, std::int64_t tag) {
    View view = to_view(tensor);
    const nb::gil_scoped_release unlocked;
    return self->mailbox.send(std::move(view), peer, tag);
  });
  type.def("receive", [](Self self, nb::handle tensor, std::vector<int> peers, std::int64_t tag) {
    View view = to_view(tensor);
    const nb::gil_scoped_release unlocked;
    return self->mailbox.receive(std::move(view), std::move(peers), tag);
  });
  type.def("deliver", [](Self self, nb::handle tensor, int source, std::int64_t tag) {
    const View view = to_view(tensor);
    const nb::gil_scoped_release unlocked;
    self->mailbox.deliver(view, source, tag);
  });
  type.def(
      "wait",
      [](Self self, const Transfer& transfer, std::optional<double> seconds) {
        return self->mailbox.wait(transfer, check_for_ctrl_c, to_limit(seconds));
      },
      nb::arg("ticket"), nb::arg("seconds").none(), Unlocked());
  type.def(
      "finished",
      [](Self self, const Transfer& transfer) { return self->mailbox.finished(transfer); },
      Unlocked());
  type.def("explain_timeout", [](Self self, const Transfer& transfer, double seconds) {
    return self->channel.explain_timeout(name(transfer.kind), transfer.peers, seconds);
  });
}

std::vector<int> dead_ranks(Self self) {
  const Channel& channel = self->channel;
  std::vector<int> dead;
  for (int rank = 0; rank < channel.size(); ++rank) {
    if (channel.presence(rank) == Presence::kDead) dead.push_back(channel.job_rank(rank));
  }
  return dead;
}

std::optional<std::vector<std::uintptr_t>> counterparts(Self self, nb::handle tensor) {
  const std::optional<View> view = view_if_addressable(tensor);
  const auto place = view ? self->regions.find(view->data(), view->bytes()) : std::nullopt;
  if (!view || !place || !view->contiguous()) return std::nullopt;
  const auto rank = static_cast<std::size_t>(self->channel.rank());
  std::vector<std::uintptr_t> addresses(self->channel.job_ranks().size());
  for (std::size_t peer = 0; peer < addresses.size(); ++peer) {
    addresses[peer] =
        reinterpret_cast<std::uintptr_t>(view->data()) + (peer - rank) * place->part_bytes;
  }
  return addresses;
}

}  // namespace

void bind_endpoint(nb::module_& module) {
  if (pthread_atfork(nullptr, nullptr, [] { ++fork_depth; }) != 0) throw std::bad_alloc();
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("CHANNEL_PART_BYTES") = Channel::part_bytes();
  module.attr("MAX_IN_FLIGHT") = WorkQueue::kMaxInFlight;
  nb::class_<Transfer>(module, "Transfer").def_ro("source", &Transfer::source);
  nb::class_<OwnedEndpoint> type(module, "Endpoint");
  type.def(nb::init<std::shared_ptr<Segment>, std::vector<int>, double, int, const Kernels&>())
      .def("dead_ranks", dead_ranks)
      .def("counterparts", counterparts)
      .def("find_departures",
           [](Self self, const std::string& call, bool also_orderly) {
             const Channel& channel = self->channel;
             return channel.find_departures(
                 call, also_orderly ? channel.job_ranks() : std::vector<int>());
           })
      .def("failure", [](Self self) { return self->channel.failure(); })
      .def("throw_if_failed", [](Self self) { self->channel.throw_if_failed(); })
      .def("absent_ranks", [](Self self) { return self->channel.absent_ranks(); })
      .def("add_region",
           [](Self self, const std::shared_ptr<Segment>& segment) { self->regions.add(segment); })
      .def("fail", [](Self self, const Fault& fault) { self->channel.fail(fault); })
      .def("close", &OwnedEndpoint::close);
  bind_collectives(type);
  bind_messages(type);
  bind_across_hosts(type);
}

}  // namespace fusedcomm
