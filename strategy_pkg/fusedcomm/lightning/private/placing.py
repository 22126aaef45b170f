"""Chooses how a device runs the logical ranks' batches, and says what that makes inexact."""

from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS

from fusedcomm._torch_private import ignored_by_ddp
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.private.hosting import must_meet
from fusedcomm.lightning.private.names import lightning
from fusedcomm.lightning.ranks import trial
from fusedcomm.lightning.ranks.cutting import rows_of
from fusedcomm.lightning.ranks.place import as_process
from fusedcomm.lightning.ranks.placement import Placement, describe, spread, what_differs
from fusedcomm.lightning.resume.run import RANDOM, STATISTICS, Run, has_dropout, has_own_statistics
from fusedcomm.lightning.state.digests import digest
from fusedcomm.lightning.state.metric_states import layers_outside_metrics

_LATE_CHANGE = (
    "The module began to change between accumulated batches, which ran side by side until that "
    "was seen."
)


def _state(module: nn.Module) -> int:
    """Without its buffers, which have a warning of their own."""
    tables = map(vars, layers_outside_metrics(module))
    own = [v for table in tables for v in table.values() if isinstance(v, Tensor | int | float)]
    return digest([own, list(module.parameters())])


def to_device(trainer: Any, batch: Any) -> Any:
    """What Lightning does to a batch before any hook of the step sees it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    call = lightning(trainer, "_call_strategy_hook")
    return call(trainer, "batch_to_device", batch, dataloader_idx=0)


class Placing:
    def __init__(self, run: Run) -> None:
        self.run, self.trainer = run, run.trainer
        self.cuts_exactly: bool | None = None  # as far as one trial can tell
        self.said = self.in_order = False
        self.steps = 0
        self.state: int | None = None  # of the module, at the start of a step that runs in order
        self.normalises = has_own_statistics(run.module)
        found = {RANDOM: has_dropout(run.module), STATISTICS: self.normalises}
        run.traits |= {trait for trait, holds in found.items() if holds}
        # Devices may come to see other traits, and must still choose alike.
        self.noisy = any(allgather_object(run.comm, bool(self.noise()), "the program's traits"))

    def choose(self, batch: Any, may_postpone: bool) -> Placement:
        """A collective, before each batch. `batch` is any one, for the trials."""
        run, split = self.run, self.run.options.split_batches
        placement = Placement(run.ranks.size, run.comm.size, least=1 + self.normalises)
        if "training_step" not in run.communicates and not self.meets():
            with as_process():
                run.communicates["training_step"] = trial.communicates(run.module, self.step, batch)
        if run.options.op == "adasum":
            return placement
        if self.meets():
            return replace(placement, mode="joined")
        if run.ordered:
            return placement
        abreast = 1 if split is False and self.noisy else self.trainer.accumulate_grad_batches
        return spread(placement, abreast, split, partial(self.may_cut, batch), may_postpone)

    def may_postpone(self, offset: int) -> bool:
        """A collective, before this batch of an accumulation.

        Batches can run side by side only if the module is the same for each of them. To see that,
        steps 0, 1, 2, 4, 8 and so on run theirs in order.
        """
        run = self.run
        spare = run.ranks.size < run.comm.size and self.trainer.accumulate_grad_batches > 1
        if self.in_order or not spare:
            return False
        if offset == 0:
            looks, self.steps = self.steps & (self.steps - 1) == 0, self.steps + 1
            self.state = _state(run.module) if looks else None
            return not looks
        if self.state is not None:
            changed = _state(run.module) != self.state
            if any(allgather_object(run.comm, changed, "accumulated batches")):
                self.in_order, self.said = True, False
                run.notices.add([_LATE_CHANGE] * (self.steps > 3))  # step 3 was the first not seen
        return False

    def meets(self) -> bool:
        return must_meet(self.run) or self.searches()

    def searches(self) -> bool:
        return any(isinstance(optimizer, LBFGS) for optimizer in self.trainer.optimizers)

    def noise(self) -> list[str]:
        """What differs unless a batch runs whole, in its own rank's turn."""
        return [trait for trait in (RANDOM, STATISTICS) if trait in self.run.traits]

    def may_cut(self, batch: Any) -> bool:
        if self.cuts_exactly is None:
            run, rows = self.run, rows_of(batch, len(self.run.feed.sources))
            with run.ranks.identity():
                key = run.options.loss_weight_key
                changes = rows < 2 or trial.cutting_changes_loss(
                    run.module, self.step, batch, rows, key
                )
            self.cuts_exactly = not any(allgather_object(run.comm, changes, "trying a cut"))
        return self.cuts_exactly

    def step(self, module: Any, batch: Any) -> Any:
        loop = self.trainer.fit_loop.epoch_loop
        kwargs = loop._build_kwargs(
            OrderedDict(), to_device(self.trainer, batch), loop.batch_idx + 1
        )
        return module.training_step(*kwargs.values())

    def say(self, batch: Any) -> None:
        """Of the usual step."""
        if not self.said:
            placement, why = self.choose(batch, not self.in_order), ""
            if self.cuts_exactly is False:
                why = ", since cutting a batch would change its loss"
            elif self.in_order:
                why = ", since the module changes between accumulated batches"
            self.run.notices.say(describe(placement, why))
        self.said = True

    def inexact(self, placement: Placement) -> list[str]:
        run, options = self.run, self.run.options
        halves = "16-true" in self.trainer.precision and not run.ordered
        rounds = options.compression or options.ddp_comm_hook or halves
        own = not ignored_by_ddp(run.module).isdisjoint(dict(run.module.named_parameters()))
        reasons = {
            "Gradients are rounded to half precision, or compressed, for each device.": rounds,
            "A device's logical ranks share the parameters that should be each one's own.": own,
        }
        moved = what_differs(placement, self.noise(), not run.module.automatic_optimization)
        return moved + [reason for reason, holds in reasons.items() if holds]
