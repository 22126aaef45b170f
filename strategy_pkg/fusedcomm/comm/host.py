"""The ranks of one host, over shared memory."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedcomm import _core
from fusedcomm.comm import trace
from fusedcomm.comm.communicator import DONE, Communicator, Handle, Op, Tensors
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.handshake import Exchange, share_segment
from fusedcomm.comm.native import Borrowed, kernels
from fusedcomm.comm.pending import InFlight, Pending, PendingMessage


class HostCommunicator(Communicator):
    def __init__(
        self,
        exchange: Exchange,
        rank: int,
        job_ranks: Sequence[int],
        timeout: float,
        cores: int,
        members: Sequence[int] | None = None,
    ) -> None:
        """If the exchange spans hosts, this joins `members`, which are the ranks of this one."""
        members = members or range(len(job_ranks))
        self.rank, self.size = members.index(rank), len(members)
        self.job_ranks, self.timeout = [job_ranks[member] for member in members], timeout
        self._cores = cores
        self._endpoint = share_segment(
            exchange,
            rank,
            job_ranks,
            _core.CHANNEL_PART_BYTES,
            lambda segment: _core.Endpoint(segment, self.job_ranks, timeout, cores, kernels()),
            members,
        )
        self._in_flight = InFlight()
        self._close = weakref.finalize(self, _close, self._endpoint, self._in_flight)

    def allreduce(
        self, tensors: Tensors, op: Op = "sum", label: str = "", blocking: bool = True
    ) -> Handle:
        held = Borrowed()
        return self._start(
            "all_reduce",
            held,
            lambda: self._endpoint.allreduce(
                held.keep(tensors, True), _core.OPS[op], label, blocking
            ),
        )

    def allreduce_now(self, tensor: Tensor, op: Op) -> None:
        # A tiny call takes the core a microsecond, and the general path would add three more.
        usual = not (self._in_flight.collectives or trace.is_on())
        if not (usual and self._endpoint.try_allreduce(tensor, _core.OPS[op])):
            self.allreduce([tensor], op)

    def broadcast(
        self, tensors: Tensors, root: int = 0, label: str = "", blocking: bool = True
    ) -> Handle:
        held = Borrowed()
        return self._start(
            "broadcast",
            held,
            lambda: self._endpoint.broadcast(
                held.keep(tensors, self.rank != root), root, label, blocking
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
                [held.keep(part, True) for part in outputs],
                held.keep(inputs, False),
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
                held.keep(outputs, True),
                [held.keep(part, False) for part in inputs],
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
                [held.keep(part, True) for part in outputs],
                [held.keep(part, False) for part in inputs],
                label,
                blocking,
            ),
        )

    def barrier(self, label: str = "", blocking: bool = True) -> Handle:
        return self._start("barrier", Borrowed(), lambda: self._endpoint.barrier(label, blocking))

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        held = Borrowed()
        try:
            self.require_rank("destination", peer)
            ticket = self._endpoint.send(held.keep([tensor], False)[0], self.job_ranks[peer], tag)
        except ValueError as error:
            raise self.refusal("send", error) from None
        return self._keep_message(ticket, held, self.job_ranks)

    def recv(self, tensor: Tensor, peer: int | None, tag: int = 0) -> Handle:
        try:
            sources = [self.job_ranks[source] for source in self.sources(peer)]
        except ValueError as error:
            raise self.refusal("recv", error) from None
        return self.receive(tensor, sources, tag, self.job_ranks)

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

    def dead_ranks(self) -> list[int]:
        return self._endpoint.dead_ranks()

    def drain(self) -> None:
        for pending in self._in_flight.collectives.copy():
            pending.wait()

    def abort(self, reason: str) -> None:
        self._endpoint.fail(reason)

    def close(self) -> None:
        self._close()
        self._endpoint = _Closed(self.job_ranks[self.rank])  # type: ignore[assignment]

    def describe(self) -> str:
        return f"shared memory, {kernels().name} kernels"

    # For the communicator that spans hosts, of which this one is a part.

    def receive(
        self, tensor: Tensor, sources: list[int], tag: int, job_ranks: Sequence[int]
    ) -> Handle:
        """`sources` are job ranks of any host. The handle's source is an index in `job_ranks`."""
        held = Borrowed()
        try:
            ticket = self._endpoint.receive(held.keep([tensor], True)[0], sources, tag)
        except ValueError as error:
            raise self.refusal("recv", error) from None
        return self._keep_message(ticket, held, job_ranks)

    def deliver(self, message: Tensor, source: int, tag: int) -> None:
        self._endpoint.deliver(message, source, tag)

    def require_reducible(self, tensors: Tensors, op: Op) -> None:
        self._endpoint.require_reducible([*tensors], _core.OPS[op])

    def speak_for(self, call: str) -> None:
        self._endpoint.speak_for(call)

    def describe_departures(self, call: str) -> str:
        return self._endpoint.describe_departures(call)

    def throw_if_failed(self) -> None:
        self._endpoint.throw_if_failed()

    def failure(self) -> str:
        try:
            self.throw_if_failed()
        except _core.CommError as error:
            return str(error)
        return ""

    def _start(self, name: str, held: Borrowed, call: Callable[[], int]) -> Handle:
        try:
            ticket = call()
        except ValueError as error:
            raise self.refusal(name, error) from None
        in_flight = self._in_flight
        if ticket:
            pending = Pending(self, self._endpoint, in_flight, ticket, held)
            in_flight.collectives.append(pending)
            in_flight.settle()
            return pending
        if held.copies:
            held.write_back()
        if in_flight.collectives:
            in_flight.settle()
        return DONE

    def _keep_message(
        self, ticket: _core.Transfer, held: Borrowed, job_ranks: Sequence[int]
    ) -> Handle:
        pending = PendingMessage(self, self._endpoint, self._in_flight, ticket, held)
        pending.job_ranks = job_ranks
        self._in_flight.messages.add(pending)
        return pending


class _Closed:
    """Takes a closed endpoint's place, so that its memory goes even if the group object stays."""

    def __init__(self, job_rank: int) -> None:
        self._job_rank = job_rank

    def fail(self, reason: str) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise _core.CommError(f"Rank {self._job_rank} has closed this group.")


def _close(endpoint: _core.Endpoint, in_flight: InFlight) -> None:
    endpoint.close()
    in_flight.clear()
