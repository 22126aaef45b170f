// Each rank owns one shard of every tensor, and needs all ranks' values of it twice: to measure,
// and then to combine. Tensors in shared memory are read where they lie. Otherwise the ranks trade
// shards in place: where a rank's tensor held the shard of peer p, it then holds p's values of its
// own shard. So the values cross between ranks once, as in a sum, and need no buffer.
#include "kernels/adasum.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "collectives/collectives.h"
#include "collectives/trade.h"

namespace fusedcomm {
namespace {

// Cuts tensors into one equal shard per rank. The elements left over at the end of a tensor, or all
// of a strided one, are cut from a copy that is padded with zeros, which change no inner product.
class Shards {
 public:
  Shards(const Stream& tensors, std::size_t ranks) : tensors_(tensors) {
    for (std::size_t index = 0; index < tensors.views().size(); ++index) {
      const View& view = tensors.views()[index];
      const std::size_t item = item_bytes(view.dtype());
      const std::size_t shard = view.contiguous() ? view.bytes() / item / ranks * item : 0;
      if (shard > 0) all_.push_back({index, view.data(), shard, shard});
      const std::size_t rest = view.bytes() - shard * ranks;
      if (rest == 0) continue;
      const std::size_t padded = (rest / item + ranks - 1) / ranks * item;
      copies_.push_back({index, shard * ranks, std::vector<std::byte>(padded * ranks)});
      view.read(shard * ranks, rest, copies_.back().bytes.data());
      all_.push_back({index, copies_.back().bytes.data(), padded, padded});
    }
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      std::vector<View> views;
      for (const Rows& rows : all_) {
        const DType dtype = tensors.views()[rows.tensor].dtype();
        const auto count = static_cast<std::int64_t>(rows.bytes / item_bytes(dtype));
        views.emplace_back(rows.row(rank), dtype, std::vector{count});
      }
      streams_.emplace_back(std::move(views));
    }
  }

  const std::vector<Rows>& all() const { return all_; }
  // Every rank's stream is laid out alike.
  const Stream& of(int rank) const { return streams_[static_cast<std::size_t>(rank)]; }
  Rows rows(const Stream::Piece& piece) const {
    return all_[piece.index].part(piece.in_tensor, piece.bytes);
  }

  void write_back() const {
    for (const Copy& copy : copies_) {
      const View& view = tensors_.views()[copy.tensor];
      view.write(copy.offset, view.bytes() - copy.offset, copy.bytes.data());
    }
  }

 private:
  struct Copy {
    std::size_t tensor;
    std::size_t offset;
    std::vector<std::byte> bytes;
  };

  const Stream& tensors_;
  std::vector<Copy> copies_;
  std::vector<Rows> all_;
  Streams streams_;
};

Adasum::Total total_in_rank_order(const Channel& channel, Call& call) {
  return [&channel, &call](std::span<Sum> rest) {
    do {
      const auto sums = rest.first(std::min(rest.size(), call.chunk_bytes() / sizeof(Sum)));
      std::ranges::copy(std::as_bytes(sums), channel.outbox());
      call.round();
      std::ranges::fill(sums, 0);
      for (int peer = 0; peer < channel.size(); ++peer) add_sums(sums, channel.inbox(peer));
      rest = rest.subspan(sums.size());
    } while (!rest.empty());
  };
}

void in_shared_memory(const Channel& channel, Call& call, const Stream& tensors,
                      const Counterparts& peers, Adasum& adasum) {
  const auto ranks = static_cast<std::size_t>(channel.size());
  const auto me = static_cast<std::size_t>(channel.rank());
  const std::size_t shard = (tensors.bytes() / ranks / kCacheLine + 1) * kCacheLine;
  std::vector<Rows> all;
  tensors.for_each_piece({me * shard, (me + 1) * shard}, [&](const Stream::Piece& piece) {
    std::byte* first = peers.at(0, tensors, piece);
    const auto stride = static_cast<std::size_t>(peers.at(1, tensors, piece) - first);
    all.push_back({piece.index, first, stride, piece.bytes});
    adasum.measure(all.back());
  });
  adasum.solve(all, total_in_rank_order(channel, call));
  std::vector<std::byte*> targets(ranks);
  for (const Rows& rows : all) {
    for (std::size_t rank = 0; rank < ranks; ++rank) targets[rank] = rows.row(rank);
    adasum.combine(rows, targets);
  }
  call.round();
}

void by_trading_shards(const Channel& channel, Call& call, const Stream& tensors, Adasum& adasum) {
  const Shards shards(tensors, static_cast<std::size_t>(channel.size()));
  const int me = channel.rank();
  const Stream& mine = shards.of(me);
  const std::size_t lane_bytes = call.lane_bytes();
  const auto for_each_peer = [&](auto visit) {
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer != me) visit(peer);
    }
  };

  const std::size_t chunks = (mine.bytes() + lane_bytes - 1) / lane_bytes;
  Trade inputs(channel, call);
  for (std::size_t n = 0; n < chunks; ++n) {
    const Range chunk{n * lane_bytes, (n + 1) * lane_bytes};
    for_each_peer([&](int peer) { shards.of(peer).read(chunk, inputs.place(peer)); });
    inputs.round();
    for_each_peer([&](int peer) { shards.of(peer).write(chunk, inputs.place(peer)); });
    mine.for_each_piece(chunk, [&](const auto& piece) { adasum.measure(shards.rows(piece)); });
  }
  adasum.solve(shards.all(), total_in_rank_order(channel, call));
  Trade results(channel, call);
  std::vector<std::byte*> targets(static_cast<std::size_t>(channel.size()));
  // Backwards, to start with what is still in cache.
  for (std::size_t n = chunks; n-- > 0;) {
    const Range chunk{n * lane_bytes, (n + 1) * lane_bytes};
    mine.for_each_piece(chunk, [&](const Stream::Piece& piece) {
      const Rows rows = shards.rows(piece);
      targets[me] = rows.row(static_cast<std::size_t>(me));
      for_each_peer([&](int peer) { targets[peer] = results.place(peer) + piece.in_range; });
      adasum.combine(rows, targets);
    });
    results.round();
    for_each_peer([&](int peer) { shards.of(peer).write(chunk, results.place(peer)); });
  }
  shards.write_back();
}

}  // namespace

void adasum(const Context& context, Call& call, const Stream& tensors) {
  const Channel& channel = context.channel;
  Adasum adasum(context.kernels, tensors.views(), channel.size());
  if (const auto peers = call.share({&tensors, 1})) {
    in_shared_memory(channel, call, tensors, *peers, adasum);
  } else {
    by_trading_shards(channel, call, tensors, adasum);
  }
}

}  // namespace fusedcomm
