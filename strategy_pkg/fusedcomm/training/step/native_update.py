"""Puts a block's step under SGD, Adam or AdamW into the terms of the native kernel.

The state is torch's own, key for key, so either implementation can take the next step.
"""

import math
from typing import Any

import torch
from torch import Tensor, optim

from fusedcomm._core import Rule
from fusedcomm.training.step.fused import Group, laid_out_like, leaves_choice, new_counter


def has_rule(optimizer: optim.Optimizer, group: Group) -> bool:
    return (
        type(optimizer) in (optim.SGD, optim.Adam, optim.AdamW)
        and group.get("fused") is not False
        and leaves_choice(group)
        and not hasattr(optimizer, "found_inf")  # a scaler leaves skipping to a fused optimizer
    )


def next_step(
    group: Group, state: dict[str, Any], block: Tensor, scale: float
) -> tuple[Rule, list[Tensor]]:
    """Counts the step. Returns its rule, for gradients times `scale`, and its moments."""
    scale = -scale if group["maximize"] else scale
    rate, decay = group["lr"], group["weight_decay"]
    if "betas" not in group:
        momentum = group["momentum"]
        take = 1 if state.get("momentum_buffer") is None else 1 - group["dampening"]
        moments = _moments(state, block, ["momentum_buffer"] if momentum else [])
        return Rule(scale, decay, 1, rate, momentum, take, group["nesterov"]), moments
    if "step" not in state:
        state["step"] = new_counter(0)
    step = state["step"].item() + 1
    state["step"].fill_(step)
    first, second = group["betas"]
    penalty, shrink = (0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1)
    rule = Rule(
        *(scale, penalty, shrink, rate / (1 - first**step), first, 1 - first),
        adam=True,
        keep_square=second,
        root_scale=1 / math.sqrt(1 - second**step),
        epsilon=group["eps"],
    )
    keys = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + bool(group["amsgrad"])]
    return rule, _moments(state, block, keys)


def _moments(state: dict[str, Any], block: Tensor, keys: list[str]) -> list[Tensor]:
    for key in keys:
        if state.get(key) is None:
            state[key] = torch.zeros_like(block)
        elif not laid_out_like(block, state[key]):
            state[key] = torch.empty_like(block).copy_(state[key])
    return [state[key] for key in keys]
