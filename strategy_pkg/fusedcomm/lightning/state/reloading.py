"""Lets code that is called again build what it builds, and then loads the saved state over it.

The state is taken from the live objects just before the call, and not from the file, so that what
the program has changed since loading, such as a learning rate in `on_train_start`, stays changed.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fusedcomm.comm.memory import HOST
from fusedcomm.lightning.state import plain
from fusedcomm.lightning.state.digests import digest
from fusedcomm.lightning.state.own_state import LIGHTNINGS, restore_tensors, tensors_of

Loaded = list[tuple[Any, str]]  # attributes, by their owner and their name

REGISTRIES = ("_modules", "_parameters", "_buffers")


def copy_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What the user's hooks keep of it they may change in place later, so that part is copied."""
    theirs = {key: value for key, value in checkpoint.items() if key not in LIGHTNINGS}
    return plain.copy_containers(checkpoint) | copy.deepcopy(theirs)  # type: ignore[no-any-return]


@contextmanager
def noting_loads(owners: list[Any], loaded: Loaded) -> Iterator[None]:
    """Adds the attributes that are assigned or filled inside it, as `on_load_checkpoint` does."""

    def size(value: Any) -> int | None:
        return len(value) if isinstance(value, list | dict | set) else None

    before = [{key: (v, size(v)) for key, v in vars(owner).items()} for owner in owners]
    yield
    for owner, old in zip(owners, before, strict=True):
        loaded += [
            (owner, key)
            for key, value in vars(owner).items()
            if key not in old or old[key][0] is not value or old[key][1] != size(value)
            if key not in REGISTRIES
        ]


@contextmanager
def keeping_states(stateful: Iterable[Any], loaded: Loaded) -> Iterator[None]:
    """Of objects that have a `state_dict`, and of attributes."""
    states = [(each, copy.deepcopy(each.state_dict())) for each in stateful]
    held = ((owner, key, vars(owner)[key]) for owner, key in loaded if key in vars(owner))
    values = [(owner, key, _copy(value)) for owner, key, value in held]
    yield
    for each, state in states:
        if digest(each.state_dict()) != digest(state):
            each.load_state_dict(state)
    for owner, key, value in values:
        if plain.can_pack(value) and digest(vars(owner).get(key, owner)) != digest(value):
            owner.__dict__[key] = value


@contextmanager
def keeping_schedules(trainer: Any) -> Iterator[None]:
    """The optimizers' settings, and the schedulers, also those that the program steps by hand."""
    held = (v for o in [trainer.lightning_module, *trainer.callbacks] for v in vars(o).values())
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    schedulers += [each for each in held if isinstance(each, LRScheduler)]
    states = [(each, copy.deepcopy(each.state_dict())) for each in schedulers]
    groups = [(g, dict(g)) for each in trainer.optimizers for g in each.param_groups]
    yield
    for scheduler, state in states:
        scheduler.load_state_dict(state)
    for group, settings in groups:
        group.update(settings)


@contextmanager
def keeping_layers(module: nn.Module) -> Iterator[None]:
    """A load hook may replace a layer, but by now the optimizers hold the present one's weights."""
    tables = [vars(layer)[name] for layer in module.modules() for name in REGISTRIES]
    before = [dict(table) for table in tables]
    yield
    for table, old in zip(tables, before, strict=True):
        table.update(old)


def copy_tensors(module: nn.Module) -> dict[str, Tensor]:
    kept = module.state_dict().keys() | dict(module.named_parameters()).keys()
    return _on_host({k: v for k, v in tensors_of(module).items() if k in kept})  # type: ignore[no-any-return]


@contextmanager
def keeping_tensors(module: nn.Module, saved: dict[str, Tensor]) -> Iterator[None]:
    """Of those that a checkpoint holds. Layers that appear only now get the `saved` values."""
    tensors = copy_tensors(module)
    yield
    restore_tensors(module, saved | tensors)


@contextmanager
def keeping_optimizers(
    trainer: Any, kinds: list[str | None], saved: list[Any], complain: Callable[[list[str]], None]
) -> Iterator[None]:
    """And their schedulers, whose `saved` states serve where one of the saved kind appears."""
    old = [(each, _on_host(each.state_dict())) for each in trainer.optimizers]
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    schedules = [(type(each), copy.deepcopy(each.state_dict())) for each in schedulers]
    yield
    for optimizer, (before, state) in zip(trainer.optimizers, old, strict=False):
        if optimizer is before:
            del optimizer.param_groups[len(state["param_groups"]) :]
        if _sizes(optimizer.param_groups) != _sizes(state["param_groups"]):
            complain(
                [f"A hook has made a {type(optimizer).__name__} that the saved one does not fit."]
            )
        elif digest(optimizer.state_dict()) != digest(state):
            optimizer.load_state_dict(state)
            restore_dtypes(optimizer, state)
    for number, config in enumerate(trainer.lr_scheduler_configs):
        scheduler = config.scheduler
        if number < len(schedules) and schedules[number][0] is type(scheduler):
            scheduler.load_state_dict(schedules[number][1])
        elif kinds[number : number + 1] == [type(scheduler).__name__] and number < len(saved):
            scheduler.load_state_dict(saved[number])


def restore_dtypes(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loading casts every state to its parameter's dtype, also one that was kept in another."""
    if not {"state", "param_groups"} <= saved.keys():  # a wrapper's, in a form of its own
        return
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    for parameter, number in zip(parameters, numbers, strict=False):
        now = optimizer.state.get(parameter, {})
        for key, value in saved["state"].get(number, {}).items():
            cast = now.get(key)
            if isinstance(value, Tensor) and isinstance(cast, Tensor) and cast.dtype != value.dtype:
                now[key] = value.to(cast.device, copy=True)


def _sizes(groups: list[dict[str, Sized]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _copy(value: Any) -> Any:
    with torch.no_grad():
        return apply_to_collection(plain.copy_containers(value), Tensor, Tensor.clone)


def _on_host(value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda each: each.detach().to(HOST, copy=True))
