"""Distinct GPUs, over torch's NCCL process group."""

import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedcomm.comm.communicator import Communicator, Op
from fusedcomm.comm.cuda import system
from fusedcomm.comm.cuda.link import Link
from fusedcomm.comm.gather import allgather_object

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "average": dist.ReduceOp.AVG,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# torch ends the process when its timeout passes, so ours, which raises, must come first.
_BACKSTOP_SECONDS = 60


class NcclLink(Link):
    """torch orders each call after the current stream, and `wait` orders that stream after it."""

    name = "NCCL"
    waits_for_peers = False
    # How many calls this process has made on any NCCL link, since they all have to be launched in
    # one order. Broadcasts do not count: buffers are broadcast at every step, before forward.
    launches = 0

    def __init__(self, host: Communicator, store: dist.Store, device: torch.device) -> None:
        super().__init__(host.rank, host.size, device)
        token = allgather_object(host, secrets.token_hex(8), "naming an NCCL group")[0]
        timeout = timedelta(seconds=host.timeout + _BACKSTOP_SECONDS)
        self._aborted = False
        self._group = system.nccl_group(
            dist.PrefixStore(token, store), self.rank, self.size, timeout
        )

    def allreduce(self, flat: Tensor, op: Op) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = _OPS[op]  # type: ignore[assignment]
        _follow(self._group.allreduce([flat], options))

    def broadcast(self, flat: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._group.broadcast([flat], options).wait()

    def allgather(self, flat: Tensor) -> None:
        allgather = self._either("all_gather_single", "_allgather_base")
        _follow(allgather(flat, self.own_part(flat)))

    def alltoall(
        self, output: Tensor, received: Sequence[int], source: Tensor, sent: Sequence[int]
    ) -> None:
        alltoall = self._either("all_to_all_single", "alltoall_base")
        _follow(alltoall(output, source, list(received), list(sent), dist.AllToAllOptions()))

    def reduce_scatter(self, output: Tensor, source: Tensor, op: Op) -> None:
        options = dist.ReduceScatterOptions()
        options.reduceOp = _OPS[op]  # type: ignore[assignment]
        reduce_scatter = self._either("reduce_scatter_single", "_reduce_scatter_base")
        _follow(reduce_scatter(output, source, options))

    def abort(self, reason: str) -> None:
        if not self._aborted:
            self._aborted = True
            self._group.abort()

    def close(self, idle: bool) -> None:
        if idle and not self._aborted:
            self._group.shutdown()
        else:
            self.abort("closed")

    def _either(self, newer: str, older: str) -> Any:
        """A method that torch has renamed."""
        return getattr(self._group, newer, None) or getattr(self._group, older)


def _follow(work: Any) -> None:
    NcclLink.launches += 1
    work.wait()
