#include "shm/channel.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "shm/bell.h"
#include "shm/error.h"

namespace fusedcomm {

struct Channel::Slot {
  alignas(kCacheLine) std::atomic<std::uint64_t> round;
  Stamp stamp;
  alignas(kCacheLine) std::array<std::byte, kSlotBytes> data;
};

struct Channel::Part {
  alignas(kCacheLine) Bell bell;                             // all ranks use rank 0's
  alignas(kCacheLine) std::atomic<std::uint64_t> last_call;  // its number << 8 | its collective
  alignas(kCacheLine) Lifeline lifeline;
  std::array<Slot, 2> slots;
};

const char* name(Collective collective) {
  switch (collective) {
    case Collective::kAllReduce: return "all_reduce";
    case Collective::kAllGather: return "all_gather";
    case Collective::kBroadcast: return "broadcast";
    case Collective::kReduceScatter: return "reduce_scatter";
    case Collective::kAllToAll: return "all_to_all";
    case Collective::kBarrier: return "barrier";
  }
  return "an unknown call";
}

std::size_t Channel::part_bytes() { return sizeof(Part); }

Channel::Channel(std::shared_ptr<Segment> segment, ChannelOptions options)
    : segment_(std::move(segment)), options_(std::move(options)) {
  if (size() > kMaxRanks) {
    throw std::invalid_argument("at most " + std::to_string(kMaxRanks) +
                                " ranks can share a host, not " + std::to_string(size()));
  }
  if (segment_->part_bytes() < sizeof(Part) ||
      std::cmp_not_equal(options_.job_ranks.size(), size())) {
    throw std::invalid_argument("the segment does not fit the channel");
  }
}

Channel::Part& Channel::part(int rank) const {
  return *reinterpret_cast<Part*>(segment_->part(rank));
}

Channel::Slot& Channel::slot(int rank, std::uint64_t round) const {
  return part(rank).slots[round % 2];
}

Lifeline& Channel::lifeline() const { return part(rank()).lifeline; }
std::byte* Channel::outbox() const { return slot(rank(), last_round() + 1).data.data(); }
const std::byte* Channel::inbox(int rank) const { return slot(rank, last_round()).data.data(); }
const Stamp& Channel::stamp(int rank) const { return slot(rank, last_round()).stamp; }

void Channel::enter(Collective collective, const std::string& label) {
  collective_ = collective;
  label_ = label;
  part(rank()).last_call.store(++calls_ << 8 | static_cast<std::uint64_t>(collective),
                               std::memory_order_relaxed);
}

std::string Channel::current_call() const {
  return name(collective_) + (" #" + std::to_string(calls_)) +
         (label_.empty() ? "" : " (" + label_ + ")");
}

bool Channel::complete() const {
  const std::uint64_t round = last_round();
  for (int peer = 0; peer < size(); ++peer) {
    if (slot(peer, round).round.load() != round) return false;
  }
  return true;
}

std::vector<int> Channel::absent_ranks() const {
  const std::uint64_t round = last_round();
  std::vector<int> absent;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank() && slot(peer, round).round.load() < round) absent.push_back(peer);
  }
  return absent;
}

void Channel::round(const Stamp& stamp) {
  throw_if_failed();
  const std::uint64_t round = last_round() + 1;
  round_.store(round, std::memory_order_relaxed);
  Slot& mine = slot(rank(), round);
  mine.stamp = stamp;
  // Sequentially consistent, so the last rank to post is sure to see that it is, and rings.
  mine.round.store(round);
  if (complete()) {
    part(0).bell.ring();
  } else if (!attended_.load(std::memory_order_relaxed) ||
             !poll_briefly([this] { return complete(); }, own_cores())) {
    sleep_until_complete();
  }
}

void Channel::sleep_until_complete() {
  Clock::duration waited{};
  for (auto before = Clock::now();;) {
    part(0).bell.sleep_unless([this] { return complete() || failed_.load(); }, kWatchInterval);
    if (complete()) return;
    if (interrupt_check_ != nullptr) interrupt_check_();
    throw_if_failed();

    // A job that was suspended as a whole has not been waiting for anyone.
    const auto now = Clock::now();
    waited += std::min<Clock::duration>(now - before, std::chrono::seconds(1));
    before = now;

    std::string trouble = describe_departures();
    if (trouble.empty() && waited >= options_.timeout) trouble = describe_timeout();
    // Look again: a peer may have completed this round and only then left.
    if (complete()) return;
    if (!trouble.empty()) fail(trouble);
    throw_if_failed();
  }
}

// Deaths come first, since other ranks' failures and exits usually follow from them.
std::string Channel::describe_departures() const {
  std::vector<int> dead;
  std::vector<int> left;
  std::string failure;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    const Presence presence = part(peer).lifeline.probe();
    if (presence == Presence::kDead) dead.push_back(job_rank(peer));
    if (presence == Presence::kLeft) left.push_back(job_rank(peer));
    if (presence == Presence::kFailed && failure.empty()) {
      failure = name_ranks({job_rank(peer)}) + " stopped: " + part(peer).lifeline.failure();
    }
  }
  if (dead.empty() && left.empty() && failure.empty()) return {};
  const std::string start =
      current_call() + " cannot finish on " + name_ranks({job_rank(rank())}) + ": ";
  if (!dead.empty()) {
    return start + name_ranks(dead) +
           " died. Look in its output for the cause; a kill without any is often a lack of memory.";
  }
  if (!failure.empty()) return start + failure;
  return start + name_ranks(left) +
         " closed the group or exited without making this call. If it raised an error, that is the "
         "cause; otherwise every rank must make the same calls.";
}

std::string Channel::describe_timeout() const {
  std::vector<int> absent;
  std::string history;
  for (const int peer : absent_ranks()) {
    absent.push_back(job_rank(peer));
    const std::uint64_t call = part(peer).last_call.load(std::memory_order_relaxed);
    history += (history.empty() ? "" : "; ") + name_ranks({job_rank(peer)});
    history += call == 0 ? " has entered no call yet"
                         : " last entered " + (name(static_cast<Collective>(call & 0xff)) +
                                               (" #" + std::to_string(call >> 8)));
  }
  std::ostringstream text;
  text << current_call() << " timed out on " << name_ranks({job_rank(rank())}) << " after "
       << options_.timeout.count() << " s: " << name_ranks(absent) << " did not arrive (" << history
       << "). Find out where it is stuck, or raise the timeout if it is only slow.";
  return text.str();
}

void Channel::fail(const std::string& reason) {
  const std::scoped_lock lock(failure_mutex_);
  if (failed()) return;
  failure_ = reason;
  failed_.store(true);
  lifeline().report_failure(reason);
  part(0).bell.ring();
}

void Channel::throw_if_failed() const {
  if (failed()) throw CommError(failure_);
}

}  // namespace fusedcomm
