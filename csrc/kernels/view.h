#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/types.h"

namespace fusedcomm {

// A tensor's memory, borrowed. Offsets count bytes in row-major order, whatever the strides are.
class View {
 public:
  // Strides count elements. None means contiguous.
  View(std::byte* data, DType dtype, std::vector<std::int64_t> shape,
       std::span<const std::int64_t> strides = {});

  std::byte* data() const { return data_; }
  DType dtype() const { return dtype_; }
  const std::vector<std::int64_t>& shape() const { return shape_; }
  std::size_t bytes() const { return bytes_; }
  bool contiguous() const { return axes_.empty(); }
  // Whether several elements are one place in memory, as after expand().
  bool expanded() const;
  // "float32[17, 13]"
  std::string describe() const;

  // Both take whole elements.
  void read(std::size_t offset, std::size_t bytes, std::byte* to) const;
  void write(std::size_t offset, std::size_t bytes, const std::byte* from) const;

 private:
  struct Axis {
    std::size_t size;
    std::ptrdiff_t stride;  // in bytes
  };

  template <class Copy>
  void for_each_run(std::size_t offset, std::size_t bytes, Copy copy) const;

  std::byte* data_;
  DType dtype_;
  std::vector<std::int64_t> shape_;
  std::size_t bytes_;
  std::vector<Axis> axes_;  // innermost first, with adjacent axes merged where strides allow
};

}  // namespace fusedcomm
