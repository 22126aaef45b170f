"""Whether tensors hold a NaN or an infinity."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fusedcomm.comm.memory import HOST, on_device


@torch.no_grad()
def all_finite(tensors: Iterable[Tensor]) -> Tensor:
    """One bool, which is on a device if any of the tensors is. The host does not wait for it."""
    dense = (t.coalesce().values() if t.is_sparse else t for t in tensors)
    real = (torch.view_as_real(t) if t.is_complex() else t for t in dense)
    here: list[Tensor] = []
    there: list[Tensor] = []
    for tensor in real:
        if tensor.is_floating_point() and tensor.numel():
            wide = tensor if tensor.itemsize > 1 else tensor.float()
            (there if on_device(tensor) else here).append(wide)
    # Each is the quickest in its place: a vector loop for each tensor, or one launch for all.
    finite = all(math.isfinite(extreme) for tensor in here for extreme in tensor.aminmax())
    if not there:
        return torch.tensor(finite, device=HOST)
    return nn.utils.get_total_norm(there, math.inf).isfinite() & finite


def not_finite(named: Iterable[tuple[str, Tensor]]) -> list[str]:
    """The names of those that are not. It waits for their devices."""
    pairs = list(named)
    if all_finite(tensor for _, tensor in pairs):
        return []
    return [name for name, tensor in pairs if not all_finite([tensor])]
