"""Waiting for named ops, and the ones that take no dense tensor."""

import pickle
from typing import Any, TypeVar

from torch import Tensor

from fusedcomm.api.process_sets import ProcessSet, global_process_set, team_of
from fusedcomm.comm.gather import as_tensor
from fusedcomm.ops.convention import OURS
from fusedcomm.ops.movements import AllGather, Barrier, gathered_rows
from fusedcomm.ops.negotiator import JOIN
from fusedcomm.ops.pending import NamedOp, PendingOp
from fusedcomm.ops.reductions import Average, ReduceOp, op_name
from fusedcomm.ops.sparse import PendingSparse, start_sparse_allreduce

T = TypeVar("T")


def poll(handle: PendingOp) -> bool:
    """Whether `synchronize` would return or raise without waiting for another rank."""
    return _checked(handle).done()


def synchronize(handle: PendingOp) -> Any:
    """Waits for an asynchronous op, and returns what its blocking form would have."""
    return _checked(handle).result()


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank of the set has called it, or has joined."""
    PendingOp(
        NamedOp(team_of(process_set).engine, Barrier(), "<barrier>"), [], attended=True
    ).result()


def join(device: int = -1) -> int:
    """Waits until all ranks have called it, and returns the last one to do so.

    Meanwhile this rank adds nothing to the others' allreduces and allgathers, though an average
    still divides by `size()`. `device` is ignored, since each op says where its tensors are.
    """
    call = NamedOp(
        team_of(global_process_set).engine, Barrier(), JOIN, present=lambda _, ranks: ranks
    )
    return int(PendingOp(call, [], attended=True).result()[-1])


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Every rank's object, in rank order. A rank that has joined is left out."""

    def unpickle(outputs: list[Tensor], extents: Any) -> list[T]:
        parts = outputs[0].split(gathered_rows(extents, 0))
        return [pickle.loads(part.numpy().tobytes()) for part in parts if len(part)]

    call = NamedOp(team_of(process_set).engine, AllGather("an object"), name, present=unpickle)
    message = as_tensor(bytearray(pickle.dumps(obj)))
    objects: list[T] = PendingOp(call, [message], attended=True).result()
    return objects


def sparse_allreduce_async(
    tensor: Tensor,
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
) -> PendingSparse:
    """Sums or averages sparse COO tensors. Synchronize the handle, or call it."""
    return start_sparse_allreduce(team_of(process_set).engine, tensor, name, op_name(op), OURS)


def _checked(handle: PendingOp) -> PendingOp:
    if not isinstance(handle, PendingOp):
        raise ValueError(f"Expected the handle of an asynchronous op, not {type(handle).__name__}.")
    return handle
