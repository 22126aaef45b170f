"""Splits nested batches and joins them again. torch's own split, copy and cat carry gradients."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

Device = torch.device | str | int  # an integer is a GPU's index


def as_device(device: Device) -> torch.device:
    return torch.device(device)


def scatter(inputs: Any, devices: Sequence[Device], dim: int = 0) -> list[Any]:
    """One part per device, or fewer for a smaller batch. What has no dimensions goes to all."""
    if not devices:
        raise ValueError("scatter needs at least one device.")
    sizes: list[int] = []
    _map(lambda leaf: sizes.append(leaf.size(dim)) if _is_batched(leaf) else leaf, inputs)
    count = max(1, min([len(devices), *sizes]))
    splits: dict[Tensor, tuple[Tensor, ...]] = {}

    def part(number: int) -> Any:
        def of(leaf: Any) -> Any:
            if _is_batched(leaf):
                if leaf not in splits:
                    splits[leaf] = leaf.tensor_split(count, dim)
                leaf = splits[leaf][number]
            # A copy even on the same device, so that replicas may write to their inputs at once.
            device = as_device(devices[number])
            return leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf

        return _map(of, inputs)

    return [part(number) for number in range(count)]


def gather(outputs: Sequence[Any], device: Device, dim: int = 0) -> Any:
    """Joins tensors along `dim`. Scalars stack, and other values must be the same in each part."""
    if not outputs:
        raise ValueError("gather needs at least one output.")

    def join(*leaves: Any) -> Any:
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            moved = [leaf.to(as_device(device)) for leaf in leaves]
            return torch.cat(moved, dim) if moved[0].ndim else torch.stack(moved)
        if any(isinstance(leaf, Tensor) or leaf != leaves[0] for leaf in leaves):
            raise ValueError(f"gather cannot join {[_brief(leaf) for leaf in leaves]}.")
        return leaves[0]

    return _map(join, *outputs)


def move(value: Any, device: Device) -> Any:
    return _map(
        lambda leaf: leaf.to(as_device(device)) if isinstance(leaf, Tensor) else leaf, value
    )


def _is_batched(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def _brief(leaf: Any) -> Any:
    return f"a tensor of shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else leaf


def _children(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, MutableMapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _map(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies `function` to the leaves at each place in equally shaped structures."""
    children = _children(first)
    if children is None or isinstance(first, torch.Size):
        return function(first, *others)
    theirs = [_children(other) or {} for other in others]
    if any(each.keys() != children.keys() for each in theirs):
        keys = [list(each) for each in (children, *theirs)]
        raise ValueError(f"The parts differ in structure: one level has the keys {keys}.")
    mapped = {k: _map(function, v, *(each[k] for each in theirs)) for k, v in children.items()}
    if isinstance(first, list | tuple):
        return getattr(type(first), "_make", type(first))(list(mapped.values()))
    result = copy.copy(first)
    for key, value in mapped.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # also for a frozen dataclass
    return result
