"""Gives a host Communicator a path for CUDA tensors.

For each call on a device, the host channel carries the same call on empty stand-ins. That keeps
its place among the CPU calls, and leaves bad arguments, mismatches, deaths and timeouts to the one
implementation that names them. What no link can do goes to the host channel as it is, which stages
it through host memory.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from fusedcomm.comm.communicator import DONE, Communicator, Handle, Op, Tensors
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.collectives import REDUCIBLE
from fusedcomm.comm.cuda.lane import Lane, Launch, Move
from fusedcomm.comm.cuda.nccl import NcclLink
from fusedcomm.comm.native import DTYPE_CODES

# Makes a call on the host channel, given what to pass for each list of tensors, a label, and
# whether to block.
Post = Callable[[Callable[[Tensors], Tensors], str, bool], Handle]


class CudaCommunicator(Communicator):
    """The first call with CUDA tensors, or `allocate`, waits for all ranks and chooses the link."""

    def __init__(self, host: Communicator, store: dist.Store) -> None:
        self.rank, self.size = host.rank, host.size
        self.job_ranks, self.timeout = host.job_ranks, host.timeout
        self._host = host
        self._store: dist.Store | None = store
        self._lane: Lane | None = None
        self._close_lane: Callable[[], object] = lambda: None
        self._lock = threading.RLock()  # keeps the host's and the device's orders the same

    def allreduce(
        self, tensors: Tensors, op: Op = "sum", label: str = "", blocking: bool = True
    ) -> Handle:
        if not any(map(system.holds, tensors)):
            return self._host.allreduce(tensors, op, label, blocking)
        return self._call(
            "all_reduce",
            label,
            blocking,
            tensors,
            tensors,
            lambda given, *rest: self._host.allreduce(given(tensors), op, *rest),
            None if self.size == 1 else lambda device: device.allreduce(tensors, op),
            all(tensor.dtype in REDUCIBLE.get(op, ()) for tensor in tensors),
        )

    def allreduce_now(self, tensor: Tensor, op: Op) -> None:
        if system.holds(tensor):
            self.allreduce([tensor], op)
        else:
            self._host.allreduce_now(tensor, op)

    def broadcast(
        self, tensors: Tensors, root: int = 0, label: str = "", blocking: bool = True
    ) -> Handle:
        return self._call(
            "broadcast",
            label,
            blocking,
            tensors,
            () if self.rank == root else tensors,
            lambda given, *rest: self._host.broadcast(given(tensors), root, *rest),
            None if self.size == 1 else lambda device: device.broadcast(tensors, root),
        )

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, label: str = "", blocking: bool = True
    ) -> Handle:
        written = _chain(outputs)
        return self._call(
            "all_gather",
            label,
            blocking,
            [*inputs, *written],
            written,
            lambda given, *rest: self._host.allgather([*map(given, outputs)], given(inputs), *rest),
            lambda device: device.allgather(outputs, inputs),
        )

    def reduce_scatter(
        self,
        outputs: Tensors,
        inputs: Sequence[Tensors],
        op: Op = "sum",
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        tensors = [*_chain(inputs), *outputs]
        dtypes = {tensor.dtype for tensor in tensors}
        return self._call(
            "reduce_scatter",
            label,
            blocking,
            tensors,
            outputs,
            lambda given, *rest: self._host.reduce_scatter(
                given(outputs), [*map(given, inputs)], op, *rest
            ),
            lambda device: device.reduce_scatter(outputs, inputs, op),
            len(dtypes) == 1 and dtypes <= set(REDUCIBLE.get(op, ())),
        )

    def alltoall(
        self,
        outputs: Sequence[Tensors],
        inputs: Sequence[Tensors],
        label: str = "",
        blocking: bool = True,
    ) -> Handle:
        written = _chain(outputs)
        return self._call(
            "all_to_all",
            label,
            blocking,
            [*_chain(inputs), *written],
            written,
            lambda given, *rest: self._host.alltoall(
                [*map(given, outputs)], [*map(given, inputs)], *rest
            ),
            lambda device: device.alltoall(outputs, inputs),
        )

    def barrier(self, label: str = "", blocking: bool = True) -> Handle:
        if self._lane is None:
            return self._host.barrier(label, blocking)
        latest = self._lane.latest
        steps = [self._host.barrier(label, blocking), *latest.steps]
        return self._end(Launch(steps, latest.done), blocking)

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        return self._host.send(tensor, peer, tag)

    def recv(self, tensor: Tensor, peer: int | None, tag: int = 0) -> Handle:
        return self._host.recv(tensor, peer, tag)

    def new_channel(self) -> Communicator:
        channel = self._host.new_channel()
        assert self._store is not None  # a closed host has raised
        return CudaCommunicator(channel, self._store)

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = self._host.allocate(numel, dtype, device)
        if system.holds(tensor):
            with self._lock:
                self._open_lane(tensor.device)
        return tensor

    def ordered_launches(self) -> int:
        return NcclLink.launches

    def absent_ranks(self) -> list[int]:
        return self._host.absent_ranks()

    def dead_ranks(self) -> list[int]:
        return self._host.dead_ranks()

    def failure(self) -> str:
        return self._host.failure()

    def drain(self) -> None:
        self._host.drain()
        if self._lane is not None:
            self._lane.latest.wait()

    def abort(self, reason: str) -> None:
        (self._lane or self._host).abort(reason)

    def close(self) -> None:
        self._close_lane()
        self._host.close()
        self._store = None  # whose server would keep its port

    def describe(self) -> str:
        link = "" if self._lane is None else f"; CUDA tensors over {self._lane.link.name}"
        return self._host.describe() + link

    def _call(
        self,
        name: str,
        label: str,
        blocking: bool,
        tensors: Tensors,
        written: Tensors,
        post: Post,
        move: Move | None,
        supported: bool = True,
    ) -> Handle:
        held = sum(map(system.holds, tensors))
        if held:
            label = f"{label} on {'cuda' if held == len(tensors) else 'cpu and cuda'}".strip()
        if not (supported and 0 < held == len(tensors) and all(map(_movable, tensors))):
            return post(lambda part: part, label, blocking)
        for tensor in written:
            if 0 in tensor.stride() and _is_expanded(tensor):
                problem = "is expanded, so it cannot hold a result; clone() it first"
                raise self.refusal(name, f"{str(tensor.dtype)[6:]}{list(tensor.shape)} {problem}")
        if move is None:  # a rank on its own already has the result
            post(_stand_ins, label, True)
            latest = self._lane.latest if self._lane else Launch([], {})
            return self._end(Launch(latest.steps, latest.done), blocking)
        with self._lock:
            check = post(_stand_ins, label, self._lane is None)
            launch = self._open_lane(tensors[0].device).start(name, tensors, check, move)
        return self._end(launch, blocking)

    def _end(self, launch: Launch, blocking: bool) -> Handle:
        if blocking:
            launch.wait()
            return DONE
        launch.owner = self
        return launch

    def _open_lane(self, device: torch.device) -> Lane:
        if self._lane is None:
            assert self._store is not None  # a closed host has raised
            try:
                self._lane = Lane(self._host, self._store, device)
            except RuntimeError as error:  # the peers are waiting for this rank
                self._host.abort(f"Rank {self.job_ranks[self.rank]} cannot use {device}: {error}")
                raise
            self._close_lane = weakref.finalize(self, _close, self._lane, os.getpid())
        return self._lane


def _close(lane: Lane, pid: int) -> None:
    if os.getpid() == pid:  # a forked child must not touch CUDA
        lane.close()


def _chain(parts: Sequence[Tensors]) -> list[Tensor]:
    return [tensor for part in parts for tensor in part]


def _movable(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in DTYPE_CODES


def _is_expanded(tensor: Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and not stride for size, stride in steps)


def _stand_ins(tensors: Tensors) -> list[Tensor]:
    return [_stand_in(tensor.shape, tensor.dtype) for tensor in tensors]


@lru_cache(maxsize=4096)
def _stand_in(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(*shape, 0, dtype=dtype, device="cpu")
