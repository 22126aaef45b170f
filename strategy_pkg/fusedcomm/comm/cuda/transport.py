"""Gives a transport of host memory a path for CUDA tensors.

The host channel compares each device call, without its data. That keeps its place among the CPU
calls, and leaves bad arguments, mismatches, deaths and timeouts to the one implementation that
names them. What no link can do goes to the host channel as it is, which stages it through host
memory.
"""

import math
import os
import threading
import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from fusedcomm._core import Fault
from fusedcomm.comm.call import MESSAGES, Call, Kind, Op, Side
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.ballot import Ballot
from fusedcomm.comm.cuda.choice import choose_link
from fusedcomm.comm.cuda.collectives import can_run
from fusedcomm.comm.cuda.launcher import ChannelLauncher, Launcher, NcclLauncher
from fusedcomm.comm.cuda.monitor import Launch, Monitor
from fusedcomm.comm.cuda.nccl import NcclLink
from fusedcomm.comm.gather import allgather_object
from fusedcomm.comm.streams import OwnStreams
from fusedcomm.comm.transport import DONE, Exchange, Handle, Health, Joined, Transport
from fusedcomm.comm.waiting import looks


class Group:
    """What the channels of one group share: NCCL, if that is their link."""

    def __init__(self, store: dist.Store) -> None:
        self._store: dist.Store | None = store
        self._launchers: dict[Transport, Launcher] = {}  # by host channel
        self.monitors: list[Monitor] = []  # also of closed links, if they have failed
        self.channels: list[Transport] = []
        self._nccl: NcclLauncher | None = None
        self._choosing = threading.Lock()
        self._pid = os.getpid()

    def open(self, host: Transport, device: torch.device) -> Launcher:
        """A blocking collective on this channel. Another thread may be in it on another one."""
        comm = Communicator(host, traced=False)
        try:
            for _ in looks(math.inf):  # each round is bounded, and so is the other thread's choice
                mine = self._choosing.acquire(blocking=False)
                try:
                    if all(allgather_object(comm, mine, "taking turns to choose a link")):
                        self._launchers[host] = self._nccl or self._choose(comm, device)
                        break
                finally:
                    if mine:
                        self._choosing.release()
        except RuntimeError as error:  # the peers are waiting for this rank
            comm.abort(f"Rank {comm.job_ranks[comm.rank]} cannot use {device}: {error}")
            raise
        return self._launchers[host]

    def leave(self, host: Transport) -> None:
        if os.getpid() != self._pid:  # a forked child must not touch CUDA
            return
        launcher = self._launchers.pop(host, None)
        if launcher:
            launcher.monitor.settle(host)
        self.channels.remove(host)
        host.close()  # first, since NCCL's shutdown may wait for peers that wait for this rank
        if launcher and launcher is not self._nccl:
            launcher.close()
            if not launcher.monitor.fault:
                self.monitors.remove(launcher.monitor)
        if not self.channels:
            self._store = None  # whose server would keep its port
            if self._nccl:
                self._nccl.close()

    def _choose(self, comm: Communicator, device: torch.device) -> Launcher:
        assert self._store is not None  # a closed host has raised
        with OwnStreams().current([device]), torch.inference_mode():
            link = choose_link(comm, self._store, device)
        if isinstance(link, NcclLink):
            self._nccl = NcclLauncher(link, self.channels)
        launcher = self._nccl or ChannelLauncher(link, [comm.transport])
        self.monitors.append(launcher.monitor)
        return launcher


class CudaTransport(Transport):
    """The first call with CUDA tensors, or `allocate`, waits for all ranks and opens the link."""

    def __init__(self, host: Transport, group: Group) -> None:
        self.rank, self.job_ranks = host.rank, host.job_ranks
        self.timeout, self.spans_hosts = host.timeout, host.spans_hosts
        self._host, self._group = host, group
        self._launcher: Launcher | None = None
        self._latest: Launch | None = None  # which follows all earlier ones
        self._opening = threading.RLock()
        group.channels.append(host)
        self._close = weakref.finalize(self, group.leave, host)

    def start(self, call: Call, blocking: bool) -> Handle:
        if call.kind == "barrier":
            return self._after_latest(self._host.start(call, blocking), blocking)
        tensors = call.tensors()
        if call.kind in MESSAGES or not (held := sum(map(system.holds, tensors))):
            return self._host.start(call, blocking)
        where = "cuda" if held == len(tensors) else "cpu and cuda"
        call = call._replace(label=f"{call.label} on {where}".lstrip())
        if held < len(tensors) or not can_run(call, tensors):
            return self._host.start(call, blocking)
        # A rank on its own already has the result.
        idle = len(self.job_ranks) == 1 and call.kind in ("all_reduce", "broadcast")
        if idle or self._launcher is None:
            self._host.start(call.compared(Ballot().tensor), True)
        if idle:
            return self._after_latest(DONE, blocking)
        launcher = self._launcher or self._open(tensors[0].device)
        launch = launcher.start(self._host, call, blocking, self._latest)
        if launch is None:
            return self._host.start(call, blocking)
        self._latest = launch
        return self._after_latest(DONE, blocking)

    def try_now(
        self, kind: Kind, outputs: Side, inputs: Side, op: Op | None, root: int | None, label: str
    ) -> bool:
        # The host declines tensors on a device, but a barrier has to follow the device's calls too.
        return kind != "barrier" and self._host.try_now(kind, outputs, inputs, op, root, label)

    def new_channel(self, exchange: Exchange) -> Transport:
        return CudaTransport(self._host.new_channel(exchange), self._group)

    def allocate(
        self, numel: int, dtype: torch.dtype, device: torch.device, exchange: Exchange
    ) -> Tensor:
        if not system.holds(torch.empty(0, dtype=dtype, device=device)):
            return self._host.allocate(numel, dtype, device, exchange)
        self._open(device)
        # Memory that is registered with NCCL would make a launch spin where no abort reaches it.
        return torch.empty(numel, dtype=dtype, device=device)

    def counterparts(self, tensor: Tensor) -> list[int] | None:
        return self._host.counterparts(tensor)

    def health(self) -> Health:
        return self._host.health()

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self._host.set_timeout(seconds)

    def drain(self) -> None:
        self._host.drain()
        if self._latest:
            self._latest.wait()

    def confirm(self) -> None:
        for monitor in self._group.monitors.copy():
            monitor.confirm()

    def abort(self, fault: Fault) -> None:
        self._host.abort(fault)

    def close(self) -> None:
        self._close()
        self._host.close()

    def describe(self) -> str:
        link = f"; CUDA tensors over {self._launcher.link.name}" if self._launcher else ""
        return self._host.describe() + link

    def _open(self, device: torch.device) -> Launcher:
        with self._opening:
            self._launcher = self._launcher or self._group.open(self._host, device)
            return self._launcher

    def _after_latest(self, handle: Handle, blocking: bool) -> Handle:
        joined = _Owned([handle, self._latest or DONE])
        joined.owner = self
        return DONE if blocking and joined.wait() else joined


class _Owned(Joined):
    owner: object  # which would close the channel if it were collected
