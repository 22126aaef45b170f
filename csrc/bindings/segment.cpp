#include "shm/segment.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "bindings/bindings.h"

namespace nb = nanobind;

namespace fusedcomm {
namespace {

// A tensor made from this view keeps the whole mapping alive. Segment has no buffer protocol of its
// own, since the stable ABI of Python 3.10 has none.
auto own_part(nb::pointer_and_handle<Segment> segment) {
  return nb::ndarray<nb::memview, std::uint8_t>(segment.p->part(segment.p->rank()),
                                                {segment.p->part_bytes()}, segment.h);
}

}  // namespace

void bind_segment(nb::module_& module) {
  nb::class_<Segment>(module, "Segment")
      .def("own_part", own_part)
      .def_static("create", Segment::create)
      .def_static("within_process", Segment::within_process)
      .def(nb::new_([](int descriptor, int rank, int ranks, std::size_t part_bytes) {
        const nb::gil_scoped_release unlocked;
        return std::make_shared<Segment>(descriptor, rank, ranks, part_bytes);
      }));
}

}  // namespace fusedcomm
