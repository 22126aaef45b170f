"""A bucket on a GPU, where a launch for each gradient would cost more than the copy."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor

from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.kernels import CONVERSIONS, NativeKernels
from fusedcomm.comm.cuda.self_test import kernels_for
from fusedcomm.training.buckets import Bucket


def new_bucket(parameters: Sequence[Tensor], compression: str | None) -> Bucket:
    return (DeviceBucket if system.holds(parameters[0]) else Bucket)(parameters, compression)


class DeviceBucket(Bucket):
    """`pack` only takes note, and `seal` packs all gradients at once.

    The same launch flags those that are not finite. The flags are fetched in the background and
    read a reduction later, so that the host never waits for them.
    """

    def __init__(self, parameters: Sequence[Tensor], compression: str | None) -> None:
        super().__init__(parameters, compression)
        self._device = self.flat.device
        self._gradients: list[Tensor | None] = [None] * len(parameters)
        self._producers: dict[int, Any] = {}  # the gradients' streams, by handle
        self._counts = [parameter.numel() for parameter in parameters]
        self._dtypes = self.flat.dtype, parameters[0].dtype
        self._scale = 1.0
        self._flags = torch.zeros(len(parameters), dtype=torch.int32, device=self._device)
        self._fetched = system.pinned_like(self._flags)
        self._fetching: Any = None  # an event

    def pack(self, position: int, gradient: Tensor | None, scale: float = 1.0) -> bool:
        """All gradients of a reduction must come with the same scale."""
        self._gradients[position], self._scale = gradient, scale
        if (handle := system.stream_handle(self._device)) not in self._producers:
            self._producers[handle] = system.current_stream(self._device)
        return True

    def seal(self) -> Tensor:
        gradients, self._gradients = self._gradients, [None] * len(self.views)
        self._producers.pop(system.stream_handle(self._device), None)
        while self._producers:
            stream = system.current_stream(self._device)
            stream.wait_stream(self._producers.popitem()[1])
            for gradient in gradients:
                if gradient is not None:
                    system.keep_for(stream, gradient)
        kernels = kernels_for(self._device)
        if isinstance(kernels, NativeKernels) and (sources := self._addresses_of(gradients)):
            copies = [*zip(self._addresses, sources, self._counts, strict=True)]
            kernels.copy(self._device, copies, self._dtypes, self._scale, self._flags)
        else:
            kernels.convert(self.views, gradients, self._scale, self._flags)
        return self.flat

    def request_flags(self) -> None:
        if self._fetching is None:
            self._fetched.copy_(self._flags, non_blocking=True)
            self._fetching = system.mark(self._device)

    def read_flags(self) -> list[int]:
        """The positions that had been flagged at the last request, if its answer has arrived."""
        if self._fetching is None or not self._fetching.query():
            return []
        self._fetching = None
        return [position for position, flag in enumerate(self._fetched.tolist()) if flag]

    def _copy_out(self, gradients: list[Tensor], views: list[Tensor], scale: float) -> None:
        kernels = kernels_for(self._device)
        if isinstance(kernels, NativeKernels) and (targets := self._addresses_of(gradients)):
            copies = [*zip(targets, self._addresses, self._counts, strict=True)]
            kernels.copy(self._device, copies, self._dtypes[::-1], scale)
        else:
            kernels.convert(gradients, views, scale)

    def _addresses_of(self, gradients: Sequence[Tensor | None]) -> list[int]:
        """Empty unless there is one for every view, and it lies like that view.

        Checking each pair in `convert` takes the host longer than the copy takes the device. torch
        has already matched a gradient's device and shape with its parameter's.
        """
        if self._dtypes not in CONVERSIONS or type(None) in map(type, gradients):
            return []
        tensors = cast(Sequence[Tensor], gradients)
        alike = (
            [*map(Tensor.stride, tensors)] == self._strides
            and {*map(attrgetter("dtype"), tensors)} == {self._dtypes[1]}
            and not any(map(Tensor.is_neg, tensors))
        )
        return [*map(Tensor.data_ptr, tensors)] if alike else []

    def _use(self, flat: Tensor) -> None:
        super()._use(flat)
        self._addresses = [view.data_ptr() for view in self.views]
