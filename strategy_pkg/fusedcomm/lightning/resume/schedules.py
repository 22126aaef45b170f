"""Keeps step-based schedules at the same fraction of training when the step count changes.

A scheduler's state holds its old length, so the old schedule simply goes on, at a pace that makes
it end with the run. The exception is a lambda, which no checkpoint holds: if the user's code has
rebuilt it for the new length, the scheduler moves to the matching step instead.
"""

import math
import warnings
from fractions import Fraction
from typing import Any

from fusedcomm.lightning.mixins import extend
from fusedcomm.lightning.resume.record import Record
from fusedcomm.lightning.resume.shares import ceil_div


class Pace:
    """A scheduler's own steps per call of `step`, and the part of one that it is owed."""

    def __init__(self, rate: Fraction = Fraction(1), owed: Fraction = Fraction(0)) -> None:
        self.rate, self.owed = rate, owed

    def apply_to(self, scheduler: Any) -> None:
        pace = self  # kept off the scheduler, whose attributes all go into checkpoints

        class Paced:
            def step(self, *args: Any, **kwargs: Any) -> None:
                steps, pace.owed = divmod(pace.owed + pace.rate, 1)
                for _ in range(steps):
                    super().step(*args, **kwargs)  # type: ignore[misc]

        if self.rate != 1:
            extend(scheduler, Paced)


def describe(scheduler: Any, pace: Pace) -> dict[str, Any]:
    return {"rate": str(pace.rate), "owed": str(pace.owed), "lambdas": _probe(scheduler)}


def resume(trainer: Any, record: Record, batches: int) -> dict[int, Pace]:
    """The pace of each step-based scheduler, by its number."""
    if record.batches_per_epoch is None or record.accumulation is None:
        return {}
    before = _steps_left(trainer, record.batches_per_epoch, record.batches, record.accumulation)
    now = _steps_left(
        trainer, trainer.num_training_batches, batches, trainer.accumulate_grad_batches
    )
    speed_up = Fraction(before, now) if before and now else Fraction(1)
    total = trainer.estimated_stepping_batches
    step = int(total) - now if 0 < total < math.inf else None
    manual = not trainer.lightning_module.automatic_optimization
    paces = {}
    for i, config in enumerate(trainer.lr_scheduler_configs[: len(record.schedules)]):
        # Under manual optimization only its count shows how often the user steps it.
        by_hand = manual and getattr(config.scheduler, "last_epoch", 0) > record.epoch + 1
        if (config.interval == "step" or by_hand) and not config.reduce_on_plateau:
            paces[i] = _resume_one(config.scheduler, record.schedules[i], speed_up, step)
    return paces


def _steps_left(trainer: Any, per_epoch: float, batches: int, accumulation: int) -> int:
    """Until training ends, or in one epoch if it never does. 0 if that is unknown."""
    if math.isinf(per_epoch):
        return 0
    each = ceil_div(int(per_epoch), accumulation)
    limits: list[int] = [trainer.max_steps - trainer.global_step] if trainer.max_steps >= 0 else []
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        done = each if batches == per_epoch else batches // accumulation
        limits.append((trainer.max_epochs - trainer.current_epoch) * each - done)
    return max(0, min(limits, default=each))


def _resume_one(
    scheduler: Any, saved: dict[str, Any], speed_up: Fraction, step: int | None
) -> Pace:
    """`speed_up` is old steps left over new steps left, and `step` where a new run would be."""
    if speed_up != 1 and step is not None and _probe(scheduler) != saved["lambdas"]:
        scheduler.last_epoch = step - 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping before the optimizer has
            scheduler.step()
        return Pace()
    pace = Pace(Fraction(saved["rate"]) * speed_up, Fraction(saved["owed"]))
    pace.apply_to(scheduler)
    return pace


def _probe(scheduler: Any) -> list[float | None]:
    """Enough of the lambdas' values to tell whether they have changed."""
    values: list[float | None] = []
    for function in getattr(scheduler, "lr_lambdas", ()):
        for step in max(1, scheduler.last_epoch // 2), scheduler.last_epoch + 1:
            try:
                values.append(float(function(step)))
            except (ArithmeticError, LookupError, ValueError):
                values.append(None)
    return values
