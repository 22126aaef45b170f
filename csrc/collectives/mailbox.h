#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "kernels/view.h"
#include "shm/channel.h"

namespace fusedcomm {

// One send or receive. Until it is done, only its mailbox may touch it.
struct Transfer {
  Collective kind;
  View tensor;
  std::vector<int> peers;  // a receive takes the first message from any of them
  std::int64_t tag;
  std::optional<std::size_t> progress{};  // in bytes, once the envelope has passed
  std::optional<int> source{};            // of a receive that has found its message
  bool done = false;

  std::vector<int> awaited() const { return source ? std::vector{*source} : peers; }
};

// Tagged messages between pairs of ranks, apart from the order of collectives. Any thread may call
// it. Peers are named by their job ranks.
//
// A message is an envelope and then a tensor's bytes, streamed through the pair's pipe. A send is
// done when its last byte is in the pipe. A pipe is read only while some receive wants its sender,
// so a sender that runs ahead is held back. A message that stands in the way of such a receive is
// early: it waits on the heap for its own.
//
// As in the work queue, a thread that waits moves the bytes, and otherwise a background one does.
class Mailbox {
 public:
  using Receipt = std::shared_ptr<Transfer>;

  explicit Mailbox(Channel& channel);
  ~Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  // Neither waits for a peer. The tensor's memory must stay until the transfer has finished.
  Receipt send(View tensor, int peer, std::int64_t tag);
  Receipt receive(View tensor, std::vector<int> peers, std::int64_t tag);
  // Takes in a copy of a message that came from another host.
  void deliver(const View& tensor, int source, std::int64_t tag);

  // Returns false if the limit passes first. Throws CommError if the channel has failed.
  bool wait(const Transfer& transfer, InterruptCheck check,
            std::optional<Clock::duration> limit = {});
  // Whether wait() would return or throw at once.
  bool finished(const Transfer& transfer);

  // Drops unfinished transfers.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Envelope;
  struct Message;

  Receipt post(Transfer transfer);
  bool advance();
  bool push(int rank);
  bool pull(int rank);
  bool wanted(int source) const;
  std::shared_ptr<Message> open(int source, const Envelope& envelope);
  void match(Message& message, Receipt receive);
  void fill(Message& message, const std::byte* from, std::size_t bytes);
  void finish(Transfer& transfer);

  void work(Lock& lock, bool attended);
  void watch_peers();
  bool hopeless(const Transfer& transfer) const;
  void serve();

  Channel& channel_;
  std::mutex mutex_;
  std::vector<std::deque<Receipt>> sends_;          // by rank in the channel
  std::vector<std::shared_ptr<Message>> arriving_;  // likewise
  std::list<Receipt> receives_;                     // those without a message yet
  std::list<std::shared_ptr<Message>> early_;       // those without a receive yet
  std::size_t unfinished_ = 0;
  int waiters_ = 0;
  Clock::time_point watched_{};
  bool closing_ = false;
  std::condition_variable unattended_;
  std::thread background_;  // started when first needed
};

}  // namespace fusedcomm
