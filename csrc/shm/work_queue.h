#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "shm/channel.h"

namespace fusedcomm {

// Runs a channel's jobs one at a time, in the order of submission. Any thread may call it.
//
// A thread that waits for a job runs the queue itself, because ranks usually fill the cores and a
// hand-over would cost two context switches. A background thread runs what nobody waits for; it
// also holds the rank's lifeline. A job that throws fails the channel, and so every later job.
class WorkQueue {
 public:
  using Job = std::function<void()>;
  using Ticket = std::uint64_t;
  static constexpr std::size_t kMaxInFlight = 65536;

  // Throws unless one more operation may start.
  static void require_room(bool closing, std::size_t in_flight);

  explicit WorkQueue(Channel& channel);
  ~WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  // Never waits for a peer.
  Ticket submit(Job job);
  // Whenever these two return true or throw, the job no longer touches its memory.
  void run(Job job, InterruptCheck check);
  // With a limit the caller only watches, and gets false when it has passed.
  bool wait(Ticket ticket, InterruptCheck check, std::optional<Clock::duration> limit = {});
  // Whether wait() would return or throw at once.
  bool finished(Ticket ticket);

  // Drops unfinished jobs and tells the peers that this rank has left.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  Ticket enqueue(Job job);
  bool settled(Ticket ticket) const;
  bool runnable() const { return !running_ && !jobs_.empty() && !channel_.failed(); }
  bool attend(Lock& lock, Ticket ticket, InterruptCheck check,
              std::optional<Clock::duration> limit);
  void run_next(Lock& lock, InterruptCheck check);
  void serve();

  Channel& channel_;
  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable job_ended_;
  std::deque<Job> jobs_;
  Ticket submitted_ = 0;
  Ticket succeeded_ = 0;
  bool running_ = false;
  std::thread::id runner_;
  int waiters_ = 0;
  bool closing_ = false;
  std::once_flag joined_;
  std::thread background_;
};

}  // namespace fusedcomm
