"""Each collective's arguments and meaning, once. api/forms.py derives the public functions."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedcomm.api.process_sets import ProcessSet, global_process_set, team_of
from fusedcomm.comm.memory import HOST
from fusedcomm.ops.compression import Compression, Compressor
from fusedcomm.ops.convention import Convention
from fusedcomm.ops.movements import AllGather, AllToAll, Broadcast, gathered_rows
from fusedcomm.ops.pending import NamedOp
from fusedcomm.ops.reductions import AllReduce, Average, ReduceOp, ReduceScatter, Sum, op_name


def allreduce(
    convention: Convention,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> NamedOp:
    """Combines the ranks' tensors with `op`, which is Average unless `average` is False."""
    if average is not None:
        if op is not None:
            raise ValueError("Pass either op or average, not both.")
        if convention.pedantic:
            warnings.warn("average= is deprecated; pass op=.", DeprecationWarning, stacklevel=3)
        op = Average if average else Sum
    word = "average" if op is None else op_name(op)
    collective = AllReduce(word, float(prescale_factor), float(postscale_factor))
    return NamedOp(team_of(process_set).engine, collective, name, compression)


def allgather(
    convention: Convention, name: str | None = None, process_set: ProcessSet = global_process_set
) -> NamedOp:
    """Joins the ranks' tensors along the first dimension, in which alone they may differ."""
    return NamedOp(team_of(process_set).engine, AllGather(), name)


def broadcast(
    convention: Convention,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> NamedOp:
    """Gives every rank the values of `root_rank`, which counts in the job and not in the set."""
    return NamedOp(team_of(process_set).engine, Broadcast(operator.index(root_rank)), name)


def alltoall(
    convention: Convention,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> NamedOp:
    """Sends `splits[r]` rows to rank r, or an equal share, and joins the rows that arrive.

    With `splits`, the result is a pair whose second item counts the rows from each rank.
    """
    engine = team_of(process_set).engine

    def with_counts(outputs: list[Tensor], extents: Sequence[Any]) -> tuple[Tensor, Tensor]:
        counts = gathered_rows(extents, engine.channel.rank)
        return outputs[0], torch.tensor(counts, dtype=torch.int32, device=HOST)

    return NamedOp(engine, AllToAll(splits), name, present=None if splits is None else with_counts)


def reducescatter(
    convention: Convention,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> NamedOp:
    """Sums or averages the ranks' tensors, and gives each rank its share of the rows."""
    collective = ReduceScatter(op_name(op), float(prescale_factor), float(postscale_factor))
    return NamedOp(team_of(process_set).engine, collective, name, compression)
