// Who moves a mailbox's bytes: the threads that wait, or else the background thread.
#include "collectives/mailbox.h"
#include "shm/error.h"

namespace fusedcomm {

// Moves some bytes, or else rests until there may be some. Whatever lets bytes move is
// announced, so no thread sleeps through the end of its transfer, even if another one does the
// work.
void Mailbox::work(Lock& lock, bool attended) {
  News& news = channel_.news(channel_.rank());
  const std::uint64_t seen = news.count();
  const std::size_t before = unfinished_;
  channel_.whereabouts().show_life();
  if (Clock::now() - watched_ >= kWatchInterval) watch_peers();
  const bool moved = advance() || unfinished_ != before;
  lock.unlock();
  const auto changed = [&] { return news.count() != seen || channel_.failed(); };
  if (!moved && !(attended && poll_briefly(changed, channel_.own_cores()))) {
    news.sleep_unless(changed, kWatchInterval);
  }
  lock.lock();
}

bool Mailbox::wait(const Transfer& transfer, InterruptCheck check,
                   std::optional<Clock::duration> limit) {
  const auto end = limit ? Clock::now() + *limit : Clock::time_point::max();
  Lock lock(mutex_);
  ++waiters_;
  const auto leave = [this] {
    if (--waiters_ == 0 && unfinished_ > 0) unattended_.notify_one();
  };
  Patience patience;
  for (auto checked = Clock::now(); !transfer.done && !channel_.failed() && Clock::now() < end;) {
    const auto before = transfer.progress;
    work(lock, true);
    if (transfer.done || transfer.progress != before) {
      patience = {};
    } else if (patience.waited() >= channel_.timeout()) {
      channel_.fail(channel_.explain_timeout(name(transfer.kind), transfer.awaited(),
                                             channel_.timeout().count()));
    }
    if (check == nullptr || Clock::now() - checked < kWatchInterval) continue;
    checked = Clock::now();
    lock.unlock();
    try {
      check();
    } catch (...) {
      // The caller is about to free the tensor, which nobody touches after a failure.
      lock.lock();
      channel_.fail(name(transfer.kind) + (" was interrupted on " + channel_.my_name()) + ".");
      leave();
      throw;
    }
    lock.lock();
  }
  leave();
  if (!transfer.done) channel_.throw_if_failed();
  return transfer.done;
}

bool Mailbox::finished(const Transfer& transfer) {
  const Lock lock(mutex_);
  return transfer.done || channel_.failed();
}

void Mailbox::serve() {
  Lock lock(mutex_);
  while (true) {
    unattended_.wait(lock, [this] {
      return closing_ || (unfinished_ > 0 && waiters_ == 0 && !channel_.failed());
    });
    if (closing_) return;
    work(lock, false);
  }
}

void Mailbox::close() {
  Lock lock(mutex_);
  closing_ = true;
  if (unfinished_ > 0) {
    channel_.fail(channel_.my_name() +
                  " closed the group or exited while a send or recv was unfinished.");
  }
  std::thread background = std::move(background_);
  lock.unlock();
  unattended_.notify_one();
  channel_.news(channel_.rank()).announce();
  if (background.joinable()) background.join();
}

}  // namespace fusedcomm
