"""Lists of tensors as one buffer of bytes, which is all that a link moves."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedcomm.comm.call import Tensors
from fusedcomm.comm.cuda.kernels import is_plain
from fusedcomm.comm.cuda.self_test import kernels_for

_ALIGNMENT = 16


class FusionBuffer:
    """A part for each list. Sizes follow from dtypes and shapes alone, so all ranks find the same.

    With `equal`, parts are padded to one size; with `exact`, a lone tensor is not padded at all. If
    the tensors already lie like that, and may be `borrowed`, the buffer is their own memory.
    """

    def __init__(
        self,
        parts: Sequence[Tensors],
        device: torch.device,
        equal: bool = False,
        exact: bool = False,
        borrowed: bool = True,
    ) -> None:
        self._parts, self._device = parts, device
        self.sizes = [padded_bytes(part) for part in parts]
        if equal:
            self.sizes = [max(self.sizes)] * len(parts)
        self._offsets = [
            list(itertools.accumulate((padded_bytes([t]) for t in part), initial=start))
            for part, start in zip(parts, itertools.accumulate([0, *self.sizes]), strict=False)
        ]
        tensors = [tensor for part in parts for tensor in part]
        if exact and len(tensors) == 1:
            self.sizes = [tensors[0].nbytes]
        length = sum(self.sizes)
        self._borrowed = borrowed and self._in_place(tensors, length)
        if self._borrowed:
            count = length // tensors[0].itemsize
            self.flat = tensors[0].detach().as_strided([count], [1]).view(torch.uint8)
        else:
            self.flat = torch.empty(length, dtype=torch.uint8, device=device)

    def pack(self) -> Tensor:
        if not self._borrowed:
            kernels_for(self._device).convert(*self._pairs())
        return self.flat

    def unpack(self) -> None:
        if not self._borrowed:
            places, tensors = self._pairs()
            kernels_for(self._device).convert(tensors, places)

    def places(self, index: int, like: Tensors) -> list[Tensor]:
        """Where the tensors of one part go, each shaped like its counterpart in `like`."""
        return [
            self.flat[at : at + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for at, tensor in zip(self._offsets[index], like, strict=False)
        ]

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        places = [place for i, part in enumerate(self._parts) for place in self.places(i, part)]
        return places, [tensor for part in self._parts for tensor in part]

    def _in_place(self, tensors: list[Tensor], length: int) -> bool:
        if not length or sum(tensor.nbytes for tensor in tensors) != length:
            return False
        first, offsets = tensors[0], (at for part in self._offsets for at in part[:-1])
        return all(
            tensor.device == self._device
            and tensor.dtype == first.dtype
            and is_plain(tensor)
            and tensor.is_contiguous()
            and tensor.data_ptr() == first.data_ptr() + at
            and tensor.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
            for tensor, at in zip(tensors, offsets, strict=True)
        )


def padded_bytes(tensors: Tensors) -> int:
    return sum(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
