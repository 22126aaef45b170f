#pragma once

#include <memory>
#include <utility>

#include "collectives/call.h"
#include "shm/work_queue.h"

namespace fusedcomm {

// One rank's end of a channel, with all that its collectives need.
struct Endpoint {
  Endpoint(std::shared_ptr<Segment> segment, ChannelOptions options, const Kernels& kernels)
      : channel(std::move(segment), std::move(options)),
        context{channel, regions, kernels},
        queue(channel) {}

  Channel channel;
  Regions regions;
  Context context;
  WorkQueue queue;  // last, so that its jobs have ended before the rest goes
};

}  // namespace fusedcomm
