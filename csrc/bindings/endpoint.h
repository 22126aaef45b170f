#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/interrupt.h"
#include "collectives/collectives.h"
#include "collectives/endpoint.h"

namespace fusedcomm {

using Ticket = WorkQueue::Ticket;
using Seconds = std::chrono::duration<double>;

// How many forks lie between the first process and this one. Unlike getpid, it is no system call.
inline std::atomic<unsigned> fork_depth;

// An endpoint that a forked child, such as a DataLoader worker, can neither use nor tear down: the
// child has none of its threads, and would speak for its parent in the shared memory.
class OwnedEndpoint {
 public:
  OwnedEndpoint(std::shared_ptr<Segment> segment, std::vector<int> job_ranks, double timeout,
                int cores, const Kernels& kernels)
      : endpoint_(std::make_unique<Endpoint>(
            std::move(segment), ChannelOptions{std::move(job_ranks), Seconds(timeout), cores},
            kernels)) {}
  ~OwnedEndpoint() {
    if (forked()) std::ignore = endpoint_.release();
  }
  OwnedEndpoint(const OwnedEndpoint&) = delete;
  OwnedEndpoint& operator=(const OwnedEndpoint&) = delete;

  Endpoint* operator->() const {
    if (forked()) throw CommError("A forked child cannot use its parent's group.");
    return endpoint_.get();
  }

  // Returns 0 when the job has already ended.
  Ticket start(Job job, bool blocking) const {
    WorkQueue& queue = endpoint_->queue;
    const nanobind::gil_scoped_release unlocked;
    if (!blocking) return queue.submit(std::move(job));
    queue.run(std::move(job), check_for_ctrl_c);
    return 0;
  }

  void close() const {
    if (forked()) return;
    const nanobind::gil_scoped_release unlocked;
    endpoint_->close();
  }

 private:
  bool forked() const { return fork_depth != owner_; }

  unsigned owner_ = fork_depth;
  std::unique_ptr<Endpoint> endpoint_;
};

}  // namespace fusedcomm
