from typing import overload

from torch import Tensor

# A device's index and a stream's address. csrc/cuda/kernels.h describes the arguments.
_Queue = tuple[int, int]

# Each copy is (target, source or 0 for zeros, count).
def convert(
    queue: _Queue,
    copies: list[tuple[int, int, int]],
    target_dtype: int,
    source_dtype: int,
    scale: float,
    flags: int,
    /,
) -> None: ...
def reduce(
    queue: _Queue, target: int, sources: list[int], count: int, dtype: int, op: int, /
) -> None: ...

class Bucket:
    def __init__(self, views: list[Tensor], gradient_dtype: int, /) -> None: ...
    def pack(
        self, queue: _Queue, gradients: list[Tensor | None], scale: float, flags: int, /
    ) -> bool: ...
    def unpack(self, queue: _Queue, gradients: list[Tensor | None], scale: float, /) -> bool: ...

class Level:
    def __init__(
        self,
        matrix: int,
        dtype: int,
        columns: int,
        inputs: int,
        width: int,
        tiles: int,
        tile_count: int,
        first_tiles: int,
        tensors: int,
        /,
    ) -> None: ...
    def measure(self, queue: _Queue, scratch: int, sums: int, /) -> None: ...
    def combine(self, queue: _Queue, sums: int, target: int, dtype: int, /) -> None: ...

class Window:
    @overload
    def __init__(self, device: int, size: int, /) -> None: ...
    @overload
    def __init__(self, device: int, handle: bytes, /) -> None: ...
    @property
    def address(self) -> int: ...
    def handle(self) -> bytes: ...
    def close(self) -> None: ...
