// What the Python code that joins hosts borrows from the core: its check that ranks make the same
// call, and its arithmetic.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.h"
#include "bindings/call.h"
#include "bindings/endpoint.h"
#include "collectives/agreement.h"
#include "collectives/mismatch.h"
#include "kernels/float_mode.h"

namespace nb = nanobind;

namespace fusedcomm {
namespace {

void make_agreement(Agreement* self, const nb::tuple& call, int rank, int size, int hosts,
                    const Kernels& kernels) {
  std::optional<Arguments> arguments = read_call(call);
  if (!arguments) throw std::invalid_argument("a tensor is not in host memory");
  new (self) Agreement(std::move(*arguments), rank, size, hosts, kernels);
}

// Runs a round in its turn among the endpoint's jobs.
template <auto Round>
auto run_round(const Agreement& self, const OwnedEndpoint& host, nb::bytearray memory,
               std::size_t offset) {
  const Context& context = host->context;
  const auto bytes = std::span(static_cast<std::byte*>(memory.data()), memory.size());
  decltype((self.*Round)(context, bytes)) result{};
  host.start([&] { result = (self.*Round)(context, bytes.subspan(offset)); }, true);
  return result;
}

void bind_agreement(nb::module_& module) {
  nb::class_<Agreement>(module, "Agreement")
      .def_static("frame_bytes", Agreement::frame_bytes)
      .def("__init__", make_agreement)
      .def_prop_ro("carries_data", &Agreement::carries_data)
      .def("gather", run_round<&Agreement::gather>)
      .def("conclude", run_round<&Agreement::conclude>)
      .def("claims", [](const Agreement& self, const std::vector<int>& job_ranks) {
        const std::string text = write_claims(self.arguments().signature(), self.rank(), job_ranks);
        return nb::bytes(text.data(), text.size());
      });
}

Fault explain(const std::string& call, const std::vector<nb::bytes>& claims,
              const std::vector<int>& job_ranks, const std::string& cure) {
  std::vector<std::string_view> texts;
  texts.reserve(claims.size());
  for (const nb::bytes& text : claims) texts.emplace_back(text.c_str(), text.size());
  return compare_claims(call, texts, job_ranks, cure);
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
  bind_agreement(module);
  module.def("compare_claims", explain, nb::arg("call"), nb::arg("claims"), nb::arg("job_ranks"),
             nb::arg("cure") = kMakeTheSameCall);
  module.def("fold", fold);
}

}  // namespace fusedcomm
