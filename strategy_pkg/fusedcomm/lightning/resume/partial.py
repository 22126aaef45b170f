"""What a checkpoint in the middle of things interrupts: gradients and metrics that accumulate."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from fusedcomm.comm import Communicator
from fusedcomm.comm.gather import allgather_object
from fusedcomm.training.state import gather_object

Gradients = dict[str, Tensor]

# Past this, the ranks' gradients are saved as their mean, which resumes within rounding.
_EACH_RANK_BYTES = 256 * 2**20
_COMBINE = {"min": torch.minimum, "max": torch.maximum}


def collect_gradients(comm: Communicator, module: nn.Module) -> list[Gradients]:
    """A collective. Rank 0 gets one set for each rank, or one for all."""
    parameters = dict(module.named_parameters())
    mine = {name: p.grad.detach() for name, p in parameters.items() if p.grad is not None}
    if comm.size * sum(p.nbytes for p in parameters.values()) <= _EACH_RANK_BYTES:
        return gather_object(comm, {k: g.cpu() for k, g in mine.items()}, "unfinished gradients")
    names = sorted(set().union(*allgather_object(comm, set(mine), "unfinished gradients")))
    means = {name: torch.zeros_like(parameters[name]) for name in names}
    for name, gradient in mine.items():
        means[name] += gradient
    comm.allreduce(list(means.values()), "average", "unfinished gradients")
    return [means]


def restore_gradients(
    comm: Communicator, module: nn.Module, sets: list[Gradients], scale: float
) -> None:
    own = [sets[comm.rank]] if len(sets) == comm.size else sets
    for name, parameter in module.named_parameters():
        parts = [gradients[name] for gradients in own if name in gradients]
        if parts:
            parameter.grad = (reduce(torch.add, parts) * (scale / len(own))).to(parameter.device)


def share_out_metrics(
    saved: list[dict[str, Any]], rank: int, size: int
) -> dict[str, tuple[dict[str, Any], bool]]:
    """Each metric's entry for this rank, and whether the rank starts it empty."""
    if len(saved) == size:
        return {key: (entry, False) for key, entry in saved[rank].items()}
    shared = {}
    for key, entry in saved[0].items():
        if entry["sync_dist"]:  # rank 0 carries everyone's total
            parts = [theirs[key] for theirs in saved if key in theirs]
            value = reduce(_COMBINE.get(entry["op"], torch.add), [part["value"] for part in parts])
            count = None if entry["count"] is None else sum(part["count"] for part in parts)
            entry = entry | {"value": value, "count": count}
        shared[key] = entry, entry["sync_dist"] and rank != 0
    return shared
