"""Which tensors hold a NaN or an infinity."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedcomm.comm.memory import HOST, on_device

_KINDS = torch.float16, torch.bfloat16, torch.float32, torch.float64


@torch.no_grad()
def all_finite(values: Iterable[Any]) -> Tensor:
    """One bool, which is on a device if any of the tensors is. The host does not wait for it."""
    tensors = [tensor for value in values if (tensor := _numbers(value)) is not None]
    # A sum takes one pass and no memory. Only one that is not finite needs a closer look.
    finite = all(math.isfinite(t.sum()) or t.isfinite().all() for t in tensors if not on_device(t))
    if there := [tensor for tensor in tensors if on_device(tensor)]:
        return nn.utils.get_total_norm(there, math.inf).isfinite() & finite
    return torch.tensor(finite, device=HOST)


def not_finite(values: Mapping[str, Any]) -> list[str]:
    """It waits for their devices."""
    if all_finite(values.values()):
        return []
    return [name for name, value in values.items() if not all_finite([value])]


def _numbers(value: Any) -> Tensor | None:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_meta:
        return None
    dense = value.coalesce().values() if value.is_sparse else value
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return real if real.dtype in _KINDS and real.layout is torch.strided and real.numel() else None
