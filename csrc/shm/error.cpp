#include "shm/error.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

namespace fusedcomm {
namespace {

// Consecutive ranks, as the first and the last.
std::vector<std::pair<int, int>> runs_of(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::vector<std::pair<int, int>> runs;
  for (const int rank : ranks) {
    if (runs.empty() || runs.back().second + 1 != rank) runs.emplace_back(rank, rank);
    runs.back().second = rank;
  }
  return runs;
}

Fault unfinished(Fault::Kind kind, std::vector<int> ranks, const std::string& call, int observer,
                 const std::string& why) {
  return {kind, std::move(ranks), call,
          call + " cannot finish on " + name_ranks({observer}) + ": " + why};
}

std::string in_seconds(double seconds) {
  std::ostringstream text;
  text << seconds << " s";
  return text.str();
}

std::string describe(const Sighting& sighting) {
  const std::string who = name_ranks(sighting.ranks);
  if (sighting.stalled) {
    const bool one = sighting.ranks.size() == 1;
    return who + (one ? " is" : " are") + " stopped inside " + sighting.call +
           (sighting.silent ? ", or cut off there by the network" : "");
  }
  if (sighting.silent) {
    return who + " gave no answer: the process is stopped, or the link to its host is cut";
  }
  if (sighting.call.empty()) return who + " has entered no call yet";
  return who + " last entered " + sighting.call;
}

}  // namespace

std::string name_ranks(std::vector<int> ranks) {
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  const char* separator = " ";
  for (const auto& [first, last] : runs_of(std::move(ranks))) {
    text += std::exchange(separator, ", ") + std::to_string(first);
    if (last > first) text += "-" + std::to_string(last);
  }
  return text;
}

const char* name(Fault::Kind kind) {
  switch (kind) {
    case Fault::Kind::kDied: return "died";
    case Fault::Kind::kLeft: return "left";
    case Fault::Kind::kDisconnected: return "disconnected";
    case Fault::Kind::kAbsent: return "absent";
    case Fault::Kind::kStalled: return "stalled";
    case Fault::Kind::kMismatch: return "mismatch";
    case Fault::Kind::kAborted: break;
  }
  return "aborted";
}

Fault Fault::aborted(std::vector<int> ranks, std::string reason) {
  return {Kind::kAborted, std::move(ranks), "", std::move(reason)};
}

Fault Fault::died(const std::string& call, int observer, const std::vector<int>& ranks) {
  return unfinished(
      Kind::kDied, ranks, call, observer,
      name_ranks(ranks) +
          " died. Look in its output for the cause; a kill without any is often a lack of memory.");
}

Fault Fault::left(const std::string& call, int observer, const std::vector<int>& ranks) {
  return unfinished(Kind::kLeft, ranks, call, observer,
                    name_ranks(ranks) +
                        " closed the group or exited without making this call. If it raised an "
                        "error, that is the cause; otherwise every rank must make the same calls.");
}

Fault Fault::disconnected(const std::string& call, int observer, int peer) {
  return unfinished(
      Kind::kDisconnected, {peer}, call, observer,
      "the connection to " + name_ranks({peer}) +
          " broke. Look in its output for why it died, and if it did not, check the network.");
}

Fault Fault::timed_out(const std::string& call, int observer, double seconds,
                       const std::vector<Sighting>& awaited) {
  // The ranks that are stalled or that are not, and what is known of them.
  const auto those = [&](bool stalled) {
    std::pair<std::vector<int>, std::string> found;
    auto& [ranks, history] = found;
    for (const Sighting& sighting : awaited) {
      if (sighting.stalled != stalled) continue;
      ranks.insert(ranks.end(), sighting.ranks.begin(), sighting.ranks.end());
      history += (history.empty() ? "" : "; ") + describe(sighting);
    }
    std::ranges::sort(ranks);
    return found;
  };
  const std::string start =
      call + " timed out on " + name_ranks({observer}) + " after " + in_seconds(seconds);
  // Others that are missing are usually waiting for a stalled one, so it is named alone.
  if (const auto [stalled, history] = those(true); !stalled.empty()) {
    return {Kind::kStalled, stalled, call,
            start + ": " + history +
                ". Look for a signal, a debugger or swapping that holds the process."};
  }
  const auto [absent, history] = those(false);
  const std::string end =
      absent.empty()
          ? ", although no rank is missing. Raise the timeout if the data is only slow."
          : ": " + name_ranks(absent) + " did not arrive (" + history +
                "). Find out where it is stuck, or raise the timeout if it is only slow.";
  return {Kind::kAbsent, absent, call, start + end};
}

Fault Fault::never_joined(int observer, double seconds, const std::vector<int>& ranks) {
  return {Kind::kAbsent, ranks, "Start-up",
          "Rank " + std::to_string(observer) + " waited " + in_seconds(seconds) + " for " +
              name_ranks(ranks) +
              " to join the group. Check that every rank has started, with the same world size "
              "and address."};
}

Fault Fault::never_submitted(const std::string& op, double seconds, const std::vector<int>& ranks) {
  return {Kind::kAbsent, ranks, op,
          op + " timed out after " + in_seconds(seconds) + ": " + name_ranks(ranks) +
              " never submitted it."};
}

Fault Fault::mismatch(const std::string& call, std::vector<int> ranks,
                      const std::string& difference, const std::string& cure) {
  return {Kind::kMismatch, std::move(ranks), call,
          call + " differs between ranks: " + difference + ". " + cure};
}

Fault Fault::out_of_turn(const std::string& call) {
  return mismatch(call, {}, "they launched it on their GPUs after different calls",
                  "Make a call that may fall between gradient buckets a blocking one.");
}

Fault Fault::relayed(const std::string& own_call, int observer, int peer) const {
  return unfinished(kind, ranks, own_call, observer, name_ranks({peer}) + " stopped: " + message);
}

std::string Fault::encode() const {
  // Both limits leave most of a lifeline's or a farewell's 2 KiB to the message.
  constexpr std::size_t kMostRuns = 64;
  constexpr std::size_t kLongestCall = 200;
  auto runs = runs_of(ranks);
  runs.resize(std::min(runs.size(), kMostRuns));
  std::ostringstream text;
  text << static_cast<int>(kind) << ' ' << runs.size() << ' ';
  for (const auto& [first, last] : runs) text << first << ' ' << last << ' ';
  text << std::quoted(call.substr(0, kLongestCall)) << message;
  return text.str();
}

Fault Fault::decode(std::string_view text) {
  std::istringstream fields{std::string(text)};
  Fault fault;
  int code = 0;
  int runs = 0;
  fields >> code >> runs;
  fault.kind = static_cast<Kind>(code);
  for (int first = 0, last = 0; runs-- > 0 && fields >> first >> last;) {
    for (int rank = first; rank <= last; ++rank) fault.ranks.push_back(rank);
  }
  fields >> std::quoted(fault.call);
  std::getline(fields, fault.message, '\0');
  return fault;
}

}  // namespace fusedcomm
