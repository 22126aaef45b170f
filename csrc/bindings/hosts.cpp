// What the Python code that joins hosts borrows from the core: its check that ranks make the same
// call, and its arithmetic.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/arguments.h"
#include "bindings/bindings.h"
#include "collectives/arguments.h"
#include "collectives/mismatch.h"

namespace nb = nanobind;

namespace fusedcomm {
namespace {

// A signature that owns its parts.
struct OwnedSignature {
  Collective collective;
  std::string label;
  std::optional<ReduceOp> op;
  std::optional<int> root;
  Streams streams;
  Streams sent;
  Streams received;

  Signature get() const { return {collective, label, op, root, streams, sent, received}; }
};

Collective to_collective(const std::string& text) {
  for (int code = 0; code <= static_cast<int>(Collective::kBarrier); ++code) {
    if (text == name(static_cast<Collective>(code))) return static_cast<Collective>(code);
  }
  throw std::invalid_argument("unknown collective " + text);
}

void bind_signature(nb::module_& module) {
  using List = const nb::list&;
  nb::class_<OwnedSignature>(module, "Signature")
      .def(
          "__init__",
          [](OwnedSignature* self, const std::string& collective, std::string label,
             std::optional<int> op, std::optional<int> root, List streams, List sent,
             List received) {
            new (self) OwnedSignature{to_collective(collective),
                                      std::move(label),
                                      op ? std::optional(to_op(*op)) : std::nullopt,
                                      root,
                                      to_streams(streams),
                                      to_streams(sent),
                                      to_streams(received)};
          },
          nb::arg("collective"), nb::arg("label"), nb::arg("op").none(), nb::arg("root").none(),
          nb::arg("streams"), nb::arg("sent"), nb::arg("received"))
      .def("hashes",
           [](const OwnedSignature& self, int rank) {
             return std::pair(self.get().fingerprint(), self.get().balance(rank));
           })
      .def("claims", [](const OwnedSignature& self, int rank, const std::vector<int>& job_ranks) {
        const std::string text = write_claims(self.get(), rank, job_ranks);
        return nb::bytes(text.data(), text.size());
      });
}

std::string explain(const std::string& call, const std::vector<nb::bytes>& claims,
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
  module.def("require_alike", [](const nb::list& outputs, const nb::list& inputs) {
    require_alike(to_stream(outputs), to_stream(inputs));
  });
}

}  // namespace fusedcomm
