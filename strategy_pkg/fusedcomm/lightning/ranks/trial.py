"""Tries the user's step on a stand-in for the module, so that nothing of the user's changes."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from fusedcomm.backend.world import collectives_started
from fusedcomm.comm.memory import HOST
from fusedcomm.lightning.mixins import overriding
from fusedcomm.lightning.ranks.cutting import cut
from fusedcomm.lightning.state import randomness
from fusedcomm.lightning.state.metric_states import layers_outside_metrics
from fusedcomm.lightning.state.own_state import tensors_of
from fusedcomm.lightning.state.weightless import Updates

Step = Callable[[Any, Any], Any]  # runs training_step on this module and this batch

_MOST_LONE_ROWS = 3


def communicates(module: nn.Module, step: Step, batch: Any) -> bool:
    """A collective if it does."""
    before = collectives_started()
    with _trying(module) as run, suppress(Exception):
        try:
            run(step, batch, True)
        except Exception:  # as when a forward hook fills in the module itself
            if collectives_started() == before:
                run(partial(_on_the_module, module, step), batch, True)
    return collectives_started() != before


def _on_the_module(module: Any, step: Step, _: Any, batch: Any) -> None:
    updates = Updates(layer for layer in module.modules() if isinstance(layer, Metric))
    old = {k: copy.copy(v) if type(v) is list else v for k, v in vars(module).items()}
    try:
        with overriding(module, log=_ignore, log_dict=_ignore, print=_ignore):
            step(module, batch)
    finally:
        updates.take_back()
        vars(module).update(old)


def cutting_changes_loss(
    module: nn.Module, step: Step, batch: Any, rows: int, weight_key: str | None
) -> bool:
    """Whether the pieces' mean loss is provably another than the whole batch's."""
    with _trying(module) as run:

        def loss_of(piece: range) -> tuple[Tensor, float]:
            output = run(step, cut(batch, piece, rows), False)
            loss = output["loss"] if isinstance(output, Mapping) else output
            return loss.detach(), float(output[weight_key]) if weight_key else len(piece)

        try:
            streams = randomness.capture(device=module.device)  # type: ignore[arg-type]
            whole, _ = loss_of(range(rows))
            draws = not randomness.same(streams, randomness.capture(device=module.device))  # type: ignore[arg-type]
        except Exception:
            return False
        # Uneven pieces, since two halves may happen to hold equally many tokens.
        edges = sorted({*range(min(rows, _MOST_LONE_ROWS + 1)), rows})
        try:
            parts = [loss_of(range(a, b)) for a, b in pairwise(edges)]
        except Exception:
            return not _takes_halves(loss_of, rows, whole, draws)
        return not draws and not _agree(whole, parts)


def _takes_halves(loss_of: Any, rows: int, whole: Tensor, draws: bool) -> bool:
    """For a step that refuses a single sample."""
    with suppress(Exception):
        halves = [loss_of(range(rows // 2)), loss_of(range(rows // 2, rows))]
        return draws or _agree(whole, halves)
    return False


def _agree(whole: Tensor, parts: list[tuple[Tensor, float]]) -> bool:
    total = sum(weight for _, weight in parts)
    mean = sum(float(loss) * weight for loss, weight in parts if weight) / (total or 1)
    return math.isclose(mean, float(whole), rel_tol=torch.finfo(whole.dtype).eps ** (2 / 3))


@contextmanager
def _trying(module: Any) -> Iterator[Callable[[Step, Any, bool], Any]]:
    """The stand-in shares the parameters, so those that a step edits are put back after each."""
    kept = [(t, t.detach().to(HOST, copy=True)) for t in tensors_of(module).values()]

    def run(step: Step, batch: Any, trains: bool) -> Any:
        stand_in = _stand_in(module)
        try:
            return step(stand_in if trains else stand_in.eval(), copy.deepcopy(batch))
        finally:
            for tensor, old in kept:
                if not torch.equal(tensor.detach().to(HOST), old):
                    tensor.data.copy_(old)

    streams = randomness.capture(device=module.device)
    try:
        yield run
    finally:
        randomness.restore(streams, device=module.device)


def _stand_in(module: Any) -> Any:
    # A metric's methods are bound to it, and only its own way of being copied binds them anew.
    own = layers_outside_metrics(module)
    layers = {id(layer): object.__new__(type(layer)) for layer in own}
    trainer, values = module.trainer, [v for m in module.modules() for v in vars(m).values()]
    common = [trainer, trainer.datamodule, *trainer.optimizers, *module.parameters()]
    common += [value for value in values if isinstance(value, Dataset | DataLoader)]
    memo: dict[int, Any] = layers | {id(each): each for each in common}
    for layer in own:
        for key, value in vars(layer).items():
            with suppress(Exception):  # what cannot be copied, such as an open file, is shared
                value = copy.deepcopy(value, memo)
            vars(layers[id(layer)])[key] = value
    stand_in = layers[id(module)]
    vars(stand_in).update(log=_ignore, log_dict=_ignore, print=_ignore)
    return stand_in


def _ignore(*_: Any, **__: Any) -> None:
    pass
