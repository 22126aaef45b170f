"""What every transport offers, and all that the layers above may use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fusedcomm.comm.trace import instrument

Op = Literal["sum", "average", "product", "min", "max", "band", "bor", "bxor", "adasum"]
Tensors = Sequence[Tensor]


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

    def explain_delay(self, seconds: float) -> str:
        """Whom a `wait` of this length was still waiting for when it returned False."""
        raise NotImplementedError


DONE = Handle()


class Communicator(ABC):
    """One ordered channel of collectives among a fixed set of ranks.

    Every rank makes the same calls in the same order, from any thread. A call takes a list of
    tensors, of any dtypes and strides, and moves them as one. Unless it is `blocking`, it returns
    without waiting for any peer, and its tensors must be left alone until the handle's `wait`.

    A bad argument raises ValueError before anything is sent. If ranks disagree on a call or on its
    `label`, or one dies or keeps the others waiting for `timeout` seconds, all raise CommError, and
    raise the same from every later call.
    """

    rank: int
    size: int
    job_ranks: Sequence[int]  # each rank's number in the whole job, which errors use
    timeout: float

    def __init_subclass__(cls) -> None:
        instrument(cls)

    @abstractmethod
    def allreduce(
        self, tensors: Tensors, op: Op = "sum", label: str = "", blocking: bool = True
    ) -> Handle:
        """In place. All ranks get the same bits."""

    def allreduce_now(self, tensor: Tensor, op: Op) -> None:
        """A blocking `allreduce`, by the transport's shortest path."""
        self.allreduce([tensor], op)

    @abstractmethod
    def broadcast(
        self, tensors: Tensors, root: int = 0, label: str = "", blocking: bool = True
    ) -> Handle:
        """In place."""

    @abstractmethod
    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, label: str = "", blocking: bool = True
    ) -> Handle:
        """`outputs[r]` receives rank r's inputs. Shapes may differ from rank to rank."""

    @abstractmethod
    def reduce_scatter(
        self,
        outputs: Tensors,
        inputs: Sequence[Tensors],
        op: Op = "sum",
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        """Rank r's outputs receive the reduction of all ranks' `inputs[r]`, which may be empty."""

    @abstractmethod
    def alltoall(
        self,
        outputs: Sequence[Tensors],
        inputs: Sequence[Tensors],
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        """`inputs[r]` goes to rank r and `outputs[r]` comes from it. Either may be empty."""

    @abstractmethod
    def barrier(self, label: str = "", blocking: bool = True) -> Handle:
        """Ends when all ranks have entered it and all earlier calls have ended."""

    @abstractmethod
    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        """Never blocking, and outside the order of collectives, so a barrier does not imply it."""

    @abstractmethod
    def recv(self, tensor: Tensor, peer: int | None, tag: int = 0) -> Handle:
        """Takes the oldest message with this tag from `peer`, or from any other rank if None.

        The message must have the tensor's dtype and number of elements.
        """

    @abstractmethod
    def new_channel(self) -> "Communicator":
        """A blocking collective. The same ranks, with an order of calls of their own."""

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A blocking collective. An uninitialised tensor that this channel moves at its fastest.

        It stays valid after `close`.
        """
        return torch.empty(numel, dtype=dtype, device=device)

    def ordered_launches(self) -> int:
        """How many calls so far must keep one order on all ranks, across all channels."""
        return 0

    @abstractmethod
    def absent_ranks(self) -> list[int]:
        """The ranks for which the running collective is known to be waiting. Never blocks."""

    @abstractmethod
    def dead_ranks(self) -> list[int]:
        """The job ranks that are known to have died. Never blocks."""

    @abstractmethod
    def failure(self) -> str:
        """What later calls will raise, or nothing. Never blocks."""

    @abstractmethod
    def drain(self) -> None:
        """Waits for every collective that this rank has started."""

    @abstractmethod
    def abort(self, reason: str) -> None:
        """Makes running and later calls raise, here and on the peers. Never blocks."""

    @abstractmethod
    def close(self) -> None:
        """Leaves without waiting for peers. Unfinished calls fail."""

    @abstractmethod
    def describe(self) -> str:
        """The transport and kernels in use, in a few words."""

    def refusal(self, call: str, problem: object) -> ValueError:
        return ValueError(f"{call} on rank {self.job_ranks[self.rank]}: {problem}.")

    def require_rank(self, role: str, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise ValueError(f"{role} {rank} is not in a group of {self.size} ranks")

    def sources(self, peer: int | None) -> list[int]:
        """The ranks that a receive from `peer` may hear from."""
        if peer is None:
            return [rank for rank in range(self.size) if rank != self.rank]
        self.require_rank("source", peer)
        return [peer]
