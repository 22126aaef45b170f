// Built once per instruction set. Everything under vector/ has internal linkage and calls no inline
// function of the standard library: the linker keeps one copy of those, and it could be the one
// that holds instructions which the processor lacks.
#include "kernels/kernels.h"
#include "kernels/vector/convert.h"
#include "kernels/vector/reduce.h"
#include "kernels/vector/update.h"
#include "kernels/vector/wide.h"

namespace fusedcomm {

extern const Kernels FUSEDCOMM_KERNELS;
const Kernels FUSEDCOMM_KERNELS{
    FUSEDCOMM_KERNELS_NAME, find_reduce, find_convert, find_dots, find_weigh, find_update};

}  // namespace fusedcomm
