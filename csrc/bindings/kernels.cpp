#include "kernels/kernels.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <optional>

#include "bindings/arguments.h"
#include "bindings/bindings.h"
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
                            double scale) {
  const ConvertFn run = kernels.find_convert(to_dtype(target_dtype), to_dtype(source_dtype));
  if (run == nullptr) return std::nullopt;
  const nb::gil_scoped_release unlocked;
  const KeepDenormals keep_denormals;
  return run(to_pointer(target), to_pointer(source), count, scale);
}

}  // namespace

void bind_kernels(nb::module_& module) {
  module.attr("DTYPES") = codes<DType>(kDTypeCount);
  module.attr("OPS") = codes<ReduceOp>(kReduceOpCount);
  nb::class_<Kernels>(module, "Kernels").def_ro("name", &Kernels::name).def("convert", convert);
  module.def("supported_kernels", supported_kernels, nb::rv_policy::reference);
  module.def("select_kernels", select_kernels, nb::rv_policy::reference);
}

}  // namespace fusedcomm
