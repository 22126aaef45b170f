#include <nanobind/nanobind.h>

#include "bindings/arguments.h"
#include "bindings/bindings.h"

namespace nb = nanobind;

NB_MODULE(_core, module) {
  using namespace fusedcomm;
  // Daemon threads and forked children may still hold our objects when Python ends.
  nb::set_leak_warnings(false);

  module.def("addressable",
             [](nb::handle tensor) { return view_if_addressable(tensor).has_value(); });
  bind_faults(module);
  bind_kernels(module);
  bind_update(module);
  bind_segment(module);
  bind_endpoint(module);
  bind_hosts(module);
}
