"""Keeps step-based schedules at the same fraction of training when the global batch changes.

A scheduler's state holds its old length, so the old schedule simply goes on, at a pace that makes
it end with the run. The exception is a lambda, which no checkpoint holds: if the user's code has
rebuilt it for the new length, the scheduler moves to the matching step instead.
"""

import warnings
from dataclasses import dataclass
from fractions import Fraction
from typing import Any
from weakref import WeakKeyDictionary

from fusedcomm.lightning.mixins import Mixin, extend


@dataclass
class Pace:
    """A scheduler's own steps per call of `step`, and the part of one that it is owed."""

    rate: Fraction = Fraction(1)
    owed: Fraction = Fraction(0)


# Kept off the schedulers, whose attributes all go into checkpoints.
_paces: "WeakKeyDictionary[Any, Pace]" = WeakKeyDictionary()


class Paced(Mixin):
    def step(self, *args: Any, **kwargs: Any) -> None:
        pace = _paces[self]
        steps, pace.owed = divmod(pace.owed + pace.rate, 1)
        for _ in range(steps):
            super().step(*args, **kwargs)  # type: ignore[misc]


def describe(scheduler: Any) -> dict[str, Any]:
    pace = _paces[scheduler] if isinstance(scheduler, Paced) else Pace()
    rates = {"rate": str(pace.rate), "owed": str(pace.owed)}
    return rates | {"lambdas": _probe(scheduler), "kind": type(scheduler).__name__}


def resume(scheduler: Any, saved: dict[str, Any], speed_up: Fraction, step: int | None) -> None:
    """`speed_up` is old steps left over new steps left, and `step` where a new run would be."""
    pace = Pace(Fraction(saved["rate"]) * speed_up, Fraction(saved["owed"]))
    if speed_up != 1 and step is not None and _probe(scheduler) != saved["lambdas"]:
        scheduler.last_epoch = step - 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping before the optimizer has
            scheduler.step()
    elif pace.rate != 1:
        _paces[scheduler] = pace
        extend(scheduler, Paced)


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
