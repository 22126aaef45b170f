// Ranks as threads on one mapping, with random delays, for the sanitizers to watch.
// Usage: stress [steps]. Values are integers, so each result has a formula.
#include <array>
#include <barrier>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <numeric>
#include <random>
#include <source_location>
#include <string>
#include <thread>
#include <vector>

#include "collectives/collectives.h"
#include "collectives/endpoint.h"
#include "shm/error.h"

namespace fusedcomm {
namespace {

using Random = std::mt19937;
constexpr std::size_t kMostValues = 150'000;
constexpr std::size_t kValuesForSeveralCores = 3'200'003;

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: expectation failed\n", where.file_name(), where.line());
  std::abort();
}

void dawdle(Random& random) {
  const auto choice = random() % 16;
  if (choice == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
  if (choice == 1) std::this_thread::yield();
}

std::size_t draw_count(Random& random) {
  return random() % (random() % 8 == 0 ? kMostValues : random() % 2 == 0 ? 5000 : 20);
}

// Floats that count up from `first`, in their own memory or at `place`.
class Values {
 public:
  Values(std::size_t count, int first, bool strided = false, std::byte* place = nullptr)
      : count_(count), stride_(strided ? 2 : 1), own_(count * stride_ + 1) {
    data_ = place != nullptr ? reinterpret_cast<float*>(place) : own_.data();
    for (std::size_t i = 0; i < count; ++i) data_[i * stride_] = value(i, first, 1);
  }

  View view() const {
    return {reinterpret_cast<std::byte*>(data_),
            DType::kFloat32,
            {static_cast<std::int64_t>(count_)},
            std::array{static_cast<std::int64_t>(stride_)}};
  }
  Stream stream() const { return Stream({view()}); }

  bool are(int first, int step = 1) const {
    for (std::size_t i = 0; i < count_; ++i) {
      if (data_[i * stride_] != value(i, first, step)) return false;
    }
    return true;
  }

 private:
  static float value(std::size_t index, int first, int step) {
    return static_cast<float>(first + step * static_cast<int>(index));
  }

  std::size_t count_;
  std::size_t stride_;
  std::vector<float> own_;
  float* data_;
};

// A started collective, with its tensors and the check of its result.
struct Started {
  WorkQueue::Ticket ticket = 0;
  std::deque<Values> mine;
  std::deque<Values> each;
  std::function<bool(const Started&)> right;
};

// `common` draws the same on all ranks.
Job draw_collective(const Context& context, Started& call, Random& common, bool strided,
                    std::byte* place) {
  const int rank = context.channel.rank();
  const int size = context.channel.size();
  const int total = size * (size - 1) / 2;
  const std::size_t count = draw_count(common);
  const int root = static_cast<int>(common() % static_cast<unsigned>(size));
  const Stream mine = call.mine.emplace_back(count, rank, strided && !place, place).stream();
  const auto one_per_rank = [&](std::deque<Values>& list, int first) {
    Streams streams;
    for (int peer = 0; peer < size; ++peer) {
      streams.push_back(list.emplace_back(count, first + peer, strided).stream());
    }
    return streams;
  };
  const auto each_is = [size](const Started& done, int first, int step) {
    for (int peer = 0; peer < size; ++peer) {
      if (!done.each[static_cast<std::size_t>(peer)].are(first + step * peer)) return false;
    }
    return true;
  };
  switch (common() % 6) {
    case 0:
      call.right = [=](const Started& done) { return done.mine[0].are(total, size); };
      return make_job(context, {Collective::kAllReduce, {mine}, {}, ReduceOp::kSum});
    case 1:
      call.right = [=](const Started& done) { return done.mine[0].are(root); };
      if (rank == root) return make_job(context, {Collective::kBroadcast, {}, {mine}, {}, root});
      return make_job(context, {Collective::kBroadcast, {mine}, {}, {}, root});
    case 2:
      call.right = [=](const Started& done) { return each_is(done, 0, 1); };
      return make_job(context, {Collective::kAllGather, one_per_rank(call.each, -99), {mine}});
    case 3:
      call.right = [=](const Started& done) { return done.mine[0].are(10 * (size - 1) + rank); };
      return make_job(
          context,
          {Collective::kReduceScatter, {mine}, one_per_rank(call.each, 10 * rank), ReduceOp::kMax});
    case 4:
      call.right = [=](const Started& done) { return each_is(done, rank, 10); };
      return make_job(context, {Collective::kAllToAll, one_per_rank(call.each, -99),
                                one_per_rank(call.mine, 10 * rank)});
    default:
      call.right = [](const Started&) { return true; };
      return make_job(context, {Collective::kBarrier});
  }
}

void run_collectives(Endpoint& endpoint, const Segment& region, unsigned seed, int steps) {
  Random common(seed);
  Random own(seed + 1 + static_cast<unsigned>(region.rank()));
  std::deque<Started> in_flight;
  for (int step = 0; step < steps; ++step) {
    dawdle(own);
    // Now and then a rank stays out of shared memory while the others use it.
    const bool shared = common() % 3 == 0 && own() % 16 != 0;
    Started& call = in_flight.emplace_back();
    Job job = draw_collective(endpoint.context, call, common, own() % 4 == 0,
                              shared ? region.part(region.rank()) : nullptr);
    if (own() % 3 == 0) {
      endpoint.queue.run(std::move(job), nullptr);
    } else {
      call.ticket = endpoint.queue.submit(std::move(job));
    }
    if (!shared && own() % 4 != 0 && step + 1 < steps) continue;
    for (; !in_flight.empty(); in_flight.pop_front()) {
      const auto limit =
          own() % 2 == 0 ? std::optional(std::chrono::microseconds(200)) : std::nullopt;
      while (!endpoint.queue.wait(in_flight.front().ticket, nullptr, limit)) dawdle(own);
      expect(in_flight.front().right(in_flight.front()));
    }
  }
}

// Every rank sends to every rank, under tags that no other thread uses.
void run_messages(Endpoint& endpoint, unsigned seed, int steps, int first_tag) {
  const Channel& channel = endpoint.channel;
  Random common(seed);
  Random own(seed + 1 + static_cast<unsigned>(channel.rank()));
  for (int tag = first_tag; tag < first_tag + steps; ++tag) {
    const std::size_t count = draw_count(common);
    const bool from_any = own() % 2 == 0;
    const Values sent(count, tag + channel.rank(), own() % 4 == 0);
    std::deque<Values> received;
    std::vector<Mailbox::Receipt> sends;
    std::vector<Mailbox::Receipt> receives;
    for (const int peer : channel.job_ranks()) {
      sends.push_back(endpoint.mailbox.send(sent.view(), peer, tag));
      dawdle(own);
      const View room = received.emplace_back(count, -1, own() % 4 == 0).view();
      receives.push_back(
          endpoint.mailbox.receive(room, from_any ? channel.job_ranks() : std::vector{peer}, tag));
    }
    unsigned heard = 0;
    for (std::size_t i = 0; i < receives.size(); ++i) {
      expect(endpoint.mailbox.wait(*receives[i], nullptr));
      const int source = receives[i]->source.value_or(-1);
      expect(received[i].are(tag + source));
      heard |= 1U << source;
    }
    expect(heard == (1U << channel.size()) - 1);
    for (const auto& send : sends) expect(endpoint.mailbox.wait(*send, nullptr));
  }
}

// The last rank goes wrong in one of three ways. Each of the others must hear of it.
void run_fault(Endpoint& endpoint, unsigned seed) {
  Channel& channel = endpoint.channel;
  const bool offender = channel.rank() == channel.size() - 1;
  const Values values(kMostValues - (offender && seed % 3 == 0 ? 1 : 0), 0);
  const Values unanswered(9, 0);
  std::string error;
  try {
    endpoint.mailbox.receive(unanswered.view(), channel.job_ranks(), -1);
    for (int step = 0; step < 3; ++step) {
      endpoint.queue.submit(make_job(
          endpoint.context, {Collective::kAllReduce, {values.stream()}, {}, ReduceOp::kMax}));
    }
    if (offender && seed % 3 == 1) channel.fail(channel.my_name() + " gave up.");
    if (offender && seed % 3 == 2) endpoint.close();
    endpoint.queue.run(make_job(endpoint.context, {Collective::kBarrier}), nullptr);
  } catch (const CommError& failure) {
    error = failure.what();
  }
  endpoint.close();
  expect(error.find(name_ranks({channel.size() - 1})) != std::string::npos);
}

void run_group(int size, unsigned seed, int steps) {
  const auto segments = Segment::within_process(size, Channel::part_bytes());
  const auto regions = Segment::within_process(size, kValuesForSeveralCores * sizeof(float));
  std::vector<int> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  std::barrier finished(size);
  std::vector<std::jthread> threads;
  for (const std::size_t rank : ranks) {
    threads.emplace_back([&, rank] {
      const ChannelOptions options{ranks, std::chrono::seconds(60), seed % 2 == 0 ? 3 : 0};
      Endpoint endpoint(segments[rank], options, select_kernels(""));
      endpoint.regions.add(regions[rank]);
      const Values large(kValuesForSeveralCores, 0, false,
                         regions[rank]->part(static_cast<int>(rank)));
      endpoint.queue.run(make_job(endpoint.context,
                                  {Collective::kAllReduce, {large.stream()}, {}, ReduceOp::kSum}),
                         nullptr);
      expect(large.are(0, size));
      {
        const std::jthread one([&] { run_messages(endpoint, seed + 100, steps / 8, 0); });
        const std::jthread two([&] { run_messages(endpoint, seed + 200, steps / 8, steps); });
        run_collectives(endpoint, *regions[rank], seed, steps);
      }
      finished.arrive_and_wait();
      if (size > 1) run_fault(endpoint, seed);
    });
  }
}

}  // namespace
}  // namespace fusedcomm

int main(int count, char** arguments) {
  const int steps = count > 1 ? std::stoi(arguments[1]) : 400;
  unsigned seed = 0;
  for (const int size : {1, 2, 2, 3, 4, 4, 5}) fusedcomm::run_group(size, seed++, steps);
  std::puts("stress: every result was right");
}
