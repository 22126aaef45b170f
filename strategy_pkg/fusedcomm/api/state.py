"""Broadcasts that put every rank in the root's state."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedcomm.api.process_sets import ProcessSet, global_process_set, team_of
from fusedcomm.backend.world import world_communicator
from fusedcomm.comm import Communicator
from fusedcomm.ops.movements import local_root
from fusedcomm.training import state

T = TypeVar("T")


def broadcast_parameters(
    params: torch.nn.Module | Mapping[str, Any] | Iterable[Tensor] | Iterable[tuple[str, Tensor]],
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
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
    comm = _communicator(process_set)
    comm.broadcast(tensors, local_root(comm, root_rank), "parameters")


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int = 0,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's optimizer state and `param_groups` entries.

    `model` is accepted as Horovod does, but is not needed, even with sparse gradients.
    """
    comm = _communicator(process_set)
    state.broadcast_optimizer(comm, optimizer, local_root(comm, root_rank))


def broadcast_object(
    obj: T | None,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Returns the root's object, which must be picklable. Ranks must agree on `name`."""
    comm = _communicator(process_set)
    return state.broadcast_object(comm, obj, local_root(comm, root_rank), name or "")


def _communicator(process_set: ProcessSet) -> Communicator:
    """The default group serves without `init`."""
    return world_communicator() if process_set is global_process_set else team_of(process_set).comm
