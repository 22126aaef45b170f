"""Gives a transport of host memory a path for CUDA tensors.

For each call on a device, the host channel carries the same call on empty stand-ins. That keeps
its place among the CPU calls, and leaves bad arguments, mismatches, deaths and timeouts to the one
implementation that names them. What no link can do goes to the host channel as it is, which stages
it through host memory.
"""

import os
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from fusedcomm._core import Fault
from fusedcomm.comm.call import MESSAGES, Call, Kind, Op, Side
from fusedcomm.comm.communicator import Communicator
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.collectives import can_run
from fusedcomm.comm.cuda.launcher import Launch, Launcher
from fusedcomm.comm.cuda.nccl import NcclLink
from fusedcomm.comm.transport import DONE, Exchange, Handle, Health, Transport


class CudaTransport(Transport):
    """The first call with CUDA tensors, or `allocate`, waits for all ranks and chooses the link."""

    def __init__(self, host: Transport, store: dist.Store) -> None:
        self.rank, self.job_ranks = host.rank, host.job_ranks
        self.timeout, self.spans_hosts = host.timeout, host.spans_hosts
        self._host = host
        self._store: dist.Store | None = store
        self._launcher: Launcher | None = None
        self._close_launcher: Callable[[], object] = lambda: None
        self._lock = threading.RLock()  # keeps the host's and the device's orders the same

    def start(self, call: Call, blocking: bool) -> Handle:
        latest = self._launcher.latest if self._launcher else Launch([], {})
        if call.kind == "barrier" and self._launcher:
            steps = [self._host.start(call, blocking), *latest.parts]
            return self._end(Launch(steps, latest.done), blocking)
        tensors = call.tensors()
        if call.kind in MESSAGES or not (held := sum(map(system.holds, tensors))):
            return self._host.start(call, blocking)
        where = "cuda" if held == len(tensors) else "cpu and cuda"
        call = call._replace(label=f"{call.label} on {where}".strip())
        if held < len(tensors) or not can_run(call):
            return self._host.start(call, blocking)
        stand_ins = call.mapped(_stand_in)
        if len(self.job_ranks) == 1 and call.kind in ("all_reduce", "broadcast"):
            self._host.start(stand_ins, True)  # a rank on its own already has the result
            return self._end(Launch(latest.parts, latest.done), blocking)
        with self._lock:
            check = self._host.start(stand_ins, self._launcher is None)
            launch = self._open(tensors[0].device).start(call, check)
        return self._end(launch, blocking)

    def try_now(
        self, kind: Kind, outputs: Side, inputs: Side, op: Op | None, root: int | None
    ) -> bool:
        # The host declines tensors on a device, but a barrier has to follow the device's calls too.
        return kind != "barrier" and self._host.try_now(kind, outputs, inputs, op, root)

    def new_channel(self, exchange: Exchange) -> Transport:
        channel = self._host.new_channel(exchange)
        assert self._store is not None  # a closed host has raised
        return CudaTransport(channel, self._store)

    def allocate(
        self, numel: int, dtype: torch.dtype, device: torch.device, exchange: Exchange
    ) -> Tensor:
        tensor = self._host.allocate(numel, dtype, device, exchange)
        if system.holds(tensor):
            with self._lock:
                self._open(tensor.device)
        return tensor

    def counterparts(self, tensor: Tensor) -> list[int] | None:
        return None if system.holds(tensor) else self._host.counterparts(tensor)

    def ordered_launches(self) -> int:
        return NcclLink.launches

    def health(self) -> Health:
        return self._host.health()

    def drain(self) -> None:
        self._host.drain()
        if self._launcher is not None:
            self._launcher.latest.wait()

    def abort(self, fault: Fault) -> None:
        (self._launcher or self._host).abort(fault)

    def close(self) -> None:
        self._close_launcher()
        self._host.close()
        self._store = None  # whose server would keep its port

    def describe(self) -> str:
        link = f"; CUDA tensors over {self._launcher.link.name}" if self._launcher else ""
        return self._host.describe() + link

    def _end(self, launch: Launch, blocking: bool) -> Handle:
        if blocking:
            launch.wait()
            return DONE
        launch.owner = self
        return launch

    def _open(self, device: torch.device) -> Launcher:
        if self._launcher is None:
            assert self._store is not None  # a closed host has raised
            host = Communicator(self._host, traced=False)
            try:
                self._launcher = Launcher(host, self._store, device)
            except RuntimeError as error:  # the peers are waiting for this rank
                host.abort(f"Rank {self.job_ranks[self.rank]} cannot use {device}: {error}")
                raise
            self._close_launcher = weakref.finalize(self, _close, self._launcher, os.getpid())
        return self._launcher


def _close(launcher: Launcher, pid: int) -> None:
    if os.getpid() == pid:  # a forked child must not touch CUDA
        launcher.close()


def _stand_in(tensor: Tensor, written: bool) -> Tensor:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if written and tensor.numel() and any(size > 1 and not stride for size, stride in steps):
        problem = "is expanded, so it cannot hold a result; clone() it first"
        raise ValueError(f"{str(tensor.dtype)[6:]}{list(tensor.shape)} {problem}")
    return _empty(tensor.shape, tensor.dtype)


@lru_cache(maxsize=4096)
def _empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(*shape, 0, dtype=dtype, device="cpu")
