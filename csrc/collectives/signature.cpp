#include "collectives/signature.h"

namespace fusedcomm {

std::uint64_t mix(std::uint64_t state, std::uint64_t word) {
  constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  state = (state + word + 1) * kOdd;
  state = (state ^ (state >> 32)) * kOdd;
  return state ^ (state >> 29);
}

std::uint64_t hash(const View& view) {
  std::uint64_t state = mix(0, static_cast<std::uint64_t>(view.dtype()));
  for (const std::int64_t size : view.shape()) {
    if (size != 1) state = mix(state, static_cast<std::uint64_t>(size));
  }
  return state;
}

std::uint64_t hash(const Stream& stream) {
  std::uint64_t state = 0;
  for (const View& view : stream.views()) state = mix(state, hash(view));
  return state;
}

std::uint64_t Signature::fingerprint() const {
  std::uint64_t state = mix(0, static_cast<std::uint64_t>(collective));
  state = mix(state, op ? static_cast<std::uint64_t>(*op) : 0);
  state = mix(state, static_cast<std::uint64_t>(root.value_or(0)));
  for (const char letter : label) state = mix(state, static_cast<unsigned char>(letter));
  for (const Stream& stream : streams) state = mix(state, hash(stream));
  return state;
}

std::uint64_t Signature::balance(int rank) const {
  const auto me = static_cast<std::uint64_t>(rank);
  std::uint64_t total = 0;
  for (std::size_t peer = 0; peer < sent.size(); ++peer) {
    total += mix(mix(hash(sent[peer]), me), peer) - mix(mix(hash(received[peer]), peer), me);
  }
  return total;
}

}  // namespace fusedcomm
