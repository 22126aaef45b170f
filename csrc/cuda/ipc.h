#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "cuda/runtime.h"

namespace fusedcomm::cuda {

// Device memory that one process writes and others read.
//
// There is no destructor. CUDA leaves it undefined to free what another process still has open, and
// a rank leaves without waiting for its peers, so an owner keeps its window until it exits.
class Window {
 public:
  Window(int device, std::size_t bytes);
  // Opens the window that another process has described with `handle`.
  Window(int device, std::string_view handle);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  std::string handle() const;
  void* memory() const { return memory_; }
  // For an opened window, once no enqueued work reads it.
  void close();

 private:
  void select() const { Queue{device_, nullptr}.select(); }

  int device_;
  bool opened_;
  void* memory_ = nullptr;
};

}  // namespace fusedcomm::cuda
