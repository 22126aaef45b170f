#include "cuda/ipc.h"

#include <cstring>
#include <utility>

namespace fusedcomm::cuda {
namespace {

struct Handles {
  cudaIpcMemHandle_t memory;
  std::array<cudaIpcEventHandle_t, Window::kSlots> events;
};

}  // namespace

Window::Window(int device, std::size_t bytes) : device_(device), opened_(false) {
  select();
  for (cudaEvent_t& event : events_) {
    check(cudaEventCreateWithFlags(&event, cudaEventInterprocess | cudaEventDisableTiming),
          "create an IPC event");
  }
  check(cudaMalloc(&memory_, bytes), "allocate a staging buffer");
}

Window::Window(int device, std::string_view handles) : device_(device), opened_(true) {
  Handles given{};
  if (handles.size() != sizeof(given)) throw std::runtime_error("these are not IPC handles");
  std::memcpy(&given, handles.data(), sizeof(given));
  select();
  for (std::size_t slot = 0; slot < kSlots; ++slot) {
    check(cudaIpcOpenEventHandle(&events_[slot], given.events[slot]), "open a peer's event");
  }
  check(cudaIpcOpenMemHandle(&memory_, given.memory, cudaIpcMemLazyEnablePeerAccess),
        "open a peer's staging buffer");
}

std::string Window::handles() const {
  select();
  Handles made{};
  check(cudaIpcGetMemHandle(&made.memory, memory_), "export a staging buffer");
  for (std::size_t slot = 0; slot < kSlots; ++slot) {
    check(cudaIpcGetEventHandle(&made.events[slot], events_[slot]), "export an event");
  }
  return {reinterpret_cast<const char*>(&made), sizeof(made)};
}

void Window::record(std::size_t slot, cudaStream_t stream) const {
  select();
  check(cudaEventRecord(events_.at(slot), stream), "record an IPC event");
}

void Window::await(std::size_t slot, cudaStream_t stream) const {
  select();
  check(cudaStreamWaitEvent(stream, events_.at(slot), 0), "wait for a peer's event");
}

void Window::close() {
  if (!opened_ || memory_ == nullptr) return;
  select();
  check(cudaIpcCloseMemHandle(std::exchange(memory_, nullptr)), "close a peer's staging buffer");
  for (cudaEvent_t& event : events_) {
    check(cudaEventDestroy(std::exchange(event, nullptr)), "close a peer's event");
  }
}

}  // namespace fusedcomm::cuda
