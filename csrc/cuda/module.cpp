// fusedcomm._cuda. Addresses and streams arrive as integers, and dtypes and ops as _core's codes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "cuda/bucket.h"
#include "cuda/ipc.h"
#include "cuda/kernels.h"

namespace nb = nanobind;

namespace fusedcomm::cuda {
namespace {

using Address = std::uintptr_t;
using Where = std::pair<int, Address>;  // a device and a stream

template <class T = void>
T* at(Address address) {
  return std::bit_cast<T*>(address);
}

cudaStream_t to_stream(Address stream) { return std::bit_cast<cudaStream_t>(stream); }
Queue to_queue(Where where) { return {where.first, to_stream(where.second)}; }

template <class Enum>
Enum from_code(int code, int count) {
  if (code < 0 || code >= count) throw std::invalid_argument("unknown dtype or op code");
  return static_cast<Enum>(code);
}

DType to_dtype(int code) { return from_code<DType>(code, kDTypeCount); }

void convert_at(Where where, const std::vector<std::tuple<Address, Address, std::int64_t>>& listed,
                int target, int source, double scale, Address flags) {
  std::vector<Copy> copies;
  copies.reserve(listed.size());
  for (const auto& [to, from, count] : listed) copies.push_back({at(to), at(from), count});
  convert(to_queue(where), copies, to_dtype(target), to_dtype(source), scale,
          at<std::int32_t>(flags));
}

void make_bucket(Bucket* bucket, const nb::list& views, int gradient_dtype) {
  new (bucket) Bucket(views, to_dtype(gradient_dtype));
}

bool pack_at(const Bucket& bucket, Where where, const nb::list& gradients, double scale,
             Address flags) {
  return bucket.pack(to_queue(where), gradients, scale, at<std::int32_t>(flags));
}

bool unpack_at(const Bucket& bucket, Where where, const nb::list& gradients, double scale) {
  return bucket.unpack(to_queue(where), gradients, scale);
}

void reduce_at(Where where, Address target, const std::vector<Address>& listed, std::int64_t count,
               int dtype, int op) {
  std::vector<const void*> sources;
  sources.reserve(listed.size());
  for (const Address source : listed) sources.push_back(at(source));
  reduce(to_queue(where), at(target), sources, count, to_dtype(dtype),
         from_code<ReduceOp>(op, kReduceOpCount));
}

void make_level(Level* level, Address matrix, int dtype, std::int64_t columns, int inputs,
                int width, Address tiles, int tile_count, Address first_tiles, int tensors) {
  new (level) Level{at(matrix), to_dtype(dtype),        columns,    inputs,
                    width,      at<Level::Tile>(tiles), tile_count, at<std::int64_t>(first_tiles),
                    tensors};
}

void measure_at(const Level& level, Where where, Address scratch, Address sums) {
  adasum_measure(to_queue(where), level, at<double>(scratch), at<double>(sums));
}

void combine_at(const Level& level, Where where, Address sums, Address target, int dtype) {
  adasum_combine(to_queue(where), level, at<double>(sums), at(target), to_dtype(dtype));
}

void open_window(Window* window, int device, const nb::bytes& handle) {
  new (window) Window(device, std::string_view(handle.c_str(), handle.size()));
}

nb::bytes handle_of(const Window& window) {
  const std::string handle = window.handle();
  return nb::bytes(handle.data(), handle.size());
}

}  // namespace
}  // namespace fusedcomm::cuda

NB_MODULE(_cuda, module) {
  using namespace fusedcomm::cuda;
  // A launch blocks while the device's queue is full, and the watchdog must run meanwhile.
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def("convert", convert_at, unlocked);
  module.def("reduce", reduce_at, unlocked);
  nb::class_<Bucket>(module, "Bucket")
      .def("__init__", make_bucket)
      .def("pack", pack_at)
      .def("unpack", unpack_at);
  nb::class_<Level>(module, "Level")
      .def("__init__", make_level)
      .def("measure", measure_at, unlocked)
      .def("combine", combine_at, unlocked);
  nb::class_<Window>(module, "Window")
      .def(nb::init<int, std::size_t>())
      .def("__init__", open_window)
      .def("handle", handle_of)
      .def_prop_ro("address", [](const Window& w) { return std::bit_cast<Address>(w.memory()); })
      .def("close", &Window::close, unlocked);
}
