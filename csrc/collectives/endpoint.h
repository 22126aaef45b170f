#pragma once

#include <memory>
#include <utility>

#include "collectives/call.h"
#include "collectives/mailbox.h"
#include "shm/work_queue.h"

namespace fusedcomm {

// One rank's end of a channel, with all that its collectives need.
struct Endpoint {
  Endpoint(std::shared_ptr<Segment> segment, ChannelOptions options, const Kernels& kernels)
      : channel(std::move(segment), std::move(options)),
        context{channel, regions, kernels},
        queue(channel),
        mailbox(channel) {}

  // The mailbox goes first, so that peers hear of an unfinished send and not of an orderly exit.
  void close() {
    mailbox.close();
    queue.close();
  }

  Channel channel;
  Regions regions;
  Context context;
  // Last, so that their threads have ended before the rest goes.
  WorkQueue queue;
  Mailbox mailbox;
};

}  // namespace fusedcomm
