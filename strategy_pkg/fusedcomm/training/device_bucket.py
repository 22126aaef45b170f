"""A bucket on a GPU, where a launch for each gradient would cost more than the copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedcomm.comm.cuda import system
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
        self._current_stream = system.streams(self._device).current_stream
        self._gradients: list[Tensor | None] = [None] * len(parameters)
        self._producers: list[Any] = [None] * len(parameters)  # each gradient's stream
        self._scale = 1.0
        self._flags = torch.zeros(len(parameters), dtype=torch.int32, device=self._device)
        self._fetched = system.pinned_like(self._flags)
        self._fetching: Any = None  # an event

    def pack(self, position: int, gradient: Tensor | None, scale: float = 1.0) -> bool:
        """All gradients of a reduction must come with the same scale."""
        self._gradients[position], self._scale = gradient, scale
        self._producers[position] = self._current_stream(self._device)
        return True

    def seal(self) -> Tensor:
        gradients, self._gradients = self._gradients, [None] * len(self.views)
        stream = self._current_stream(self._device)
        for gradient, producer in zip(gradients, self._producers, strict=True):
            if gradient is not None and producer != stream:
                stream.wait_stream(producer)
                system.keep_for(stream, gradient)
        kernels_for(self._device).convert(self.views, gradients, self._scale, self._flags)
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
        kernels_for(self._device).convert(gradients, views, scale)
