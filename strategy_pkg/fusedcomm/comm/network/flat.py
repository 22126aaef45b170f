"""Lists of tensors as the wire takes them, and the arithmetic between hosts."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fusedcomm import _core
from fusedcomm.comm.call import Op, Tensors
from fusedcomm.comm.native import DTYPE_CODES, kernels

_HALVES = (torch.float16, torch.bfloat16, torch.complex32)


def dtypes_of(tensors: Iterable[Tensor]) -> list[torch.dtype]:
    return list(dict.fromkeys(tensor.dtype for tensor in tensors))


def of_dtype(tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.dtype == dtype]


def count(tensors: Tensors) -> int:
    return sum(tensor.numel() for tensor in tensors)


def shaped_like(flat: Tensor, tensors: Tensors) -> list[Tensor]:
    if len(tensors) == 1:
        return [flat.view(tensors[0].shape)]
    parts = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


class Flat:
    """Tensors of one dtype as one flat tensor, which is their own memory where that will do."""

    def __init__(self, tensors: Tensors, dtype: torch.dtype, flat: Tensor | None = None) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        if flat is None and len(tensors) == 1 and tensors[0].is_contiguous():
            self.tensor = tensors[0].view(-1)
            return
        self.tensor = (
            torch.empty(count(tensors), dtype=dtype, device="cpu") if flat is None else flat
        )
        self._pairs += zip(tensors, shaped_like(self.tensor, tensors), strict=True)

    def pack(self) -> Tensor:
        for tensor, part in self._pairs:
            part.copy_(tensor)
        return self.tensor

    def unpack(self) -> None:
        for tensor, part in self._pairs:
            tensor.copy_(part)


def flats(tensors: Tensors) -> list[Flat]:
    return [Flat(of_dtype(tensors, dtype), dtype) for dtype in dtypes_of(tensors)]


class Arithmetic:
    """An op on one dtype in two steps: within each host, and then over the hosts' partial results.

    Only an average differs between the steps. Hosts sum, integers in int64, and the total is
    divided. A sum of halves might overflow, so for those the hosts average, and their results are
    weighted in float32.
    """

    def __init__(self, op: Op, dtype: torch.dtype, host_sizes: Sequence[int]) -> None:
        self._average = op == "average" and dtype != torch.bool
        self._integer = not (dtype.is_floating_point or dtype.is_complex)
        self._host_sizes = host_sizes
        self.partial_dtype = torch.int64 if self._average and self._integer else dtype
        self.host_op: Op = "sum" if op == "average" and dtype not in _HALVES else op

    def fold(self, partials: Tensors, result: Tensor) -> None:
        """All are flat and of the partial dtype. The result may be one of the partials."""
        ranks = sum(self._host_sizes)
        if self.host_op == "average":
            weights = [size / ranks for size in self._host_sizes]
            terms = (_real(p).float().mul_(w) for p, w in zip(partials, weights, strict=True))
            _real(result).copy_(sum(terms, next(terms)))
            return
        fold(partials, result, self.host_op)
        if self._average:
            _real(result).div_(ranks, rounding_mode="trunc" if self._integer else None)


def fold(parts: Tensors, result: Tensor, op: Op) -> None:
    """With the core's arithmetic. All are flat, of one dtype and one length."""
    sources = [part.data_ptr() for part in parts]
    codes = DTYPE_CODES[result.dtype], _core.OPS[op]
    _core.fold(kernels(), result.data_ptr(), sources, result.nbytes, *codes)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
