"""The ranks of one host, over shared memory."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedcomm import _core
from fusedcomm._core import CommError, Fault
from fusedcomm.comm.call import MESSAGES, Call, Kind, Op, Side
from fusedcomm.comm.handshake import share_segment
from fusedcomm.comm.native import Borrowed, kernels
from fusedcomm.comm.pending import InFlight, Pending, PendingMessage
from fusedcomm.comm.transport import DONE, Exchange, Handle, Health, Transport


class HostTransport(Transport):
    spans_hosts = False

    def __init__(
        self,
        exchange: Exchange,
        rank: int,
        job_ranks: Sequence[int],
        timeout: float,
        cores: int,
        members: Sequence[int] | None = None,
    ) -> None:
        """If the exchanges span hosts, this joins `members`, which are the ranks of this one."""
        self._group = rank, job_ranks, members or range(len(job_ranks))
        self.job_ranks = [job_ranks[member] for member in self._group[2]]
        self.rank, self.timeout, self._cores = self._group[2].index(rank), timeout, cores
        self.endpoint = share_segment(
            exchange,
            *self._group,
            _core.CHANNEL_PART_BYTES,
            lambda segment: _core.Endpoint(segment, self.job_ranks, timeout, cores, kernels()),
        )
        self._in_flight = InFlight()
        self._close = weakref.finalize(self, _close, self.endpoint, self._in_flight)

    def start(self, call: Call, blocking: bool) -> Handle:
        if call.kind in MESSAGES:
            return self._post(call)
        in_flight = self._in_flight
        ticket = self.endpoint.start(call, blocking)
        if ticket == 0 and not in_flight.collectives:
            return DONE
        held = Borrowed()
        if ticket is None:
            ticket = self.endpoint.start(held.borrow(call), blocking)
        else:
            held += call.tensors() if call.ballot is None else [call.ballot]
        handle = DONE
        if ticket:
            handle = Pending(self, self.endpoint, in_flight, ticket, held)
            in_flight.collectives.append(handle)
        else:
            held.write_back()
        in_flight.settle()
        return handle

    def try_now(
        self, kind: Kind, outputs: Side, inputs: Side, op: Op | None, root: int | None, label: str
    ) -> bool:
        if self._in_flight.collectives:  # whose results may have yet to be written back
            return False
        return self.endpoint.try_now(kind, outputs, inputs, op, root, label)

    def new_channel(self, exchange: Exchange) -> Transport:
        return HostTransport(exchange, self.rank, self.job_ranks, self.timeout, self._cores)

    def allocate(
        self, numel: int, dtype: torch.dtype, device: torch.device, exchange: Exchange
    ) -> Tensor:
        if device.type != "cpu" or numel == 0:
            return torch.empty(numel, dtype=dtype, device=device)
        segment = share_segment(exchange, *self._group, numel * dtype.itemsize, lambda made: made)
        self.endpoint.add_region(segment)
        return torch.frombuffer(segment.own_part(), dtype=dtype, count=numel)

    def counterparts(self, tensor: Tensor) -> list[int] | None:
        return self.endpoint.counterparts(tensor)

    def health(self) -> Health:
        try:
            endpoint = self.endpoint
            faults = endpoint.failure(), endpoint.find_departures("A call", False)
            return Health(*faults, endpoint.dead_ranks(), endpoint.absent_ranks())
        except CommError as error:  # it is closed, or this is a forked child
            return Health(error.fault, None, [], [])

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self.endpoint.set_timeout(seconds)

    def drain(self) -> None:
        for pending in self._in_flight.collectives.copy():
            pending.wait()

    def abort(self, fault: Fault) -> None:
        self.endpoint.fail(fault)

    def close(self) -> None:
        self._close()
        self.endpoint = _Closed(self.job_ranks[self.rank])  # type: ignore[assignment]

    def describe(self) -> str:
        return f"shared memory, {kernels().name} kernels"

    def _post(self, call: Call) -> Handle:
        """Peers are ranks of the whole group, since a receive may wait for any host."""
        rank, job_ranks, _ = self._group
        peers = [job_ranks[peer] for peer in call.peers(rank, len(job_ranks))]
        held = Borrowed()
        (tensor,) = held.borrow(call).tensors()
        if call.kind == "send":
            ticket = self.endpoint.send(tensor, peers[0], call.tag)
        else:
            ticket = self.endpoint.receive(tensor, peers, call.tag)
        pending = PendingMessage(self, self.endpoint, self._in_flight, ticket, held)
        pending.job_ranks = job_ranks
        self._in_flight.messages.add(pending)
        return pending


class _Closed:
    """Takes a closed endpoint's place, so that its memory goes even if the group object stays."""

    def __init__(self, job_rank: int) -> None:
        self._job_rank = job_rank

    def fail(self, fault: Fault) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        rank = self._job_rank
        raise CommError(Fault.aborted([rank], f"Rank {rank} has closed this group."))


def _close(endpoint: _core.Endpoint, in_flight: InFlight) -> None:
    endpoint.close()
    in_flight.clear()
