#include "cuda/ipc.h"

#include <cstring>
#include <utility>

namespace fusedcomm::cuda {

Window::Window(int device, std::size_t bytes) : device_(device), opened_(false) {
  select();
  check(cudaMalloc(&memory_, bytes), "allocate a staging buffer");
}

Window::Window(int device, std::string_view handle) : device_(device), opened_(true) {
  cudaIpcMemHandle_t given{};
  if (handle.size() != sizeof(given)) throw std::runtime_error("this is not an IPC handle");
  std::memcpy(&given, handle.data(), sizeof(given));
  select();
  check(cudaIpcOpenMemHandle(&memory_, given, cudaIpcMemLazyEnablePeerAccess),
        "open a peer's staging buffer");
}

std::string Window::handle() const {
  select();
  cudaIpcMemHandle_t made{};
  check(cudaIpcGetMemHandle(&made, memory_), "export a staging buffer");
  return {reinterpret_cast<const char*>(&made), sizeof(made)};
}

void Window::close() {
  if (!opened_ || memory_ == nullptr) return;
  select();
  check(cudaIpcCloseMemHandle(std::exchange(memory_, nullptr)), "close a peer's staging buffer");
}

}  // namespace fusedcomm::cuda
