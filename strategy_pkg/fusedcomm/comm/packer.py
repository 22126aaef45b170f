"""Copies many tensors into the views of one flat buffer, and back, in the way that suits it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedcomm.comm.convert import convert
from fusedcomm.comm.cuda.packer import DevicePacker
from fusedcomm.comm.memory import on_device

_CACHED_BYTES = 2**23  # about a core's share of the last cache


class HostPacker:
    """Casts and scales both ways. Each tensor is copied at once, while it is still in cache."""

    def __init__(self) -> None:
        self._not_finite: list[int] = []

    def use(self, views: Sequence[Tensor]) -> None:
        """Between transfers: these are the views from now on. A position is an index into them."""
        self._views = views
        self._past_cache = sum(view.nbytes for view in views) > _CACHED_BYTES

    def pack(self, position: int, tensor: Tensor | None, scale: float) -> None:
        """None counts as zero. All tensors of one transfer must come with the same scale."""
        if tensor is None:
            self._views[position].zero_()
        elif not convert(self._views[position], tensor, scale, self._past_cache):
            self._not_finite.append(position)

    def seal(self, stamp: object = None) -> None:
        """Follows the last `pack` of a transfer. Only then are the views sure to be filled."""

    def unpack(self, tensors: list[Tensor | None], scale: float) -> None:
        for tensor, view in zip(tensors, self._views, strict=True):
            if tensor is not None:
                convert(tensor, view, scale)

    def not_finite(self, wait: bool = False) -> list[tuple[Any, int]]:
        """Positions that held a NaN or an infinity, each after its transfer's stamp.

        None stands for the present transfer. Unless it may `wait`, a device tells some calls late.
        """
        found, self._not_finite = self._not_finite, []
        return [(None, position) for position in found]


def new_packer(tensors: Sequence[Tensor]) -> HostPacker | DevicePacker:
    """For tensors like these, which have one dtype and device."""
    if on_device(first := tensors[0]):
        return DevicePacker(len(tensors), first.dtype, first.device)
    return HostPacker()
