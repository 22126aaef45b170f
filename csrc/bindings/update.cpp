#include "kernels/update.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <tuple>

#include "bindings/arguments.h"
#include "bindings/bindings.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace fusedcomm {
namespace {

using Addresses = std::vector<std::uintptr_t>;
using StretchFields = std::tuple<int, std::size_t, Addresses, Addresses>;
using UpdateFields = std::tuple<StretchFields, Rule, std::uintptr_t, Addresses>;

Stretch to_stretch(const StretchFields& fields) {
  const auto& [dtype, count, sources, targets] = fields;
  Stretch stretch{to_dtype(dtype), count, {}, {}};
  for (const std::uintptr_t source : sources) stretch.sources.push_back(to_pointer(source));
  for (const std::uintptr_t target : targets) stretch.targets.push_back(to_pointer(target));
  return stretch;
}

void update_shards(const Kernels& kernels, const std::vector<UpdateFields>& given, int threads) {
  std::vector<Update> updates;
  updates.reserve(given.size());
  for (const auto& [stretch, rule, weights, moments] : given) {
    Update update{to_stretch(stretch), rule, to_pointer(weights), {}};
    for (std::size_t i = 0; i < moments.size(); ++i) update.moments.at(i) = to_pointer(moments[i]);
    updates.push_back(std::move(update));
  }
  const nb::gil_scoped_release unlocked;
  run_updates(kernels, updates, threads);
}

double fold_shards(const Kernels& kernels, const std::vector<StretchFields>& given, int op,
                   bool measure, int threads) {
  std::vector<Stretch> stretches;
  stretches.reserve(given.size());
  for (const StretchFields& fields : given) stretches.push_back(to_stretch(fields));
  const nb::gil_scoped_release unlocked;
  return run_folds(kernels, stretches, to_op(op), measure, threads);
}

void add_pairs_of(const Kernels& kernels, const StretchFields& fields,
                  const std::vector<std::pair<std::size_t, std::size_t>>& pairs, double scale,
                  int threads) {
  const Stretch stretch = to_stretch(fields);
  std::vector<std::byte*> terms;
  for (const std::uintptr_t term : std::get<2>(fields)) terms.push_back(to_pointer(term));
  const nb::gil_scoped_release unlocked;
  add_pairs(kernels, stretch.dtype, stretch.count, terms, pairs, stretch.targets, scale, threads);
}

bool lie_alike(nb::handle first, const nb::tuple& others) {
  const std::optional<Tensor> model = read_tensor(first);
  if (!model) return false;
  for (const nb::handle given : others) {  // NOLINT(readability-use-anyofallof): not a std::range
    const std::optional<Tensor> other = read_tensor(given);
    if (!other || other->dtype != model->dtype ||
        !other->lies_like(model->device, model->shape, model->strides)) {
      return false;
    }
  }
  return true;
}

}  // namespace

void bind_update(nb::module_& module) {
  nb::class_<Rule>(module, "Rule")
      .def(nb::init<double, double, double, double, double, double, bool, bool, double, double,
                    double>(),
           "gradient_scale"_a, "penalty"_a, "shrink"_a, "step_size"_a, "keep"_a, "take"_a,
           "nesterov"_a = false, "adam"_a = false, "keep_square"_a = 0, "root_scale"_a = 0,
           "epsilon"_a = 0);
  module.def("update_shards", update_shards);
  module.def("fold_shards", fold_shards);
  module.def("add_pairs", add_pairs_of);
  module.def("lie_alike", lie_alike);
}

}  // namespace fusedcomm
