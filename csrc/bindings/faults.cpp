// Fault, and CommError as the Python exception that carries one.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "bindings/bindings.h"
#include "shm/error.h"

namespace nb = nanobind;

namespace fusedcomm {
namespace {

// A peer's text may have been cut in the middle of a character.
nb::object to_str(const std::string& text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

// CommError(fault), or CommError(text) as for any other exception.
void init_error(nb::handle self, const nb::args& given) {
  if (given.size() == 1 && nb::isinstance<Fault>(given[0])) {
    self.attr("fault") = given[0];
    self.attr("args") = nb::make_tuple(to_str(nb::cast<const Fault&>(given[0]).message));
    return;
  }
  self.attr("args") = given;
  const auto text = nb::cast<nb::bytes>(nb::str(self).attr("encode")("utf-8", "replace"));
  self.attr("fault") = Fault::aborted({}, {text.c_str(), text.size()});
}

void translate(const std::exception_ptr& thrown, void* error_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CommError& error) {
    PyErr_SetObject(static_cast<PyObject*>(error_type), nb::cast(error.fault()).ptr());
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

void bind_fault(nb::module_& module) {
  nb::class_<Sighting>(module, "Sighting")
      .def(nb::init<std::vector<int>, std::string, bool, bool>());
  nb::class_<Fault>(module, "Fault")
      .def_prop_ro("kind", [](const Fault& self) { return name(self.kind); })
      .def_ro("ranks", &Fault::ranks)
      .def_prop_ro("call", [](const Fault& self) { return to_str(self.call); })
      .def("__str__", [](const Fault& self) { return to_str(self.message); })
      .def(
          "__repr__",
          [](nb::handle self) {
            return nb::str("Fault(kind={0.kind!r}, ranks={0.ranks}, call={0.call!r})").format(self);
          })
      .def("reworded",
           [](Fault self, std::string message) {
             self.message = std::move(message);
             return self;
           })
      .def_static("aborted", Fault::aborted)
      .def_static("died", Fault::died)
      .def_static("left", Fault::left)
      .def_static("disconnected", Fault::disconnected)
      .def_static("timed_out", Fault::timed_out)
      .def_static("never_joined", Fault::never_joined)
      .def_static("never_submitted", Fault::never_submitted)
      .def_static("out_of_turn", Fault::out_of_turn)
      .def("encode", [](const Fault& self) { return to_str(self.encode()); })
      .def_static("decode", Fault::decode)
      .def("__getstate__", [](const Fault& self) { return to_str(self.encode()); })
      .def("__setstate__",
           [](Fault* self, std::string_view text) { new (self) Fault(Fault::decode(text)); });
}

}  // namespace

void bind_faults(nb::module_& module) {
  bind_fault(module);
  module.def("name_ranks", name_ranks);
  const nb::handle type = PyErr_NewExceptionWithDoc(
      "fusedcomm.CommError",
      "Ranks disagreed on a call, or one of them died or never came. `fault` says which.",
      PyExc_RuntimeError, nullptr);
  type.attr("__init__") = nb::cpp_function(init_error, nb::is_method());
  module.attr("CommError") = type;
  nb::register_exception_translator(translate, type.ptr());
}

}  // namespace fusedcomm
