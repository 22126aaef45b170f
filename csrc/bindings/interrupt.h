#pragma once

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace fusedcomm {

// Lets Ctrl-C end a wait. Other signals' handlers run when the call has returned, as they do under
// gloo: some make collective calls of their own, such as Lightning's for SLURM.
inline void check_for_ctrl_c() {
  if (syscall(SYS_gettid) != getpid()) return;  // Python signals only its main thread
  const nanobind::gil_scoped_acquire locked;
  if (PyOS_InterruptOccurred() == 0) return;
  PyErr_SetInterrupt();  // asking has cleared it
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

}  // namespace fusedcomm
