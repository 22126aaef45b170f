// What the Python code that joins hosts borrows from the core: its check that ranks make the same
// call, and its arithmetic.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.h"
#include "bindings/call.h"
#include "collectives/mismatch.h"
#include "kernels/float_mode.h"

namespace nb = nanobind;

namespace fusedcomm {
namespace {

// A call whose arguments have passed the checks for a group that spans hosts.
struct Checked {
  Arguments arguments;
  int rank;
};

void check(Checked* self, const nb::tuple& call, int rank, int size, const Kernels& kernels) {
  std::optional<Arguments> arguments = read_call(call);
  if (!arguments) throw std::invalid_argument("a tensor is not in host memory");
  arguments->check(rank, size, kernels);
  new (self) Checked{std::move(*arguments), rank};
}

void bind_signature(nb::module_& module) {
  nb::class_<Checked>(module, "Signature")
      .def("__init__", check)
      .def("hashes",
           [](const Checked& self) {
             const Signature signature = self.arguments.signature();
             return std::pair(signature.fingerprint(), signature.balance(self.rank));
           })
      .def("claims", [](const Checked& self, const std::vector<int>& job_ranks) {
        const std::string text = write_claims(self.arguments.signature(), self.rank, job_ranks);
        return nb::bytes(text.data(), text.size());
      });
}

Fault explain(const std::string& call, const std::vector<nb::bytes>& claims,
              const std::vector<int>& job_ranks) {
  std::vector<std::string_view> texts;
  texts.reserve(claims.size());
  for (const nb::bytes& text : claims) texts.emplace_back(text.c_str(), text.size());
  return compare_claims(call, texts, job_ranks);
}

void fold(const Kernels& kernels, std::uintptr_t target, const std::vector<std::uintptr_t>& sources,
          std::size_t bytes, int dtype, int op) {
  const ReduceFn reduce = kernels.find_reduce(to_dtype(dtype), to_op(op));
  if (reduce == nullptr) throw std::invalid_argument("the op is not defined for the dtype");
  std::vector<const std::byte*> pointers;
  pointers.reserve(sources.size());
  for (const std::uintptr_t source : sources) pointers.push_back(to_pointer(source));
  std::byte* result = to_pointer(target);
  const nb::gil_scoped_release unlocked;
  const KeepDenormals keep_denormals;
  reduce({pointers.data(), static_cast<int>(pointers.size()), &result, 1, bytes});
}

}  // namespace

void bind_hosts(nb::module_& module) {
  bind_signature(module);
  module.def("compare_claims", explain);
  module.def("fold", fold);
}

}  // namespace fusedcomm
