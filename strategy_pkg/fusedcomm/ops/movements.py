"""The named ops that only move data."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedcomm.comm import Communicator
from fusedcomm.ops.request import Collective, Description, Request


@dataclass
class AllGather(Collective):
    """A request's extent is the number of rows in each of its tensors."""

    contents: str = "tensors"  # which ranks agree on, so that none misreads another's rows

    kind = "allgather"
    rows_may_differ = True

    def prepare(self, comm: Communicator, tensors: list[Tensor], in_place: bool) -> Request:
        tensors = [torch.atleast_1d(tensor) for tensor in tensors]
        return Request(self, tensors, [], [len(tensor) for tensor in tensors])

    def stand_in(self, descriptions: Sequence[Description]) -> Request:
        empty = [
            torch.empty([size or 0 for size in shape], dtype=getattr(torch, dtype), device=device)
            for dtype, shape, device in descriptions
        ]
        return Request(self, empty, [])

    def transfer(self, comm: Communicator, requests: Sequence[Request], label: str) -> None:
        parts = [
            _add_output(request, tensor, gathered_rows(request.extents, index))
            for request in requests
            for index, tensor in enumerate(request.inputs)
        ]
        inputs = [tensor for request in requests for tensor in request.inputs]
        comm.allgather(list(zip(*parts, strict=True)), inputs, label)


class AllToAll(Collective):
    """Takes one tensor. A request's extent is the number of rows that it sends to each rank."""

    kind = "alltoall"
    rows_may_differ = True
    __slots__ = ("splits",)  # which keeps it out of the attributes that ranks must agree on

    def __init__(self, splits: Tensor | Sequence[int] | None = None) -> None:
        self.splits = splits

    def prepare(self, comm: Communicator, tensors: list[Tensor], in_place: bool) -> Request:
        if tensors[0].dim() == 0:
            raise ValueError("a scalar has no rows to send")
        rows = len(tensors[0])
        if self.splits is None:
            if rows % comm.size:
                raise ValueError(f"{rows} rows do not divide among {comm.size} ranks; pass splits")
            return Request(self, tensors, [], [rows // comm.size] * comm.size)
        splits = torch.as_tensor(self.splits).tolist()
        counts = isinstance(splits, list) and all(type(n) is int and n >= 0 for n in splits)
        if not counts or len(splits) != comm.size or sum(splits) != rows:
            raise ValueError(
                f"splits must be {comm.size} counts that add up to the {rows} rows, not {splits}"
            )
        return Request(self, tensors, [], splits)

    def transfer(self, comm: Communicator, requests: Sequence[Request], label: str) -> None:
        sent = [request.inputs[0].split(request.extent) for request in requests]
        received = [
            _add_output(request, request.inputs[0], gathered_rows(request.extents, comm.rank))
            for request in requests
        ]
        comm.alltoall(list(zip(*received, strict=True)), list(zip(*sent, strict=True)), label)


@dataclass
class Broadcast(Collective):
    root_rank: int  # in the job

    kind = "broadcast"

    def prepare(self, comm: Communicator, tensors: list[Tensor], in_place: bool) -> Request:
        if local_root(comm, self.root_rank) == comm.rank:
            outputs = tensors if in_place else [tensor.clone() for tensor in tensors]
        else:
            outputs = tensors if in_place else [torch.empty_like(tensor) for tensor in tensors]
        return Request(self, outputs, outputs)

    def fusion_key(self, request: Request) -> Hashable:
        return self.kind, self.root_rank

    def transfer(self, comm: Communicator, requests: Sequence[Request], label: str) -> None:
        tensors = [output for request in requests for output in request.outputs]
        comm.broadcast(tensors, local_root(comm, self.root_rank), label)


@dataclass
class Barrier(Collective):
    kind = "barrier"

    def prepare(self, comm: Communicator, tensors: list[Tensor], in_place: bool) -> Request:
        return Request(self, [], [])

    def stand_in(self, descriptions: Sequence[Description]) -> Request:
        return Request(self, [], [])

    def transfer(self, comm: Communicator, requests: Sequence[Request], label: str) -> None:
        """Agreeing on the op was the barrier."""


def local_root(comm: Communicator, root_rank: int) -> int:
    if root_rank not in comm.job_ranks:
        raise ValueError(f"root_rank must be one of {list(comm.job_ranks)}, not {root_rank!r}")
    return comm.job_ranks.index(root_rank)


def gathered_rows(extents: Sequence[Sequence[int] | None], index: int) -> list[int]:
    """How many rows come from each rank, given where in an extent to look."""
    return [0 if extent is None else extent[index] for extent in extents]


def _add_output(request: Request, like: Tensor, rows: list[int]) -> Sequence[Tensor]:
    """Returns the new output's part for each rank."""
    # The thread that runs this may be serving another, which is not in inference mode.
    with torch.inference_mode(False):
        output = torch.empty(sum(rows), *like.shape[1:], dtype=like.dtype, device=like.device)
    request.outputs.append(output)
    return output.split(rows)  # type: ignore[no-any-return]
