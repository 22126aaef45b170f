"""torch's ProcessGroup interface, translated to a Communicator."""

import contextlib
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fusedcomm._torch_private import PythonProcessGroup
from fusedcomm.backend.work import Notifier, Work
from fusedcomm.comm import CommError, Communicator, Handle, Op, connect

_OPS: dict[int, Op] = {
    int(dist.ReduceOp.SUM): "sum",
    int(dist.ReduceOp.AVG): "average",
    int(dist.ReduceOp.PRODUCT): "product",
    int(dist.ReduceOp.MIN): "min",
    int(dist.ReduceOp.MAX): "max",
    int(dist.ReduceOp.BAND): "band",
    int(dist.ReduceOp.BOR): "bor",
    int(dist.ReduceOp.BXOR): "bxor",
}


def create(options: Any, backend_options: Any = None) -> "ProcessGroup":
    """What `init_process_group` and `new_group` call."""
    job_ranks = list(options.global_ranks_in_group or range(options.group_size))
    timeout = options.timeout.total_seconds()
    return ProcessGroup(connect(options.store, options.group_rank, job_ranks, timeout))


class ProcessGroup(PythonProcessGroup):
    """A call whose options say that it is not asynchronous runs on the spot and returns None."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self.comm = comm
        self._notifier = Notifier()
        self._close = weakref.finalize(self, _close, comm, self._notifier)

    def getBackendName(self) -> str:
        return "fusedcomm"

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        blocking = _blocking(opts)
        handle = self.comm.allreduce(tensors, self._op(opts), "", blocking)
        return None if blocking else self._work(handle, tensors)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        blocking = _blocking(opts)
        handle = self.comm.broadcast(tensors, opts.rootRank if opts else 0, "", blocking)
        return None if blocking else self._work(handle, tensors)

    def allgather(  # type: ignore[override]
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        blocking = _blocking(opts)
        handle = self.comm.allgather(list(zip(*outputs, strict=True)), inputs, "", blocking)
        return None if blocking else self._work(handle, [t for part in outputs for t in part])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        blocking = _blocking(opts)
        handle = self.comm.allgather(self._parts(output, input), [input], "", blocking)
        return None if blocking else self._work(handle, [output])

    def reduce_scatter(  # type: ignore[override]
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Any:
        blocking = _blocking(opts)
        by_rank = list(zip(*inputs, strict=True))
        handle = self.comm.reduce_scatter(outputs, by_rank, self._op(opts), "", blocking)
        return None if blocking else self._work(handle, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        blocking = _blocking(opts)
        by_rank = self._parts(input, output)
        handle = self.comm.reduce_scatter([output], by_rank, self._op(opts), "", blocking)
        return None if blocking else self._work(handle, [output])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        blocking = _blocking(opts)
        handle = self.comm.alltoall([[t] for t in outputs], [[t] for t in inputs], "", blocking)
        return None if blocking else self._work(handle, outputs)

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
        if not _blocking(opts):
            return self._work(self.comm.barrier(blocking=False), [])
        if opts.timeout > timedelta(0):
            self._work(self.comm.barrier(blocking=False), []).wait(opts.timeout)
        else:
            self.comm.barrier()
        return None

    def shutdown(self) -> None:
        with contextlib.suppress(CommError):
            self.comm.drain()
        self._close()

    def abort(self) -> None:
        self._close()

    def _work(self, handle: Handle, outputs: list[Tensor]) -> Work:
        return Work(self.comm, handle, outputs, self._notifier)

    def _op(self, opts: Any) -> Op:
        if opts is None:
            return "sum"
        op = _OPS.get(opts.reduceOp.op.value)
        if op is None:
            raise ValueError(f"fusedcomm has no {opts.reduceOp.op} (on rank {self.comm.rank}).")
        return op

    def _parts(self, whole: Tensor, part: Tensor) -> list[list[Tensor]]:
        """One view of `whole` per rank, each in the shape of `part`."""
        try:
            return [[view] for view in whole.detach().view(self.comm.size, *part.shape).unbind()]
        except RuntimeError:
            raise ValueError(
                f"On rank {self.comm.rank}, a tensor of shape {list(whole.shape)} cannot be cut "
                f"into {self.comm.size} parts of shape {list(part.shape)}."
            ) from None


def _blocking(opts: Any) -> bool:
    return opts is not None and not opts.asyncOp


def _close(comm: Communicator, notifier: Notifier) -> None:
    comm.close()
    notifier.close()
