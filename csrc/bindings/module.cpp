#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <system_error>

#include "bindings/arguments.h"
#include "bindings/bindings.h"
#include "shm/error.h"

namespace nb = nanobind;

NB_MODULE(_core, module) {
  using namespace fusedcomm;
  // Daemon threads and forked children may still hold our objects when Python ends.
  nb::set_leak_warnings(false);

  PyObject* type = PyErr_NewExceptionWithDoc(
      "fusedcomm.CommError", "Ranks disagreed on a call, or one of them died or never came.",
      PyExc_RuntimeError, nullptr);
  module.attr("CommError") = nb::handle(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const CommError& error) {
          // A peer's message may have been cut in the middle of a character.
          const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
          const auto text = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "replace"));
          PyErr_SetObject(static_cast<PyObject*>(python_type), text.ptr());
        } catch (const std::system_error& error) {
          PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
        }
      },
      type);
  module.def("addressable",
             [](nb::handle tensor) { return view_if_addressable(tensor).has_value(); });
  module.def("name_ranks", name_ranks);
  module.def("describe_death", describe_death);
  module.def("describe_exit", describe_exit);
  module.def("describe_absence", describe_absence);

  bind_kernels(module);
  bind_segment(module);
  bind_endpoint(module);
  bind_hosts(module);
}
