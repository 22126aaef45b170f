// What can go wrong between ranks, and the words for it, whichever transport finds it.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace fusedcomm {

// What is known of ranks that keep another one waiting.
struct Sighting {
  std::vector<int> ranks;
  std::string call;      // the last that they entered, if any
  bool stalled = false;  // they are inside that call, and show no life
  bool silent = false;   // all that is known is that they do not answer over the network
};

// Why a group is lost. Ranks are those of the whole job; `observer` is the one that reports.
struct Fault {
  enum class Kind : std::uint8_t {
    kAborted,
    kDied,
    kLeft,
    kDisconnected,
    kAbsent,
    kStalled,
    kMismatch
  };

  Kind kind = Kind::kAborted;
  std::vector<int> ranks;  // those that caused it
  std::string call;        // that could not finish, if there was one
  std::string message;

  static Fault aborted(std::vector<int> ranks, std::string reason);
  static Fault died(const std::string& call, int observer, const std::vector<int>& ranks);
  static Fault left(const std::string& call, int observer, const std::vector<int>& ranks);
  static Fault disconnected(const std::string& call, int observer, int peer);
  static Fault timed_out(const std::string& call, int observer, double seconds,
                         const std::vector<Sighting>& awaited);
  static Fault never_joined(int observer, double seconds, const std::vector<int>& ranks);
  static Fault never_submitted(const std::string& op, double seconds,
                               const std::vector<int>& ranks);
  static Fault mismatch(const std::string& call, std::vector<int> ranks,
                        const std::string& difference, const std::string& cure);
  // The ranks put a call in different places in the one order that NCCL has.
  static Fault out_of_turn(const std::string& call);
  // The same kind and ranks, as seen by a rank that was waiting for `peer` when that one failed.
  Fault relayed(const std::string& own_call, int observer, int peer) const;

  // For another process. Text that was cut short loses only the end of the message.
  std::string encode() const;
  static Fault decode(std::string_view text);
};

const char* name(Fault::Kind kind);

// Communication failed for good. Bad arguments are std::invalid_argument, and harm nothing.
class CommError : public std::runtime_error {
 public:
  explicit CommError(Fault fault) : std::runtime_error(fault.message), fault_(std::move(fault)) {}
  explicit CommError(std::string reason) : CommError(Fault::aborted({}, std::move(reason))) {}

  const Fault& fault() const { return fault_; }

 private:
  Fault fault_;
};

// "rank 2", or "ranks 0-3, 5".
std::string name_ranks(std::vector<int> ranks);

}  // namespace fusedcomm
