"""What carries a Communicator's calls, and what it gives back for one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedcomm._core import Fault
from fusedcomm.comm.call import Call, Kind, Op, Side

Exchange = Callable[[Any], list[Any]]  # a blocking allgather of values that JSON can hold


class Handle:
    """A call that has been started. This base class is one that has already ended."""

    def wait(self, timeout: float | None = None) -> bool:
        """Raises if it failed. Returns False if `timeout` seconds pass first, and harms nothing."""
        return True

    def finished(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return True

    def source(self) -> int:
        """The rank whose message a finished receive took."""
        raise ValueError("Only a receive that has finished has a source.")

    def explain_delay(self, seconds: float) -> Fault:
        """Whom a `wait` of this length was still waiting for when it returned False."""
        raise NotImplementedError


DONE = Handle()


class Joined(Handle):
    """Ends when all of its parts have."""

    def __init__(self, parts: Sequence[Handle]) -> None:
        self.parts = parts

    def wait(self, timeout: float | None = None) -> bool:
        for part in self.parts:  # noqa: SIM110  # a generator would double the cost
            if not part.wait(timeout):
                return False
        return True

    def finished(self) -> bool:
        return all(part.finished() for part in self.parts)

    def source(self) -> int:
        return self.parts[-1].source()

    def explain_delay(self, seconds: float) -> Fault:
        late = next((part for part in self.parts if not part.finished()), self.parts[-1])
        return late.explain_delay(seconds)


class Health(NamedTuple):
    fault: Fault | None  # what later calls will raise
    departure: Fault | None  # a peer's death or failure, which no call here may have met yet
    dead: list[int]  # job ranks
    absent: list[int]  # the ranks for which the running collective is known to be waiting


class Transport(ABC):
    """Communicator's methods of the same names say what these promise."""

    rank: int
    job_ranks: Sequence[int]
    timeout: float
    spans_hosts: bool

    @abstractmethod
    def start(self, call: Call, blocking: bool) -> Handle:
        """Raises ValueError, with only the problem in it, before anything is sent."""

    def try_now(
        self, kind: Kind, outputs: Side, inputs: Side, op: Op | None, root: int | None, label: str
    ) -> bool:
        return False

    @abstractmethod
    def new_channel(self, exchange: Exchange) -> "Transport": ...

    @abstractmethod
    def allocate(
        self, numel: int, dtype: torch.dtype, device: torch.device, exchange: Exchange
    ) -> Tensor: ...

    def counterparts(self, tensor: Tensor) -> list[int] | None:
        return None

    def confirm(self) -> None:
        """In host memory, a call that has returned has its result."""
        return

    @abstractmethod
    def health(self) -> Health:
        """Never blocks."""

    @abstractmethod
    def set_timeout(self, seconds: float) -> None: ...

    @abstractmethod
    def drain(self) -> None: ...

    @abstractmethod
    def abort(self, fault: Fault) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def describe(self) -> str: ...
