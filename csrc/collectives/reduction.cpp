#include "collectives/reduction.h"

#include <algorithm>
#include <exception>
#include <thread>
#include <vector>

#include "shm/thread.h"

namespace fusedcomm {
namespace {

// Starting a thread costs about as much as reducing a tenth of this.
constexpr std::size_t kLeastBytesPerThread = std::size_t{2} << 20;
// More would only queue for the same memory.
constexpr int kMostThreads = 8;

}  // namespace

void Reduction::apply(const Stream::Piece& piece, int target_count) const {
  const ReduceFn reduce = context_.kernels.find_reduce(input_.views()[piece.index].dtype(), op_);
  reduce({sources_.data(), context_.channel.size(), targets_.data(), target_count, piece.bytes});
}

void Reduction::from_inboxes(Range range, std::size_t offset, bool publish) {
  const Channel& channel = context_.channel;
  input_.for_each_piece(range, [&](const Stream::Piece& piece) {
    const View& in = input_.views()[piece.index];
    const View& out = output_.views()[piece.index];
    std::byte* scratch = channel.outbox() + offset + piece.in_range;
    for (int peer = 0; peer < channel.size(); ++peer) {
      sources_[peer] = channel.inbox(peer) + offset + piece.in_range;
    }
    if (!in.contiguous()) in.read(piece.in_tensor, piece.bytes, scratch);
    sources_[channel.rank()] = in.contiguous() ? in.data() + piece.in_tensor : scratch;

    int target_count = 0;
    targets_[target_count++] = out.contiguous() ? out.data() + piece.in_tensor : scratch;
    for (int peer = 0; publish && peer < channel.size(); ++peer) {
      if (peer == channel.rank()) continue;
      targets_[target_count++] = channel.inbox(peer) + offset + piece.in_range;
    }
    apply(piece, target_count);
    if (!out.contiguous()) out.write(piece.in_tensor, piece.bytes, scratch);
  });
}

void Reduction::from_counterparts(Range range, const Counterparts& peers, std::size_t which,
                                  bool publish) {
  const int cores = std::clamp(context_.channel.cores(), 1, kMostThreads);
  const std::size_t threads =
      std::min<std::size_t>(cores, (range.end - range.begin) / kLeastBytesPerThread);
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  for (std::size_t left = threads; left > 1; --left) {
    const std::size_t cut =
        (range.end - (range.end - range.begin) / left) / kCacheLine * kCacheLine;
    try {
      helpers.push_back(background_thread(
          [copy = *this, part = Range{cut, range.end}, &peers, which, publish]() mutable {
            const KeepDenormals keep_denormals;
            copy.on_this_thread(part, peers, which, publish);
          }));
    } catch (const std::exception&) {
      break;  // this thread does the rest
    }
    range.end = cut;
  }
  on_this_thread(range, peers, which, publish);
  for (std::thread& helper : helpers) helper.join();
}

void Reduction::on_this_thread(Range range, const Counterparts& peers, std::size_t which,
                               bool publish) {
  const Channel& channel = context_.channel;
  input_.for_each_piece(range, [&](const Stream::Piece& piece) {
    for (int peer = 0; peer < channel.size(); ++peer) {
      sources_[peer] = targets_[peer] = peers.at(peer, input_, piece, which);
    }
    if (!publish) targets_[0] = output_.views()[piece.index].data() + piece.in_tensor;
    apply(piece, publish ? channel.size() : 1);
  });
}

}  // namespace fusedcomm
