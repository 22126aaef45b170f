"""The ranks of one host, over shared memory."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedcomm import _core
from fusedcomm.comm.communicator import DONE, Communicator, Handle, Op, Tensors
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.handshake import Exchange, share_segment
from fusedcomm.comm.native import Borrowed, kernels


class HostCommunicator(Communicator):
    def __init__(
        self, exchange: Exchange, rank: int, job_ranks: Sequence[int], timeout: float, cores: float
    ) -> None:
        self.rank, self.size = rank, len(job_ranks)
        self.job_ranks, self.timeout = job_ranks, timeout
        self._cores = cores
        self._endpoint = share_segment(
            exchange,
            rank,
            job_ranks,
            _core.CHANNEL_PART_BYTES,
            lambda segment: _core.Endpoint(
                segment, job_ranks, timeout, cores >= self.size, kernels()
            ),
        )
        # A caller may drop a handle and its tensors while the core is still using them.
        self._in_flight: deque[tuple[int, Borrowed]] = deque()
        self._lock = threading.RLock()
        self._close = weakref.finalize(self, _close, self._endpoint, self._in_flight)

    def allreduce(
        self, tensors: Tensors, op: Op = "sum", label: str = "", blocking: bool = True
    ) -> Handle:
        held = Borrowed()
        return self._start(
            "all_reduce",
            held,
            lambda: self._endpoint.allreduce(
                held.views(tensors, True), _core.OPS[op], label, blocking
            ),
        )

    def broadcast(
        self, tensors: Tensors, root: int = 0, label: str = "", blocking: bool = True
    ) -> Handle:
        held = Borrowed()
        return self._start(
            "broadcast",
            held,
            lambda: self._endpoint.broadcast(
                held.views(tensors, self.rank != root), root, label, blocking
            ),
        )

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, label: str = "", blocking: bool = True
    ) -> Handle:
        held = Borrowed()
        return self._start(
            "all_gather",
            held,
            lambda: self._endpoint.allgather(
                [held.views(part, True) for part in outputs],
                held.views(inputs, False),
                label,
                blocking,
            ),
        )

    def reduce_scatter(
        self,
        outputs: Tensors,
        inputs: Sequence[Tensors],
        op: Op = "sum",
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        held = Borrowed()
        return self._start(
            "reduce_scatter",
            held,
            lambda: self._endpoint.reduce_scatter(
                held.views(outputs, True),
                [held.views(part, False) for part in inputs],
                _core.OPS[op],
                label,
                blocking,
            ),
        )

    def alltoall(
        self,
        outputs: Sequence[Tensors],
        inputs: Sequence[Tensors],
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        held = Borrowed()
        return self._start(
            "all_to_all",
            held,
            lambda: self._endpoint.alltoall(
                [held.views(part, True) for part in outputs],
                [held.views(part, False) for part in inputs],
                label,
                blocking,
            ),
        )

    def barrier(self, label: str = "", blocking: bool = True) -> Handle:
        return self._start("barrier", Borrowed(), lambda: self._endpoint.barrier(label, blocking))

    def new_channel(self) -> Communicator:
        exchange = partial(allgather_object, self, label="making a channel")
        return HostCommunicator(exchange, self.rank, self.job_ranks, self.timeout, self._cores)

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu" or numel == 0:
            return super().allocate(numel, dtype, device)
        size = numel * dtype.itemsize
        exchange = partial(allgather_object, self, label=f"allocating {size} bytes")
        segment = share_segment(exchange, self.rank, self.job_ranks, size, lambda made: made)
        self._endpoint.add_region(segment)
        return torch.frombuffer(segment, dtype=dtype, count=numel)

    def absent_ranks(self) -> list[int]:
        return self._endpoint.absent_ranks()

    def drain(self) -> None:
        if self._in_flight:
            self._endpoint.wait(max(ticket for ticket, _ in self._in_flight.copy()), None)

    def abort(self, reason: str) -> None:
        self._endpoint.fail(reason)

    def close(self) -> None:
        self._close()
        self._endpoint = _Closed(self.job_ranks[self.rank])  # type: ignore[assignment]

    def describe(self) -> str:
        return f"shared memory, {kernels().name} kernels"

    def _start(self, name: str, held: Borrowed, call: Callable[[], int]) -> Handle:
        try:
            ticket = call()
        except ValueError as error:
            raise ValueError(f"{name} on rank {self.job_ranks[self.rank]}: {error}.") from None
        if ticket:
            self._in_flight.append((ticket, held))
            self._release_finished()
            return _Pending(self, ticket, held)
        if held.copies:
            held.write_back()
        if self._in_flight:
            self._release_finished()
        return DONE

    def _release_finished(self) -> None:
        with self._lock:
            while self._in_flight and self._endpoint.finished(self._in_flight[0][0]):
                self._in_flight.popleft()


class _Pending(Handle):
    def __init__(self, owner: HostCommunicator, ticket: int, held: Borrowed) -> None:
        self._owner, self._endpoint = owner, owner._endpoint
        self._ticket, self._held = ticket, held

    def wait(self, timeout: float | None = None) -> bool:
        if not self._endpoint.wait(self._ticket, timeout):
            return False
        if self._held.copies:
            self._held.write_back()
        self._owner._release_finished()
        return True

    def finished(self) -> bool:
        return self._endpoint.finished(self._ticket)


class _Closed:
    """Takes a closed endpoint's place, so that its memory goes even if the group object stays."""

    def __init__(self, job_rank: int) -> None:
        self._job_rank = job_rank

    def fail(self, reason: str) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise _core.CommError(f"Rank {self._job_rank} has closed this group.")


def _close(endpoint: _core.Endpoint, in_flight: deque[tuple[int, Borrowed]]) -> None:
    endpoint.close()
    in_flight.clear()
