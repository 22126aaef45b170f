// One empty round. Jobs run in order, so it also implies that all earlier work has ended.
#include <utility>

#include "collectives/collectives.h"

namespace fusedcomm {

Job barrier(const Context& context, std::string label) {
  return [&context, label = std::move(label)] {
    const Signature signature{.collective = Collective::kBarrier, .label = label};
    Call(context, signature).round();
  };
}

}  // namespace fusedcomm
