"""Gradients packed side by side, so that one collective reduces many."""

import itertools
import math
import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fusedcomm._torch_private import storage_users
from fusedcomm.comm import Communicator
from fusedcomm.comm.memory import on_device
from fusedcomm.comm.packer import new_packer

_COMPRESSED = {"fp16": torch.float16, "bf16": torch.bfloat16}

Scale = float | Tensor  # a tensor where the number is known only on a device


def plan_buckets(
    parameters: Sequence[Tensor],
    members: Iterable[int],
    threshold_mb: float,
    first_mb: float = math.inf,
) -> list[list[int]]:
    """Groups parameter indices into buckets, in the order in which to reduce them.

    Backward usually reaches the last parameters first. The plan depends on the model alone, and
    never on the order that a run observed, so every run and every rank makes the same one.

    From `first_mb`, buckets double up to a fifth of the whole. A wire would run dry while a
    larger one fills, and more calls would take time from backward.
    """
    members = sorted(members, reverse=True)
    fifth = sum(parameters[index].nbytes for index in members) / 5
    limit, planned = 0.0, 0
    plan: list[list[int]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for index in members:
        parameter = parameters[index]
        kind = parameter.device, parameter.dtype
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or size + parameter.nbytes > limit:
            bucket, size = [], 0
            limit = min(threshold_mb * 2**20, max(first_mb * 2**20, min(planned, fifth)))
            plan.append(bucket)
        planned += parameter.nbytes
        bucket.append(index)
        filling[kind] = bucket, size + parameter.nbytes
    return sorted(plan, key=min, reverse=True)


class Bucket:
    """A flat buffer with a view for each of its parameters, laid out like that parameter.

    After a reduction `.grad` may point into the buffer, which saves copying the result out. If
    anything still refers to that memory when the next reduction begins, it keeps the memory, and
    this bucket copies its results out from then on. So the buffer is never written while autograd
    or the user can see it. `views` lasts until the next `claim` or `relocate`.
    """

    number = 0  # in its layout, which also gives the parameters' names
    names: Sequence[str] = ()

    def __init__(
        self,
        parameters: Sequence[Tensor],
        compression: str | None,
        prescale: float = 1.0,
        lends: bool = True,
        alignment: int = 16,  # elements, which keeps every gradient on a vector boundary
    ) -> None:
        self.parameters, self.prescale, self.packer = parameters, prescale, new_packer(parameters)
        first = parameters[0]
        wide = first.dtype in (torch.float32, torch.float64)
        self._dtype = _COMPRESSED[compression] if compression and wide else first.dtype
        self.lends = lends and self._dtype == first.dtype
        sizes = (-(-parameter.numel() // alignment) * alignment for parameter in parameters)
        *self._offsets, self._numel = itertools.accumulate(sizes, initial=0)
        self._strides = [torch.empty_like(p, device="meta").stride() for p in parameters]
        shapes = [tuple(parameter.shape) for parameter in parameters]
        self.layout_digest = zlib.crc32(repr((shapes, self._strides)).encode())
        self._use_private_buffer()

    @property
    def label(self) -> str:
        return f"gradient bucket {self.number}, layout {self.layout_digest:08x}"

    def claim(self) -> None:
        """Call before the first `pack` of a reduction."""
        if self.lends and storage_users(self._storage) > self._own_users:
            self.lends = False
            self._use_private_buffer()

    def relocate(self, comm: Communicator) -> None:
        """A blocking collective. Moves the contents to the channel's fastest memory."""
        self._use(comm.allocate(self._numel, self._dtype, self.flat.device).copy_(self.flat))
        self.relocated = True

    def pack(self, position: int, gradient: Tensor | None) -> None:
        """None counts as zero."""
        self.packer.pack(position, gradient, self.prescale)

    def seal(self, stamp: object = None) -> None:
        """Call after the last `pack` of a reduction."""
        self.packer.seal(stamp)

    def unpack(self, positions: Sequence[int], scale: Scale = 1.0) -> None:
        if isinstance(scale, Tensor) or (self.lends and scale != 1):
            self.flat.mul_(scale.to(self.flat.device) if isinstance(scale, Tensor) else scale)
            scale = 1.0
        if self.lends:
            for position in positions:
                self.parameters[position].grad = self.views[position].detach()
            return
        gradients: list[Tensor | None] = [None] * len(self.views)
        for position in positions:
            parameter = self.parameters[position]
            if (gradient := parameter.grad) is None:
                gradient = parameter.grad = torch.empty_like(parameter)
            gradients[position] = gradient
        self.packer.unpack(gradients, scale)

    def _use_private_buffer(self) -> None:
        device = self.parameters[0].device
        self._use(torch.zeros(self._numel, dtype=self._dtype, device=device))
        self.relocated = on_device(self.flat)  # a device has only one kind of memory

    def _use(self, flat: Tensor) -> None:
        self.flat = flat
        self.views = [
            flat.as_strided(parameter.shape, strides, offset)
            for parameter, strides, offset in zip(
                self.parameters, self._strides, self._offsets, strict=True
            )
        ]
        self.packer.use(self.views)
        self._storage = flat.untyped_storage()
        self._own_users = storage_users(self._storage)
