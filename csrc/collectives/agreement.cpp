#include "collectives/agreement.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

namespace fusedcomm {
namespace {

// A record is this and then its payload, which is the sent streams, each padded to the alignment.
struct alignas(16) Head {
  std::uint64_t fingerprint;
  std::uint64_t balance;
  std::uint32_t rank;
  std::uint32_t payload_bytes;
  std::uint32_t frame_bytes;  // in a frame's first record
};

std::size_t padded(std::size_t bytes) {
  return (bytes + alignof(Head) - 1) / alignof(Head) * alignof(Head);
}

std::size_t payload_bytes(std::span<const Stream> streams) {
  std::size_t bytes = 0;
  for (const Stream& stream : streams) bytes += padded(stream.bytes());
  return bytes;
}

// The most data in a frame. It goes whole to every host, which pays less and less as hosts
// multiply, and all frames together must fit a slot. There is always room for a ballot.
std::size_t room(int hosts) {
  const auto others = static_cast<std::size_t>(std::max(1, hosts - 1));
  return padded(std::max<std::size_t>(64, std::size_t{192} * 1024 / (others * others)));
}

Head& head_at(std::byte* record) { return *reinterpret_cast<Head*>(record); }
const Head& head_at(const std::byte* record) { return *reinterpret_cast<const Head*>(record); }

// Reduces the part of the payloads that is laid out like `stream`, and starts at `offset`.
void reduce(const Kernels& kernels, ReduceOp op, const Stream& stream, std::size_t offset,
            std::span<const std::byte* const> payloads, std::byte* result) {
  const KeepDenormals keep_denormals;
  std::vector<const std::byte*> sources;
  stream.for_each_piece({0, stream.bytes()}, [&](const Stream::Piece& piece) {
    sources.clear();
    for (const std::byte* payload : payloads) {
      if (payload != nullptr) sources.push_back(payload + offset + piece.in_range);
    }
    std::byte* target = result + piece.in_range;
    kernels.find_reduce(stream.views()[piece.index].dtype(), op)(
        {sources.data(), static_cast<int>(sources.size()), &target, 1, piece.bytes});
  });
}

}  // namespace

std::size_t Agreement::frame_bytes(int hosts) { return kMaxRanks * sizeof(Head) + room(hosts); }

Agreement::Agreement(Arguments arguments, int rank, int size, int hosts, const Kernels& kernels)
    : arguments_(std::move(arguments)), rank_(rank), size_(size), hosts_(hosts) {
  arguments_.check(rank, size, kernels);
  if (arguments_.ballot) vote_ = {Collective::kAllReduce, {*arguments_.ballot}, {}, ReduceOp::kMax};
  // Ranks that agree on the call know the same sizes, except in an all-to-all.
  std::size_t most = payload_bytes(moved().signature().streams);
  if (moved().op == ReduceOp::kAverage) most *= static_cast<std::size_t>(size);
  carries_data_ = moved().collective != Collective::kAllToAll && moved().op != ReduceOp::kAdasum &&
                  most <= room(hosts);
}

std::span<const Stream> Agreement::sent() const {
  if (!carries_data_) return {};
  return moved().collective == Collective::kAllReduce ? moved().outputs : moved().inputs;
}

std::size_t Agreement::gather(const Context& context, std::span<std::byte> frame) const {
  Channel& channel = context.channel;
  const Signature signature = arguments_.signature();
  const Head mine{signature.fingerprint(), signature.balance(rank_),
                  static_cast<std::uint32_t>(rank_),
                  static_cast<std::uint32_t>(payload_bytes(sent())), 0};
  head_at(channel.outbox()) = mine;
  std::byte* place = channel.outbox() + sizeof(Head);
  for (const Stream& stream : sent()) {
    stream.read({0, stream.bytes()}, place);
    place += padded(stream.bytes());
  }
  channel.round();
  if (channel.rank() != 0) return 0;

  Payloads payloads;
  bool united = true;
  for (int peer = 0; peer < channel.size(); ++peer) {
    payloads.push_back(channel.inbox(peer) + sizeof(Head));
    united = united && head_at(channel.inbox(peer)).fingerprint == mine.fingerprint;
  }
  std::size_t length = 0;
  for (int peer = 0; peer < channel.size(); ++peer) {
    Head& head = head_at(&frame[length]) = head_at(channel.inbox(peer));
    if (!united || (peer > 0 && reduces_by_host())) head.payload_bytes = 0;
    std::memcpy(frame.data() + length + sizeof(Head), payloads[peer], head.payload_bytes);
    length += sizeof(Head) + head.payload_bytes;
  }
  if (united && reduces_by_host()) {
    std::size_t offset = 0;
    for (const Stream& stream : sent()) {
      reduce(context.kernels, moved().op.value_or(ReduceOp::kSum), stream, offset, payloads,
             frame.data() + sizeof(Head) + offset);
      offset += padded(stream.bytes());
    }
  }
  head_at(frame.data()).frame_bytes = static_cast<std::uint32_t>(length);
  return length;
}

bool Agreement::conclude(const Context& context, std::span<const std::byte> frames) const {
  Channel& channel = context.channel;
  std::size_t length = 0;
  for (int host = 0; channel.rank() == 0 && host < hosts_; ++host) {
    const std::byte* frame = &frames[static_cast<std::size_t>(host) * frame_bytes(hosts_)];
    const std::size_t bytes = head_at(frame).frame_bytes;
    if (bytes > frame_bytes(hosts_) || length + bytes > Channel::kSlotBytes) {
      throw CommError("The hosts' records of " + channel.current_call() + " do not fit a slot.");
    }
    std::memcpy(channel.outbox() + length, frame, bytes);
    length += bytes;
  }
  channel.round({.extent = length});

  const std::uint64_t fingerprint = arguments_.signature().fingerprint();
  std::uint64_t balance = 0;
  Payloads payloads(static_cast<std::size_t>(size_));
  for (std::size_t at = 0; at < channel.stamp(0).extent;) {
    const Head& head = head_at(channel.inbox(0) + at);
    if (head.fingerprint != fingerprint) return false;
    balance += head.balance;
    if (head.payload_bytes > 0) payloads.at(head.rank) = channel.inbox(0) + at + sizeof(Head);
    at += sizeof(Head) + head.payload_bytes;
  }
  if (balance == 0 && carries_data_) deliver(context, payloads);
  return balance == 0;
}

void Agreement::deliver(const Context& context, const Payloads& payloads) const {
  const Arguments& call = moved();
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    const Stream& output = call.outputs[i];
    const std::byte* result = payloads[call.root ? static_cast<std::size_t>(*call.root) : i];
    if (call.op) {
      const auto before = call.inputs.empty() ? 0 : static_cast<std::size_t>(rank_);
      std::byte* scratch = context.channel.outbox();
      reduce(context.kernels, *call.op, output, payload_bytes(sent().first(before)), payloads,
             scratch);
      result = scratch;
    }
    output.write({0, output.bytes()}, result);
  }
}

}  // namespace fusedcomm
