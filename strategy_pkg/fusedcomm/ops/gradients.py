"""The backward pass of each named op, which is made of named ops.

True gradients are those of the sum of all ranks' losses. Horovod 0.28's differ: they are `size`
times smaller for allgather and broadcast, `size` times larger for reducescatter, and every
allreduce applies its own op to the gradients. For Adasum both conventions do the last.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedcomm.comm import Communicator, Op
from fusedcomm.ops.movements import AllGather, AllToAll, Broadcast, gathered_rows
from fusedcomm.ops.reductions import AllReduce, ReduceScatter
from fusedcomm.ops.request import Collective

Run = Callable[[Collective, Sequence[Tensor]], list[Tensor]]

_FOLDS: dict[Op, Callable[[Tensor, int], Tensor]] = {
    "min": torch.amin,
    "max": torch.amax,
    "product": torch.prod,
}


class Forward(NamedTuple):
    collective: Collective
    comm: Communicator
    extents: Sequence[Any]
    shapes: Sequence[torch.Size]  # of the inputs


def needs_inputs(collective: Collective) -> bool:
    return isinstance(collective, AllReduce) and collective.op in _FOLDS


def input_gradients(
    forward: Forward, run: Run, gradients: Sequence[Tensor], inputs: Sequence[Tensor], true: bool
) -> Sequence[Tensor | None]:
    collective, comm, extents, shapes = forward
    pooled = AllReduce("sum" if true else "average")
    match collective:
        case AllReduce(op) if true and op in _FOLDS:
            return _of_fold(forward, collective, run, gradients, inputs)
        case AllReduce():
            return run(collective, gradients)
        case ReduceScatter(op, before, after):
            factor = before * after * (1 if true else comm.size)
            factor /= comm.size if op == "average" else 1
            return [whole * factor for whole in run(AllGather(), gradients)]
        case AllGather():
            return [
                total.split(gathered_rows(extents, index))[comm.rank].reshape(shapes[index])
                for index, total in enumerate(run(pooled, gradients))
            ]
        case Broadcast(root_rank):
            totals = run(pooled, gradients)
            is_root = comm.job_ranks[comm.rank] == root_rank
            # Zeros that stay in the graph, so that all ranks take part in a second derivative.
            return [
                total.where(total.new_full((), is_root, dtype=torch.bool), 0) for total in totals
            ]
        case AllToAll():
            return run(AllToAll(gathered_rows(extents, comm.rank)), gradients)
    raise NotImplementedError(f"{collective.kind} has no gradient")


def _of_fold(
    forward: Forward,
    fold: AllReduce,
    run: Run,
    gradients: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> list[Tensor | None]:
    """Repeats the fold on every rank's inputs, and lets torch differentiate that."""
    totals = run(AllReduce("sum"), gradients)
    stacks = run(AllGather(), [tensor[None] for tensor in inputs])
    me = sum(extent is not None for extent in forward.extents[: forward.comm.rank])
    found: list[Tensor | None] = []
    for stack, total in zip(stacks, totals, strict=True):
        if not (stack.is_floating_point() or stack.is_complex()):
            found.append(None)
            continue
        twice = torch.is_grad_enabled()
        with torch.enable_grad():
            stack = stack if stack.requires_grad else stack.requires_grad_()
            result = _FOLDS[fold.op](stack * fold.prescale_factor, 0) * fold.postscale_factor
            found.append(torch.autograd.grad(result, stack, total, create_graph=twice)[0][me])
    return found
