#include "collectives/call.h"

#include <cstring>

#include "collectives/mismatch.h"
#include "shm/error.h"

namespace fusedcomm {
namespace {

// Below this, a copy costs less than the second round that sharing needs.
constexpr std::size_t kLeastSharedBytes = std::size_t{8} * 1024;
constexpr std::size_t kCachedChunkBytes = std::size_t{256} * 1024;

}  // namespace

Call::Call(const Context& context, const Signature& signature)
    : context_(context), signature_(signature) {
  context.channel.enter(signature.collective, signature.label);
}

std::size_t Call::chunk_bytes() const {
  return context_.channel.own_cores() ? kCachedChunkBytes : Channel::kSlotBytes;
}

std::size_t Call::lane_bytes() const {
  return chunk_bytes() / static_cast<std::size_t>(context_.channel.size()) / kCacheLine *
         kCacheLine;
}

std::optional<Counterparts> Call::share(std::span<const Stream> streams) {
  std::size_t total = 0;
  for (const Stream& stream : streams) total += stream.bytes();
  if (total < kLeastSharedBytes) return std::nullopt;

  std::vector<std::vector<std::size_t>> part_bytes;
  std::uint64_t placement = 0;
  for (const Stream& stream : streams) {
    part_bytes.emplace_back();
    for (const View& view : stream.views()) {
      const auto place =
          view.bytes() == 0 ? Regions::Place{} : context_.regions.find(view.data(), view.bytes());
      if (!place || !view.contiguous()) return std::nullopt;
      placement = mix(mix(mix(placement, place->region), place->offset), view.bytes());
      part_bytes.back().push_back(place->part_bytes);
    }
  }
  if (!first_round(placement | 1, 0)) return std::nullopt;
  return Counterparts(context_.channel.rank(), std::move(part_bytes));
}

void Call::round(std::size_t extent) {
  Channel& channel = context_.channel;
  if (!checked_) {
    if (first_round(0, extent)) return;
    // Some ranks offered to share and posted no data. They start over, so this one posts again.
    std::memcpy(channel.outbox(), channel.inbox(channel.rank()), Channel::kSlotBytes);
  }
  channel.round({.extent = extent});
}

bool Call::first_round(std::uint64_t placement, std::size_t extent) {
  Channel& channel = context_.channel;
  const Stamp mine{signature_.fingerprint(), signature_.balance(channel.rank()), placement, extent};
  channel.round(mine);
  bool same_call = true;
  bool same_placement = true;
  std::uint64_t balance = 0;
  for (int peer = 0; peer < channel.size(); ++peer) {
    const Stamp& theirs = channel.stamp(peer);
    same_call = same_call && theirs.fingerprint == mine.fingerprint;
    same_placement = same_placement && theirs.placement == mine.placement;
    balance += theirs.balance;
  }
  if (!same_call || balance != 0) throw CommError(explain_mismatch(channel, signature_));
  checked_ = true;
  return same_placement;
}

}  // namespace fusedcomm
