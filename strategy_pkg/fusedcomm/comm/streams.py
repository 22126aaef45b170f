"""Hands tensors from the caller's streams to streams of our own, and back."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedcomm.comm.cuda import system

Marks = dict[torch.device, Any]  # an event for each device


def devices_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    """Those that run work on streams, which the CPU does not."""
    return {tensor.device for tensor in tensors if system.holds(tensor)}


def mark(devices: Iterable[torch.device]) -> Marks:
    """Events that follow all that is on the current streams."""
    return {device: system.mark(device) for device in devices}


def follow(marks: Marks, tensors: Sequence[Tensor] = ()) -> None:
    """Orders the current streams behind the events, for work on these tensors."""
    for device, event in marks.items():
        (stream := system.current_stream(device)).wait_event(event)
        for tensor in tensors:
            if tensor.device == device:
                system.keep_for(stream, tensor)


class HomeDevice:
    """The device of the callers for whom a background thread works.

    A new thread starts on the first GPU, and would make a context there, in every rank.
    """

    _device: torch.device | None = None

    def note(self, marks: Marks) -> None:
        """On a caller's thread."""
        self._device = next(iter(marks), None) or self._device or system.current_device()

    def adopt(self) -> None:
        """On the background thread, before its work."""
        if self._device is not None:
            system.streams(self._device).set_device(self._device)


class OwnStreams:
    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}

    @contextlib.contextmanager
    def current(self, devices: Iterable[torch.device]) -> Iterator[None]:
        """Leaves the last of the devices current."""
        with contextlib.ExitStack() as stack:
            for device in devices:
                stack.enter_context(system.streams(device).stream(self._on(device)))
            yield

    def adopt(self, device: torch.device) -> None:
        """For the rest of this thread's life."""
        system.streams(device).set_device(device)
        system.streams(device).set_stream(self._on(device))

    def _on(self, device: torch.device) -> Any:
        if device not in self._streams:
            self._streams[device] = system.new_stream(device)
        return self._streams[device]
