"""A bucket on a GPU, where a launch for each gradient would cost more than the copy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.kernels import CONVERSIONS, NativeKernels
from fusedcomm.comm.cuda.self_test import kernels_for
from fusedcomm.comm.native import DTYPE_CODES
from fusedcomm.training.buckets import Bucket

if TYPE_CHECKING:
    from fusedcomm import _cuda


def new_bucket(parameters: Sequence[Tensor], compression: str | None) -> Bucket:
    return (DeviceBucket if system.holds(parameters[0]) else Bucket)(parameters, compression)


class DeviceBucket(Bucket):
    """`pack` only takes note, and `seal` packs all gradients at once.

    The same launch flags those that are not finite. The flags are fetched in the background and
    read a reduction later, so that the host never waits for them.
    """

    _places: "_cuda.Bucket | None"  # of the present views

    def __init__(self, parameters: Sequence[Tensor], compression: str | None) -> None:
        super().__init__(parameters, compression)
        self._device = self.flat.device
        self._gradients: list[Tensor | None] = [None] * len(parameters)
        self._producers: dict[int, Any] = {}  # the gradients' streams, by handle
        self._stream_handle = system.stream_handle_reader(self._device)
        self._scale = 1.0
        self._flags = torch.zeros(len(parameters), dtype=torch.int32, device=self._device)
        self._fetched = system.pinned_like(self._flags)
        self._fetching: Any = None  # an event

    def pack(self, position: int, gradient: Tensor | None, scale: float = 1.0) -> bool:
        """All gradients of a reduction must come with the same scale."""
        self._gradients[position], self._scale = gradient, scale
        if (handle := self._stream_handle()) not in self._producers:
            self._producers[handle] = system.current_stream(self._device)
        return True

    def seal(self) -> Tensor:
        gradients, self._gradients = self._gradients, [None] * len(self.views)
        self._producers.pop(self._stream_handle(), None)
        while self._producers:
            stream = system.current_stream(self._device)
            stream.wait_stream(self._producers.popitem()[1])
            for gradient in gradients:
                if gradient is not None:
                    system.keep_for(stream, gradient)
        with system.queue(self._device) as queue:
            native, flags = self._native(), self._flags
            if not (native and native.pack(queue, gradients, self._scale, flags.data_ptr())):
                kernels_for(self._device).convert(self.views, gradients, self._scale, flags)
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

    def _copy_out(self, gradients: list[Tensor | None], scale: float) -> None:
        with system.queue(self._device) as queue:
            if (native := self._native()) and native.unpack(queue, gradients, scale):
                return
        pairs = [(g, view) for g, view in zip(gradients, self.views, strict=True) if g is not None]
        kernels_for(self._device).convert([g for g, _ in pairs], [v for _, v in pairs], scale)

    def _native(self) -> "_cuda.Bucket | None":
        """The quick way, for the usual gradients. The kernels' `convert` takes any."""
        kernels, dtype = kernels_for(self._device), self.parameters[0].dtype
        if not isinstance(kernels, NativeKernels) or (self.flat.dtype, dtype) not in CONVERSIONS:
            return None
        self._places = self._places or kernels.module.Bucket(self.views, DTYPE_CODES[dtype])
        return self._places

    def _use(self, flat: Tensor) -> None:
        super()._use(flat)
        self._places = None
