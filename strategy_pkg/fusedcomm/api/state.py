"""Broadcasts that put every rank in the root's state."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedcomm.backend.world import world_communicator
from fusedcomm.training import state

T = TypeVar("T")


def broadcast_parameters(
    params: torch.nn.Module | Mapping[str, Any] | Iterable[Tensor] | Iterable[tuple[str, Tensor]],
    root_rank: int = 0,
) -> None:
    """Overwrites a module, a state_dict or (named) tensors in place with the root's values."""
    if isinstance(params, torch.nn.Module):
        params = params.state_dict()
    if isinstance(params, Mapping):
        # A state_dict may also hold a module's extra state, which cannot be written in place.
        tensors = [params[key] for key in sorted(params) if isinstance(params[key], Tensor)]
    else:
        tensors = [item[1] if isinstance(item, tuple) else item for item in params]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"broadcast_parameters takes tensors, not {type(tensor).__name__}.")
    world_communicator().broadcast(tensors, root_rank, "parameters")


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int = 0) -> None:
    """Gives every rank the root's optimizer state and `param_groups` entries."""
    state.broadcast_optimizer(world_communicator(), optimizer, root_rank)


def broadcast_object(obj: T | None, root_rank: int = 0, name: str | None = None) -> T:
    """Returns the root's object, which must be picklable. Ranks must agree on `name`."""
    return state.broadcast_object(world_communicator(), obj, root_rank, name or "")
