"""Copies of a module through which gradients flow back to it."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusedcomm.parallel.batches import Device, as_device

M = TypeVar("M", bound=nn.Module)

_TABLES = ("_parameters", "_buffers", "_modules")  # where nn.Module keeps its members


def replicate(module: M, devices: Sequence[Device]) -> list[M]:
    """Each has its own parameters and buffers, and shares the module's other attributes."""
    return [_replica(module, as_device(device), {}) for device in devices]


def _replica(member: Any, device: torch.device, made: dict[int, Any]) -> Any:
    """`made` holds each member's one copy, which is what keeps tied weights tied."""
    if member is None or id(member) in made:
        return made.get(id(member))
    if isinstance(member, Tensor):
        made[id(member)] = member.to(device, copy=True)
        return made[id(member)]
    if isinstance(member, torch.jit.ScriptModule):
        raise TypeError("replicate cannot copy a TorchScript module. Pass the original module.")
    replica = made[id(member)] = object.__new__(type(member))
    vars(replica).update(vars(member))
    for name, value in vars(member).items():
        if name in _TABLES:
            vars(replica)[name] = {key: _replica(v, device, made) for key, v in value.items()}
        elif getattr(value, "__self__", None) is member:  # such as a forward set on the instance
            vars(replica)[name] = value.__func__.__get__(replica)
    return replica
