from collections.abc import Callable, Sequence

# (address, dtype code, shape, strides); empty strides mean contiguous.
_View = tuple[int, int, tuple[int, ...], tuple[int, ...]]

DTYPES: dict[str, int]
OPS: dict[str, int]
MAX_RANKS: int
CHANNEL_PART_BYTES: int

class CommError(RuntimeError): ...

def name_ranks(ranks: Sequence[int], /) -> str: ...

class Kernels:
    @property
    def name(self) -> str: ...
    def convert(
        self,
        target: int,
        target_dtype: int,
        source: int,
        source_dtype: int,
        count: int,
        scale: float,
        /,
    ) -> bool | None: ...
    # Leaves each matrix's first row holding the Adasum of its rows. The columns are one shard of
    # a tensor, and `allgather` returns what every shard's owner passed to it.
    def adasum(
        self, matrices: list[_View], inputs: int, allgather: Callable[[bytes], list[bytes]], /
    ) -> None: ...

def supported_kernels() -> list[Kernels]: ...
def select_kernels(name: str, /) -> Kernels: ...

class Segment:
    @staticmethod
    def create(ranks: int, part_bytes: int, /) -> int: ...
    def __init__(self, descriptor: int, rank: int, ranks: int, part_bytes: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

# A collective returns a ticket, which is 0 if the call was blocking.
class Endpoint:
    def __init__(
        self,
        segment: Segment,
        job_ranks: Sequence[int],
        timeout: float,
        own_cores: bool,
        kernels: Kernels,
        /,
    ) -> None: ...
    def allreduce(self, tensors: list[_View], op: int, label: str, blocking: bool, /) -> int: ...
    def broadcast(self, tensors: list[_View], root: int, label: str, blocking: bool, /) -> int: ...
    def allgather(
        self, outputs: list[list[_View]], inputs: list[_View], label: str, blocking: bool, /
    ) -> int: ...
    def reduce_scatter(
        self,
        outputs: list[_View],
        inputs: list[list[_View]],
        op: int,
        label: str,
        blocking: bool,
        /,
    ) -> int: ...
    def alltoall(
        self, outputs: list[list[_View]], inputs: list[list[_View]], label: str, blocking: bool, /
    ) -> int: ...
    def barrier(self, label: str, blocking: bool, /) -> int: ...
    def wait(self, ticket: int, seconds: float | None) -> bool: ...
    def finished(self, ticket: int, /) -> bool: ...
    def absent_ranks(self) -> list[int]: ...
    def add_region(self, segment: Segment, /) -> None: ...
    def fail(self, reason: str, /) -> None: ...
    def close(self) -> None: ...
