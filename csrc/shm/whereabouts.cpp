#include "shm/whereabouts.h"

namespace fusedcomm {
namespace {

std::string describe(std::uint64_t call) {
  if (call == 0) return "";
  const std::string kind = name(static_cast<Collective>(call & 0xff));
  return call >> 8 == 0 ? kind : kind + " #" + std::to_string(call >> 8);
}

}  // namespace

const char* name(Collective collective) {
  switch (collective) {
    case Collective::kAllReduce: return "all_reduce";
    case Collective::kAllGather: return "all_gather";
    case Collective::kBroadcast: return "broadcast";
    case Collective::kReduceScatter: return "reduce_scatter";
    case Collective::kAllToAll: return "all_to_all";
    case Collective::kBarrier: return "barrier";
    case Collective::kSend: return "send";
    case Collective::kReceive: return "recv";
  }
  return "an unknown call";
}

void Whereabouts::enter(Collective collective, std::uint64_t number) {
  const std::uint64_t call = number << 8 | static_cast<std::uint64_t>(collective);
  show_life();
  last_.store(call, std::memory_order_relaxed);
  collective_.store(call, std::memory_order_relaxed);
}

void Whereabouts::open_message(Collective kind) {
  show_life();
  last_.store(static_cast<std::uint64_t>(kind), std::memory_order_relaxed);
  message_.store(static_cast<std::uint64_t>(kind), std::memory_order_relaxed);
}

std::string Whereabouts::last_call() const {
  return describe(last_.load(std::memory_order_relaxed));
}

std::string Whereabouts::open_call() const {
  const std::uint64_t collective = collective_.load(std::memory_order_relaxed);
  if (collective != 0) return describe(collective);
  if (remote_sends_.load(std::memory_order_relaxed) > 0) return name(Collective::kSend);
  return describe(message_.load(std::memory_order_relaxed));
}

}  // namespace fusedcomm
