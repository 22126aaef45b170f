"""The states of torchmetrics objects, which no checkpoint holds by itself."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import data

from fusedcomm.comm import Communicator
from fusedcomm.comm.gather import allgather_object

States = dict[str, dict[str, Any]]  # by metric: its "updates", and its "values" by name

_MERGES = {data.dim_zero_sum, data.dim_zero_max, data.dim_zero_min}
_MOST_HELD = 256  # a longer list holds data


def find_metrics(module: nn.Module, callbacks: Iterable[Any]) -> dict[str, Metric]:
    """Among the module's layers, and in the attributes, lists and dicts of it and the callbacks."""
    roots = {"": module}
    for prefix, owner in [("", module), *((f"{each.state_key}.", each) for each in callbacks)]:
        for key, value in vars(owner).items():
            items: Iterable[Any] = value.items() if type(value) is dict else ()
            items = enumerate(value) if type(value) in (list, tuple) else items
            held = {key: value} | {f"{key}.{k}": v for k, v in islice(items, _MOST_HELD)}
            roots |= {prefix + k: v for k, v in held.items() if isinstance(v, nn.Module)}
    seen: set[nn.Module] = set()
    named = (each for prefix, root in roots.items() for each in root.named_modules(seen, prefix))
    return {name: metric for name, metric in named if isinstance(metric, Metric)}


def layers_outside_metrics(module: nn.Module) -> list[nn.Module]:
    inside = {
        layer for each in module.modules() if isinstance(each, Metric) for layer in each.modules()
    }
    return [layer for layer in module.modules() if layer not in inside]


def capture(metrics: dict[str, Metric]) -> States:
    """Of those that have been updated. A list's tensors do not change, so they are not copied."""
    return {
        name: {
            "updates": metric.update_count,
            "values": {
                key: value.detach().clone() if isinstance(value, Tensor) else list(value)
                for key, value in metric.metric_state.items()
            },
        }
        for name, metric in metrics.items()
        if metric.update_called
    }


def restore(
    metrics: dict[str, Metric], saved: list[States], rank: int, same_ranks: bool
) -> list[str]:
    """On other ranks than before, rank 0 carries everyone's part. Returns those that it cannot."""
    lost = []
    for name, metric in metrics.items():
        parts = [states[name] for states in saved if name in states]
        if same_ranks:
            parts = [saved[rank][name]] if name in saved[rank] else []
        if not parts:
            continue
        merged = {
            key: _merge(metric, key, [p["values"][key] for p in parts])
            for key in parts[0]["values"]
        }
        lost += [name] * any(value is None for value in merged.values())
        metric.reset()
        if same_ranks or rank == 0:
            for key, value in merged.items():
                _set(metric, key, parts[0]["values"][key] if value is None else value)
            metric._update_count = sum(part["updates"] for part in parts)
    return lost


def even_out_lists(comm: Communicator, metrics: dict[str, Metric], label: str) -> None:
    """A collective. Adds empty tensors, so that ranks with fewer batches can join in a sync."""
    lists = {
        (name, key): value
        for name, metric in metrics.items()
        for key, value in metric.metric_state.items()
        if isinstance(value, list) and metric.sync_on_compute
    }
    mine = {
        place: (len(items), items[0].shape, items[0].dtype)
        for place, items in lists.items()
        if items and isinstance(items[0], Tensor)
    }
    everyone = allgather_object(comm, mine, label)
    for (name, key), items in lists.items():
        forms = [theirs[name, key] for theirs in everyone if (name, key) in theirs]
        metric, joined = metrics[name], metrics[name]._reductions[key] is data.dim_zero_cat
        if forms and (joined or forms[0][1]):
            (_, shape, dtype), wanted = forms[0], 1 if joined else max(form[0] for form in forms)
            filler = torch.empty(0, *shape[1:], dtype=dtype, device=metric.device)
            items.extend([filler] * (wanted - len(items)))
            metric._update_count = metric.update_count or 1


def _merge(metric: Metric, key: str, values: list[Any]) -> Any:
    reduction: Any = metric._reductions[key]
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], list):
        return [item for items in values for item in items]
    if reduction is data.dim_zero_cat:
        return reduction(values)
    return reduction(torch.stack(values)) if reduction in _MERGES else None


def _set(metric: Metric, key: str, value: Any) -> None:
    def moved(item: Any) -> Any:
        return item.to(metric.device, copy=True) if isinstance(item, Tensor) else item

    setattr(metric, key, list(map(moved, value)) if isinstance(value, list) else moved(value))
