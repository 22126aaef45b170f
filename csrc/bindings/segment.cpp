#include "shm/segment.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings/bindings.h"

namespace nb = nanobind;

namespace fusedcomm {
namespace {

// The buffer is this rank's part. A tensor made from it keeps the whole mapping alive.
int get_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  const Segment& segment = *nb::inst_ptr<Segment>(self);
  return PyBuffer_FillInfo(buffer, self, segment.part(segment.rank()),
                           static_cast<Py_ssize_t>(segment.part_bytes()), 0, flags);
}

}  // namespace

void bind_segment(nb::module_& module) {
  const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}}};
  nb::class_<Segment>(module, "Segment", nb::type_slots(slots.data()))
      .def_static("create", Segment::create)
      .def_static("within_process", Segment::within_process)
      .def(nb::new_([](int descriptor, int rank, int ranks, std::size_t part_bytes) {
        const nb::gil_scoped_release unlocked;
        return std::make_shared<Segment>(descriptor, rank, ranks, part_bytes);
      }));
}

}  // namespace fusedcomm
