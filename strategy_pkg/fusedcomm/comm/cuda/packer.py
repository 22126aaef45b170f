"""Packing on a GPU, where a launch for each tensor would cost more than its copy."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.kernels import CONVERSIONS, NativeKernels
from fusedcomm.comm.cuda.self_test import kernels_for
from fusedcomm.comm.native import DTYPE_CODES

if TYPE_CHECKING:
    from fusedcomm import _cuda

_MOST_FETCHES = 32  # more steps than a host runs ahead of its device


class DevicePacker:
    """`pack` only takes note, and `seal` packs all tensors in one launch.

    That launch also flags those that are not finite. The flags are fetched in the background and
    read once they have come, so that the host never waits for them.
    """

    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._tensors: list[Tensor | None] = [None] * count
        self._producers: dict[int, Any] = {}  # the tensors' streams, by handle
        self._stream_handle = system.stream_handle_reader(device)
        self._scale = 1.0
        self._flags = torch.zeros(count, dtype=torch.int32, device=device)
        self._fetching: deque[tuple[object, Tensor, Any]] = deque()  # stamps, flags and events
        self._spare: list[Tensor] = []  # of pinned memory

    def use(self, views: Sequence[Tensor]) -> None:
        self._views = list(views)
        self._places: _cuda.Bucket | None = None

    def pack(self, position: int, tensor: Tensor | None, scale: float) -> None:
        self._tensors[position], self._scale = tensor, scale
        if (handle := self._stream_handle()) not in self._producers:
            self._producers[handle] = system.current_stream(self._device)

    def seal(self, stamp: object = None) -> None:
        tensors, self._tensors = self._tensors, [None] * len(self._views)
        self._producers.pop(self._stream_handle(), None)
        while self._producers:
            stream = system.current_stream(self._device)
            stream.wait_stream(self._producers.popitem()[1])
            for tensor in tensors:
                if tensor is not None:
                    system.keep_for(stream, tensor)
        with system.queue(self._device) as queue:
            native, flags = self._native(), self._flags
            if not (native and native.pack(queue, tensors, self._scale, flags.data_ptr())):
                kernels_for(self._device).convert(self._views, tensors, self._scale, flags)
        if len(self._fetching) < _MOST_FETCHES:  # or else the flags wait for a later transfer
            fetched = self._spare.pop() if self._spare else system.pinned_like(flags)
            fetched.copy_(flags, non_blocking=True)
            flags.zero_()
            self._fetching.append((stamp, fetched, system.mark(self._device)))

    def unpack(self, tensors: list[Tensor | None], scale: float) -> None:
        with system.queue(self._device) as queue:
            if (native := self._native()) and native.unpack(queue, tensors, scale):
                return
        pairs = [(t, view) for t, view in zip(tensors, self._views, strict=True) if t is not None]
        kernels_for(self._device).convert([t for t, _ in pairs], [v for _, v in pairs], scale)

    def not_finite(self, wait: bool = False) -> list[tuple[Any, int]]:
        found = []
        while self._fetching and (wait or self._fetching[0][2].query()):
            stamp, fetched, event = self._fetching.popleft()
            event.synchronize()
            found += [(stamp, position) for position, flag in enumerate(fetched.tolist()) if flag]
            self._spare.append(fetched)
        return found

    def _native(self) -> "_cuda.Bucket | None":
        """The quick way, for the usual tensors. The kernels' `convert` takes any."""
        kernels, dtypes = kernels_for(self._device), (self._views[0].dtype, self._dtype)
        if not isinstance(kernels, NativeKernels) or dtypes not in CONVERSIONS:
            return None
        self._places = self._places or kernels.module.Bucket(self._views, DTYPE_CODES[self._dtype])
        return self._places
