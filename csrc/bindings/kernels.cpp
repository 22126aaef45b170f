#include "kernels/kernels.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <optional>

#include "bindings/arguments.h"
#include "bindings/bindings.h"
#include "kernels/adasum.h"
#include "kernels/float_mode.h"

namespace nb = nanobind;

namespace fusedcomm {
namespace {

template <class Enum>
nb::dict codes(int count) {
  nb::dict by_name;
  for (int code = 0; code < count; ++code) by_name[name(static_cast<Enum>(code))] = code;
  return by_name;
}

std::optional<bool> convert(const Kernels& kernels, std::uintptr_t target, int target_dtype,
                            std::uintptr_t source, int source_dtype, std::size_t count,
                            double scale, bool past_cache) {
  const ConvertFn run = kernels.find_convert(to_dtype(target_dtype), to_dtype(source_dtype));
  if (run == nullptr) return std::nullopt;
  const nb::gil_scoped_release unlocked;
  const KeepDenormals keep_denormals;
  return run(to_pointer(target), to_pointer(source), count, scale, past_cache);
}

void adasum_of_rows(const Kernels& kernels, const nb::list& matrices, int inputs,
                    const nb::callable& allgather) {
  const Stream stream = to_stream(matrices);
  Adasum adasum(kernels, stream.views(), inputs);
  std::vector<Rows> all;
  for (const View& view : stream.views()) {
    if (!view.contiguous() || view.shape().empty() || view.shape()[0] != inputs) {
      throw std::invalid_argument(view.describe() + " is not one contiguous row for each input");
    }
    const std::size_t bytes = view.bytes() / static_cast<std::size_t>(inputs);
    all.push_back({all.size(), view.data(), bytes, bytes});
  }
  const auto total = [&](std::span<Sum> sums) {
    const nb::gil_scoped_acquire locked;
    const nb::object parts = allgather(nb::bytes(sums.data(), sums.size_bytes()));
    std::ranges::fill(sums, 0);
    for (const nb::handle part : parts) {
      const auto bytes = nb::cast<nb::bytes>(part);
      if (bytes.size() != sums.size_bytes()) throw std::invalid_argument("unequal partial sums");
      add_sums(sums, static_cast<const std::byte*>(bytes.data()));
    }
  };
  const nb::gil_scoped_release unlocked;
  const KeepDenormals keep_denormals;
  for (const Rows& rows : all) adasum.measure(rows);
  adasum.solve(all, total);
  for (const Rows& rows : all) adasum.combine(rows, {&rows.first, 1});
}

}  // namespace

void bind_kernels(nb::module_& module) {
  module.attr("DTYPES") = codes<DType>(kDTypeCount);
  module.attr("OPS") = codes<ReduceOp>(kReduceOpCount);
  nb::class_<Kernels>(module, "Kernels")
      .def_ro("name", &Kernels::name)
      .def("convert", convert)
      .def("adasum", adasum_of_rows);
  module.def("supported_kernels", supported_kernels, nb::rv_policy::reference);
  module.def("select_kernels", select_kernels, nb::rv_policy::reference);
}

}  // namespace fusedcomm
