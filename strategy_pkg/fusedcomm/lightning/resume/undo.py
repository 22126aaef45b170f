"""Runs hooks once more, so that what they set is there and what they count is counted once."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fusedcomm.lightning.resume import plain
from fusedcomm.lightning.resume.digests import digest
from fusedcomm.lightning.resume.own_state import restore_tensors, tensors_of

Attributes = dict[str, dict[str, Any]]  # by the name of the module that has them

_HPARAMS = "(hparams)"


def attributes_of(module: Any) -> Attributes:
    return {name: dict(table) for name, table in _tables(module).items()}


def changed_numbers(before: Attributes, after: Attributes) -> Attributes:
    """The numbers, strings and flags that differ, with their values `after`."""
    found = {}
    for name, now in after.items():
        old = before.get(name, now)
        changed = {k: v for k, v in now.items() if k not in old or old[k] is not v}
        # A flag beside a new object may say that the object exists, which it will not on a resume.
        guards = bool if not all(map(plain.is_scalar, changed.values())) else ()
        found[name] = {
            key: value
            for key, value in changed.items()
            if plain.is_scalar(value) and not isinstance(value, guards)
            if key not in old or not plain.is_scalar(old[key]) or old[key] != value
        }
    return {name: values for name, values in found.items() if values}


def merge_attributes(older: Attributes, newer: Attributes) -> Attributes:
    return {name: older.get(name, {}) | newer.get(name, {}) for name in older | newer}


def set_attributes(module: Any, values: Attributes) -> None:
    for name, table in _tables(module).items():
        table.update(values.get(name, {}))


@contextmanager
def noting_loads(owners: list[Any], loaded: list[tuple[Any, str]]) -> Iterator[None]:
    """Adds to `loaded` the attributes that are assigned inside it, as `on_load_checkpoint` does."""
    before = [dict(vars(owner)) for owner in owners]
    yield
    for owner, old in zip(owners, before, strict=True):
        loaded += [(owner, k) for k, v in vars(owner).items() if k not in old or old[k] is not v]


@contextmanager
def undoing(
    stateful: Iterable[Any],
    attributes: list[tuple[Any, str]],
    module: nn.Module | None = None,
    optimizers: Iterable[Any] | None = None,
) -> Iterator[None]:
    """Afterwards puts back these objects' states and these attributes, and the module's buffers.

    Given `optimizers`, also their settings and the module's weights.
    """
    states = [(each, copy.deepcopy(each.state_dict())) for each in stateful]
    values = [(o, k, plain.copy_containers(vars(o)[k])) for o, k in attributes if k in vars(o)]
    tensors: dict[str, Tensor] = {}
    if module is not None and optimizers is None:
        tensors = {name: buffer.clone() for name, buffer in module.named_buffers()}
    elif module is not None:
        kept = module.state_dict().keys() | dict(module.named_parameters()).keys()
        tensors = {
            k: t.detach().to("cpu", copy=True) for k, t in tensors_of(module).items() if k in kept
        }
    settings = [
        (each, list(each.param_groups), plain.copy_containers(each.param_groups), dict(each.state))
        for each in optimizers or ()
    ]
    try:
        yield
    finally:
        for each, state in states:
            if digest(each.state_dict()) != digest(state):
                each.load_state_dict(state)
        for owner, name, value in values:
            vars(owner)[name] = value
        if module is not None:
            restore_tensors(module, tensors)
        for optimizer, groups, contents, state in settings:
            optimizer.param_groups[:] = groups
            optimizer.state.update(state)
            for group, content in zip(groups, contents, strict=True):
                group.update(content)


def _tables(module: Any) -> dict[str, dict[str, Any]]:
    tables = {name: vars(layer) for name, layer in module.named_modules()}
    hparams = getattr(module, "hparams", None)
    return tables | ({_HPARAMS: hparams} if isinstance(hparams, dict) else {})
