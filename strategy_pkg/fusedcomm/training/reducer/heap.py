"""Keeps malloc from returning the gradients' memory to the kernel after each step.

Backward allocates every gradient, and the reducer frees it once it is in its bucket. If glibc then
trims its heap, the next step takes a page fault for each page, which costs more than the reduction.
"""

import ctypes
import os
from collections.abc import Iterable

from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its thresholds by itself, to this and to twice this, but not once either is set.
_LARGEST_BLOCK = 2**25
_SETTINGS = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"

_room = 0


def keep_room_for(parameters: Iterable[Tensor]) -> None:
    """For the rest of the process, unless the user has tuned malloc."""
    global _room
    room = sum(p.nbytes for p in parameters if p.is_cpu and p.nbytes < _LARGEST_BLOCK)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # musl has none
    if mallopt and room > _room and not any(name in os.environ for name in _SETTINGS):
        _room = room
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, min(2 * _LARGEST_BLOCK + room, 2**31 - 1))
