"""Tensors as the native core takes them: an address, a dtype code, a shape and strides."""

import os
from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor

from fusedcomm import _core

View = tuple[int, int, tuple[int, ...], tuple[int, ...]]

DTYPE_CODES = {getattr(torch, name): c for name, c in _core.DTYPES.items() if name != "opaque8"}
DTYPE_CODES |= {
    dtype: _core.DTYPES["opaque8"]
    for name, dtype in vars(torch).items()
    if name.startswith(("float8_", "float4_"))
}


@cache
def kernels() -> _core.Kernels:
    return _core.select_kernels(os.environ.get("FUSEDCOMM_KERNELS", "").strip().lower())


def addressable(tensor: Tensor) -> bool:
    """Whether the tensor's values are just the bytes at its address in host memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.dtype in DTYPE_CODES
        and not (tensor.is_conj() or tensor.is_neg())
    )


def view_of(tensor: Tensor) -> View | None:
    """None unless the tensor is addressable."""
    if not addressable(tensor):
        return None
    strides = () if tensor.is_contiguous() else tensor.stride()
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], tensor.shape, strides


def describe(tensors: Sequence[Tensor]) -> list[View]:
    """For tensors that are addressable, and that something else keeps alive."""
    return cast(list[View], [*map(view_of, tensors)])


class Borrowed(list[Tensor]):
    """The tensors of one call, kept alive while the core holds their addresses.

    One that is not addressable, such as a CUDA tensor, is replaced by a copy on the host.
    """

    copies: tuple[tuple[Tensor, Tensor], ...] = ()

    def views(self, tensors: Sequence[Tensor], written: bool) -> list[View]:
        views: list[View] = []
        for tensor in tensors:
            while not (view := view_of(tensor)):
                tensor = self._host_copy(tensor, written)
            self.append(tensor)
            views.append(view)
        return views

    def on_host(self, tensors: Sequence[Tensor], written: bool) -> list[Tensor]:
        """The tensors that `views` would describe."""
        return [t.detach() if addressable(t) else self._host_copy(t, written) for t in tensors]

    def _host_copy(self, tensor: Tensor, written: bool) -> Tensor:
        if tensor.layout is not torch.strided or tensor.dtype not in DTYPE_CODES or tensor.is_meta:
            raise ValueError(
                f"cannot send a {tensor.layout} tensor of {tensor.dtype} on device {tensor.device}"
            )
        with torch.inference_mode():
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        if written:
            self.copies += ((tensor, copy),)
        return copy

    def write_back(self) -> None:
        with torch.inference_mode():
            for tensor, copy in self.copies:
                tensor.copy_(copy)
        self.copies = ()
