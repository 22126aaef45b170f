#include "shm/work_queue.h"

#include <algorithm>
#include <exception>
#include <future>
#include <utility>

#include "shm/error.h"
#include "shm/thread.h"

namespace fusedcomm {

WorkQueue::WorkQueue(Channel& channel) : channel_(channel) {
  std::promise<void> holding;
  std::future<void> started = holding.get_future();
  background_ = background_thread([this, holding = std::move(holding)]() mutable {
    // A rank on its own must work where nothing can be shared, robust mutexes included.
    const bool has_peers = channel_.size() > 1;
    try {
      if (has_peers) channel_.lifeline().hold();
    } catch (const CommError&) {
      holding.set_exception(std::current_exception());
      return;
    }
    holding.set_value();
    serve();
    if (has_peers) channel_.lifeline().release();
  });
  try {
    started.get();
  } catch (const CommError&) {
    background_.join();
    throw;
  }
}

WorkQueue::~WorkQueue() { close(); }

void WorkQueue::require_room(bool closing, std::size_t in_flight) {
  if (closing) throw CommError("This group has been closed.");
  if (in_flight >= kMaxInFlight) {
    throw std::invalid_argument("at most " + std::to_string(kMaxInFlight) +
                                " operations can be in flight; wait for some first");
  }
}

WorkQueue::Ticket WorkQueue::enqueue(Job job) {
  channel_.throw_if_failed();
  require_room(closing_, jobs_.size());
  jobs_.push_back(std::move(job));
  return ++submitted_;
}

WorkQueue::Ticket WorkQueue::submit(Job job) {
  Lock lock(mutex_);
  const Ticket ticket = enqueue(std::move(job));
  const bool wake = runnable();
  lock.unlock();
  if (wake) work_arrived_.notify_one();
  return ticket;
}

void WorkQueue::run(Job job, InterruptCheck check) {
  Lock lock(mutex_);
  attend(lock, enqueue(std::move(job)), check, {});
}

bool WorkQueue::wait(Ticket ticket, InterruptCheck check, std::optional<Clock::duration> limit) {
  Lock lock(mutex_);
  return attend(lock, std::min(ticket, submitted_), check, limit);
}

bool WorkQueue::finished(Ticket ticket) {
  const Lock lock(mutex_);
  return settled(ticket);
}

bool WorkQueue::settled(Ticket ticket) const {
  return ticket <= succeeded_ || (channel_.failed() && !running_);
}

bool WorkQueue::attend(Lock& lock, Ticket ticket, InterruptCheck check,
                       std::optional<Clock::duration> limit) {
  if (ticket <= succeeded_) return true;
  if (running_ && runner_ == std::this_thread::get_id()) {
    const std::string reason = "A signal handler on " + channel_.my_name() +
                               " waited for a collective in the middle of another one.";
    channel_.fail(reason);
    throw CommError(reason);
  }
  const auto end = limit ? Clock::now() + *limit : Clock::time_point::max();
  channel_.set_attended(++waiters_ > 0);
  std::exception_ptr interruption;
  while (!settled(ticket) && (!limit || interruption || Clock::now() < end)) {
    try {
      if (!limit && runnable()) {
        run_next(lock, check);
      } else if (job_ended_.wait_until(lock, std::min(end, Clock::now() + kWatchInterval)) ==
                     std::cv_status::timeout &&
                 check != nullptr) {
        lock.unlock();
        check();
        lock.lock();
      }
    } catch (...) {
      // The caller is about to free the tensors, so stay until the running job has seen this.
      if (!lock.owns_lock()) lock.lock();
      interruption = std::current_exception();
      channel_.fail(channel_.my_name() + " was interrupted.");
      check = nullptr;
    }
  }
  channel_.set_attended(--waiters_ > 0);
  if (runnable()) work_arrived_.notify_one();
  if (interruption) std::rethrow_exception(interruption);
  if (ticket <= succeeded_) return true;
  if (settled(ticket)) channel_.throw_if_failed();
  return false;
}

// Keeps a job's own failure in the channel. Only what `check` throws is passed on.
void WorkQueue::run_next(Lock& lock, InterruptCheck check) {
  const Job job = std::move(jobs_.front());
  jobs_.pop_front();
  running_ = true;
  runner_ = std::this_thread::get_id();
  lock.unlock();
  channel_.set_interrupt_check(check);
  bool success = false;
  std::exception_ptr foreign;
  try {
    job();
    success = true;
  } catch (const CommError& error) {
    channel_.fail(error.fault());
  } catch (const std::bad_alloc&) {
    channel_.fail(channel_.current_call() + " ran out of memory on " + channel_.my_name() + ".");
  } catch (...) {
    channel_.fail(channel_.current_call() + " was interrupted on " + channel_.my_name() + ".");
    foreign = std::current_exception();
  }
  lock.lock();
  running_ = false;
  if (success) ++succeeded_;
  job_ended_.notify_all();
  if (foreign && check != nullptr) std::rethrow_exception(foreign);
}

void WorkQueue::serve() {
  Lock lock(mutex_);
  while (true) {
    work_arrived_.wait(lock, [this] { return closing_ || runnable(); });
    if (closing_) return;
    run_next(lock, nullptr);
  }
}

void WorkQueue::close() {
  Lock lock(mutex_);
  closing_ = true;
  if (succeeded_ < submitted_) {
    channel_.fail(channel_.my_name() +
                  " closed the group or exited while a collective was unfinished.");
  }
  // A running job ends at its next round, now that the channel has failed.
  job_ended_.wait(lock, [this] { return !running_ || runner_ == std::this_thread::get_id(); });
  jobs_.clear();
  lock.unlock();
  work_arrived_.notify_one();
  std::call_once(joined_, [this] { background_.join(); });
}

}  // namespace fusedcomm
