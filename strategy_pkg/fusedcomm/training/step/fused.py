"""Has torch's fused kernel do the update of an optimizer that did not choose an implementation.

The optimizer is `fused` only between its closure and its post-hooks, and keeps its step counters
where and as it would have. So clipping, scalers, hooks and checkpoints see a plain one.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim

from fusedcomm._core import lie_alike
from fusedcomm.comm.memory import HOST, on_device
from fusedcomm.training.step.kinds import Closure, Kind, Update, evaluate

Group = dict[str, Any]

# Exact classes, since a subclass may do anything between its closure and its update.
FUSABLE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)


class FusedStep(Kind):
    """Each parameter is judged on its own, so ranks agree even if their other parameters differ."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._in_closure = False
        self._verdict: Tensor | None = None
        self.attach(optimizer)

    def withhold_if(self, verdict: Tensor) -> bool:
        """From inside the closure: leaves the update out if this is 1. False if it cannot."""
        self._verdict = verdict if self._in_closure else None
        return self._in_closure

    def run(self, optimizer: optim.Optimizer, update: Update, closure: Closure) -> Any:
        if self.encloses_hooks or torch.compiler.is_compiling():
            return update(closure)
        self._in_closure, self._verdict = True, None
        try:
            loss = evaluate(closure)
        finally:
            self._in_closure = False
        groups = optimizer.param_groups
        parts = [part for group in groups for part in _split(group, optimizer)]
        ours = (part for part in parts if part.get("fused") and not any(part is g for g in groups))
        fused = [parameter for part in ours for parameter in part["params"]]
        if (verdict := self._verdict) is not None and not _kernels_can_skip(optimizer, parts):
            if verdict:  # for which the host waits
                return loss
            verdict = None
        try:
            optimizer.param_groups = parts
            vars(optimizer).update({} if verdict is None else {"found_inf": verdict})
            with _counters_for_kernel(optimizer.state, fused, for_good=verdict is not None):
                update(None)
        finally:
            optimizer.param_groups = groups
            if verdict is not None:
                del vars(optimizer)["found_inf"]
        torch.autograd.graph.increment_version(fused)  # which the kernels leave out
        return loss


def _kernels_can_skip(optimizer: optim.Optimizer, parts: list[Group]) -> bool:
    """As they do for a GradScaler. In its first step a parameter would be left with blank state."""
    return all(
        part.get("fused") and (part.get("momentum") == 0 or optimizer.state.get(parameter))
        for part in parts
        for parameter in part["params"]
        if parameter.grad is not None
    )


def leaves_choice(group: Group) -> bool:
    """Whether the group asks for nothing that a fused kernel would do differently."""
    return (
        group.get("foreach") is None
        and not (group.get("differentiable") or group.get("capturable"))
        and not any(
            isinstance(value, Tensor)
            for value in (group["lr"], group["weight_decay"], *group.get("betas", ()))
        )
    )


def is_plain(parameter: Tensor) -> bool:
    """In half precision the kernels round less often than the plain update, which would show."""
    return (
        type(parameter) in (nn.Parameter, Tensor)
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.layout is torch.strided
        and (parameter.is_cpu or on_device(parameter))
        and is_dense(parameter)
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one block of memory, in whatever order."""
    return (
        tensor.is_contiguous()
        or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    )


def _split(group: Group, optimizer: optim.Optimizer) -> list[Group]:
    if group.get("fused") is not None or not leaves_choice(group):
        return [group]
    anywhere = not isinstance(optimizer, optim.Adagrad)  # older torch fuses it only on the host
    plain: list[Tensor] = []
    # SGD's kernel takes either only first steps, or only later ones.
    first: list[Tensor] = []
    later: list[Tensor] = []
    for parameter in group["params"]:
        if (gradient := parameter.grad) is not None:
            kept = [v for key, v in optimizer.state.get(parameter, {}).items() if key != "step"]
            alike = is_plain(parameter) and laid_out_like(parameter, gradient, *kept)
            alike = alike and (anywhere or parameter.is_cpu)
            (plain if not alike else later if kept else first).append(parameter)
    parts = (plain, None), (first, True), (later, True)
    return [group | {"params": members, "fused": fused} for members, fused in parts if members]


def laid_out_like(parameter: Tensor, *tensors: Any) -> bool:
    """The kernels walk through memory, and never look at strides."""
    return {*map(type, tensors)} == {Tensor} and lie_alike(parameter, tensors)


def new_counter(value: float) -> Tensor:
    """As torch's plain optimizers make it."""
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return torch.tensor(value, dtype=dtype, device=HOST)


@contextmanager
def _counters_for_kernel(
    state: dict[Tensor, Any], parameters: list[Tensor], for_good: bool
) -> Iterator[None]:
    """A kernel counts steps in float32 on the parameter's device, and is lent such a copy.

    It keeps that `for_good` where only the device knows whether a step has counted.
    """
    new: list[Tensor] = []
    lent: dict[torch.device, list[tuple[dict[str, Any], Tensor]]] = defaultdict(list)
    for parameter in parameters:
        entry = state.get(parameter, {})
        if (counter := entry.get("step")) is None:
            new.append(parameter)
        elif counter.device != (device := parameter.device) or counter.dtype != torch.float32:
            lent[device].append((entry, counter))
    for device, pairs in lent.items():
        copies = torch.stack([own for _, own in pairs]).float().to(device, non_blocking=True)
        for (entry, _), copy in zip(pairs, copies.unbind(), strict=True):
            entry["step"] = copy
    try:
        yield
    finally:
        for pairs in () if for_good else lent.values():
            # With a number for the 1, torch would make a tensor of it for each counter.
            torch._foreach_add_([own for _, own in pairs], new_counter(1), alpha=1)
            for entry, own in pairs:
                entry["step"] = own
        for parameter in new:
            if "step" in state.get(parameter, ()):
                state[parameter]["step"] = new_counter(1)
