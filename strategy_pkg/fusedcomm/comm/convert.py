"""Copy, cast, scale and check for overflow, in one pass over memory."""

import torch
from torch import Tensor

from fusedcomm._core import addressable
from fusedcomm.comm.native import DTYPE_CODES, kernels


def convert(target: Tensor, source: Tensor, scale: float = 1.0, past_cache: bool = False) -> bool:
    """Sets `target`, whose elements fill one block of memory, to `source * scale`.

    Returns False if a result is known not to be finite. Off the CPU that is never known, since
    finding out would stall the device. `past_cache` suits a target too large to stay there.
    """
    if addressable(source) and addressable(target) and _same_order(target, source):
        finite = kernels().convert(
            target.data_ptr(),
            DTYPE_CODES[target.dtype],
            source.data_ptr(),
            DTYPE_CODES[source.dtype],
            source.numel(),
            scale,
            past_cache,
        )
        if finite is not None:
            return finite
    convert_with_torch(target, source, scale)
    return not target.is_cpu or bool(target.isfinite().all())


@torch.no_grad()
def convert_with_torch(target: Tensor, source: Tensor, scale: float) -> None:
    if scale != 1:
        source = source.to(torch.promote_types(source.dtype, target.dtype)) * scale
    target.copy_(source)


def _same_order(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (
        a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())
    )
