#pragma once

#include <nanobind/nanobind.h>

namespace fusedcomm {

void bind_faults(nanobind::module_& module);
void bind_kernels(nanobind::module_& module);
void bind_update(nanobind::module_& module);
void bind_segment(nanobind::module_& module);
void bind_endpoint(nanobind::module_& module);
void bind_hosts(nanobind::module_& module);

}  // namespace fusedcomm
