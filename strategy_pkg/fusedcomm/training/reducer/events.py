"""Names the step, ranks, parameter and samples of each gradient that is not finite."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fusedcomm.comm import Communicator, name_ranks
from fusedcomm.comm.gather import allgather_object
from fusedcomm.options import Options
from fusedcomm.training.finite import all_finite

_MOST_SAMPLES, _MOST_RANKS = 64, 4  # that a message lists
_LONGEST_KEY = 80
_MOST_STEPS = 64  # whose findings are kept


@dataclass(eq=False)
class Origin:
    """What went into a step. A device tells of its gradients when the host has gone on."""

    step: int
    batches: list[Any] = field(default_factory=list)  # what the samplers gave for each, or None


class Finding(NamedTuple):
    """One rank's, in one step."""

    parameters: list[str]
    samples: str


class Events:
    def __init__(self, comm: Communicator, options: Options) -> None:
        self._comm, self._options = comm, options
        self.origin: Origin | None = None  # without a Trainer, each reduction counts as a step
        self.found: dict[Origin, list[str]] = {}  # on this rank
        self.collect: Callable[[], None] = lambda: None  # waits for what a device has yet to tell
        self._count = self._first = self._last = 0

    def begin(self, step: int, batches: list[Any]) -> None:
        """Before each forward pass."""
        if self.origin is None or self.origin.step != step:
            self.origin = Origin(step, batches)
        else:
            self.origin.batches += batches

    def note(self, origin: Origin, parameter: str) -> None:
        self.found.setdefault(origin, []).append(parameter)
        if len(self.found) > _MOST_STEPS:  # only `warn` takes them out
            del self.found[next(iter(self.found))]

    def warn(self, weights: Sequence[Tensor]) -> None:
        """A collective, about all that the ranks have found."""
        self.collect()
        found, self.found = self.found, {}
        for step, ranks in sorted(self._gather(found).items()):
            # Once the weights are not finite no gradient is, and naming its samples would mislead.
            follows = self._count and len(ranks) == self._comm.size and not all_finite(weights)
            words = self._count_in(step, ranks)
            if not follows:
                self.say(f"{words} It has spread to every rank.")
            elif str(self._count).rstrip("0") == "1":
                self.sum_up()

    def describe(self, origin: Origin, reduced: list[str]) -> str:
        """A collective, about one step. These parameters' gradients ended up not finite."""
        self.collect()
        mine = self.found.get(origin, [])  # which another optimizer's step may ask for again
        ranks = self._gather({origin: mine} if mine else {})
        # No bucket has seen it if it is sparse, or overflowed in the sum, or came under Adasum.
        ranks = ranks or self._gather({origin: reduced} if reduced else {})
        return self._count_in(origin.step, ranks.get(origin.step, {}))

    def say(self, words: str) -> None:
        if self._comm.rank == 0:
            warnings.warn(words, RuntimeWarning, stacklevel=1)

    def sum_up(self) -> None:
        if self._count > 1 and self._comm.rank == 0:
            logging.getLogger("fusedcomm").warning(
                f"fusedcomm: gradients have been NaN or infinite in {self._count} steps, from step "
                f"{self._first} to step {self._last}."
            )

    def _gather(self, found: dict[Origin, list[str]]) -> dict[int, dict[int, Finding]]:
        """By step, and then by rank."""
        mine = {
            origin.step: Finding([*dict.fromkeys(names)], _samples(origin))
            for origin, names in found.items()
        }
        steps: dict[int, dict[int, Finding]] = {}
        for rank, theirs in enumerate(allgather_object(self._comm, mine, "bad gradients")):
            for step, finding in theirs.items():
                steps.setdefault(step, {})[rank] = finding
        return steps

    def _count_in(self, step: int, ranks: dict[int, Finding]) -> str:
        self._count += not self._count or step != self._last
        self._first, self._last = step if self._count == 1 else self._first, step
        words = f"In step {step} the sum of the gradients is NaN or infinite."
        if ranks:
            names = next(iter(ranks.values())).parameters
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            words = (
                f"In step {step} the gradient of {names[-1]!r}{others} is NaN or infinite on "
                f"{name_ranks(list(ranks))}."
            )
        for rank, finding in list(ranks.items())[:_MOST_RANKS]:
            words += f" Rank {rank} had the samples {finding.samples}." * bool(finding.samples)
        words += " It may have overflowed fp16." * (self._options.compression == "fp16")
        return words + f" That makes {self._count} such steps." * (self._count > 1)


def _samples(origin: Origin) -> str:
    known = (batch for batch in origin.batches if batch is not None)
    batches = (batch.tolist() if hasattr(batch, "tolist") else batch for batch in known)
    keys = [key for batch in batches for key in (batch if isinstance(batch, list) else [batch])]
    shown = (key.tolist() if hasattr(key, "tolist") else key for key in keys[:_MOST_SAMPLES])
    more = f" and {len(keys) - _MOST_SAMPLES} more" * (len(keys) > _MOST_SAMPLES)
    return ", ".join(ascii(key)[:_LONGEST_KEY] for key in shown) + more
