#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "cuda/runtime.h"

namespace fusedcomm::cuda {

// Device memory that one process writes and others read, with an event for each of its two slots.
//
// There is no destructor. CUDA leaves it undefined to free what another process still has open, and
// a rank leaves without waiting for its peers, so an owner keeps its window until it exits.
class Window {
 public:
  static constexpr std::size_t kSlots = 2;

  Window(int device, std::size_t bytes);
  // Opens the window that another process has described with `handles`.
  Window(int device, std::string_view handles);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  std::string handles() const;
  void* memory() const { return memory_; }
  void record(std::size_t slot, cudaStream_t stream) const;
  // Makes the stream wait for the latest record that had been made when this is called.
  void await(std::size_t slot, cudaStream_t stream) const;
  // For an opened window, once no enqueued work reads it.
  void close();

 private:
  void select() const { Queue{device_, nullptr}.select(); }

  int device_;
  bool opened_;
  void* memory_ = nullptr;
  std::array<cudaEvent_t, kSlots> events_{};
};

}  // namespace fusedcomm::cuda
