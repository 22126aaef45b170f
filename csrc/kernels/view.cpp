#include "kernels/view.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace fusedcomm {
namespace {

struct Run {
  std::byte* first;
  std::ptrdiff_t stride;
  std::size_t count;
};

template <std::size_t Item>
void copy_items(std::byte* to, std::ptrdiff_t to_stride, const std::byte* from,
                std::ptrdiff_t from_stride, std::size_t count) {
  if (to_stride == Item && from_stride == Item) {
    std::memcpy(to, from, count * Item);
    return;
  }
  for (std::ptrdiff_t i = 0; std::cmp_less(i, count); ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, Item);
  }
}

auto item_copier(std::size_t item) {
  switch (item) {
    case 1: return copy_items<1>;
    case 2: return copy_items<2>;
    case 4: return copy_items<4>;
    case 8: return copy_items<8>;
    default: return copy_items<16>;
  }
}

bool row_major(std::span<const std::int64_t> shape, std::span<const std::int64_t> strides) {
  std::int64_t filled = 1;
  for (std::size_t i = strides.size(); i-- > 0; filled *= shape[i]) {
    if (shape[i] != 1 && strides[i] != filled) return false;
  }
  return true;
}

}  // namespace

View::View(std::byte* data, DType dtype, std::vector<std::int64_t> shape,
           std::span<const std::int64_t> strides)
    : data_(data), dtype_(dtype), shape_(std::move(shape)), bytes_(item_bytes(dtype)) {
  const auto item = static_cast<std::ptrdiff_t>(bytes_);
  for (const std::int64_t size : shape_) bytes_ *= static_cast<std::size_t>(size);
  if (bytes_ == 0) return;
  if (data == nullptr) throw std::invalid_argument(describe() + " has no memory of its own");
  if (row_major(shape_, strides)) return;
  for (std::size_t i = strides.size(); i-- > 0;) {
    const Axis axis{static_cast<std::size_t>(shape_.at(i)), strides[i] * item};
    if (axis.size == 1) continue;
    if (!axes_.empty() &&
        axes_.back().stride * static_cast<std::ptrdiff_t>(axes_.back().size) == axis.stride) {
      axes_.back().size *= axis.size;
    } else {
      axes_.push_back(axis);
    }
  }
}

bool View::expanded() const {
  return std::ranges::any_of(axes_, [](const Axis& axis) { return axis.stride == 0; });
}

std::string View::describe() const {
  std::string text = std::string(name(dtype_)) + "[";
  for (std::size_t i = 0; i < shape_.size(); ++i) {
    text += (i == 0 ? "" : ", ") + std::to_string(shape_[i]);
  }
  return text + "]";
}

// A run is a stretch of elements along the innermost axis.
template <class Copy>
void View::for_each_run(std::size_t offset, std::size_t bytes, Copy copy) const {
  const std::size_t item = item_bytes(dtype_);
  const std::size_t end = (offset + bytes) / item;
  for (std::size_t element = offset / item; element < end;) {
    std::byte* first = data_;
    std::size_t rest = element;
    for (const Axis& axis : axes_) {
      first += static_cast<std::ptrdiff_t>(rest % axis.size) * axis.stride;
      rest /= axis.size;
    }
    const std::size_t count = std::min(axes_[0].size - element % axes_[0].size, end - element);
    copy(Run{first, axes_[0].stride, count});
    element += count;
  }
}

void View::read(std::size_t offset, std::size_t bytes, std::byte* to) const {
  if (contiguous()) {
    std::memcpy(to, data_ + offset, bytes);
    return;
  }
  const std::size_t item = item_bytes(dtype_);
  for_each_run(offset, bytes, [&, copy = item_copier(item)](const Run& run) {
    copy(to, static_cast<std::ptrdiff_t>(item), run.first, run.stride, run.count);
    to += run.count * item;
  });
}

void View::write(std::size_t offset, std::size_t bytes, const std::byte* from) const {
  if (contiguous()) {
    if (data_ + offset != from) std::memcpy(data_ + offset, from, bytes);
    return;
  }
  const std::size_t item = item_bytes(dtype_);
  for_each_run(offset, bytes, [&, copy = item_copier(item)](const Run& run) {
    copy(run.first, run.stride, from, static_cast<std::ptrdiff_t>(item), run.count);
    from += run.count * item;
  });
}

}  // namespace fusedcomm
