"""What a step logs when it is not simply one batch on each device.

A batch may be padding or borrowed, and so not count, and a device may run several in turns. On-step
values stay local until `settle` combines them over all the batches that count.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from fusedcomm.backend.world import uncounted
from fusedcomm.comm.gather import allgather_object
from fusedcomm.lightning.metrics import combine
from fusedcomm.lightning.private.results import Entry, entry_of, is_synced
from fusedcomm.lightning.state.digests import can_pickle
from fusedcomm.lightning.state.metric_states import find_metrics
from fusedcomm.lightning.state.weightless import Updates, emptied, expect_void_items

Parts = list[tuple[float, float]]  # values, each with its weight


class SharedStep:
    def __init__(self, trainer: Any, uneven: bool) -> None:
        """It is `uneven`, on all devices, if any has a batch that does not count or has none."""
        self.trainer, self.uneven, self.results = trainer, uneven, trainer._results
        self.weight, self.shows, self.last = 1.0, True, True
        self.is_latest = True  # whether the turn's batch is of the index that is logged
        self.turns = 0  # so far
        self.logged: defaultdict[str, dict[int, tuple[Tensor, float]]] = defaultdict(dict)
        self.metrics = find_metrics(trainer.lightning_module, trainer.callbacks) if uneven else {}
        self.output: Any = None  # of a turn that counts
        self.updates = Updates(())
        expect_void_items(self.metrics.values())

    def __enter__(self) -> "SharedStep":
        self.results.step, self.trainer.strategy.metric_sync.local = self, True
        return self

    def __exit__(self, *_: object) -> None:
        self.results.step, self.trainer.strategy.metric_sync.local = None, False

    @contextmanager
    def turn(self, weight: float, shows: bool = True, last: bool = True) -> Iterator[None]:
        """Values that stay on their rank are kept from the one that the device `shows`."""
        self.weight, self.shows, self.last, self.turns = weight, shows, last, self.turns + 1
        self.updates = Updates(() if weight else self.metrics.values())
        try:
            yield
        finally:
            self.updates.take_back()

    def note(self, key: str, value: Tensor) -> None:
        """As on a real rank, a turn's last value under a key is the one that counts."""
        self.logged[key][self.turns] = value, self.weight * self.is_latest

    def settle(self, output: Any = None) -> Any:
        """A collective after a device's last turn. Returns the output for its hooks.

        Where no batch counted, that is the output of a device where one did, without its rows.
        """
        self.updates.take_back()
        if not self.last:
            return output
        results, logged, self.logged = self.results, self.logged, defaultdict(dict)
        # Unless some skip the step, all devices know whether there is anything to combine.
        lends = self.uneven and self.trainer.training
        if not (keys := [key for key in logged if lends or is_synced(results[key])]) and not lends:
            return output
        mine = {
            key: (entry_of(results[key]), parts)
            for key in keys
            if (
                parts := [
                    (float(value), weight) for value, weight in logged[key].values() if weight
                ]
            )
        }
        self.output = output if self.weight else self.output
        told = mine, _portable(self.output) if lends and self.output is not None else None
        with uncounted():
            heard = allgather_object(self.trainer.strategy.comm, told, "a step's logged values")
        for key in sorted({key for values, _ in heard for key in values}):
            self.combine(key, [values[key] for values, _ in heard if key in values], key in mine)
        self.logged.clear()
        self.output = None
        lent = (theirs for _, theirs in heard if theirs is not None)
        return output if self.weight else next(lent, output)

    def combine(self, key: str, heard: list[tuple[Entry, Parts]], has_own: bool) -> None:
        results, entry = self.results, heard[0][0]
        if not self.weight and (key not in results or results[key].has_reset):
            if entry["special"]:
                return
            results.add(key, entry, empty=entry["sync_dist"])
        if key not in results:
            return
        metric, parts = results[key], [part for _, theirs in heard for part in theirs]
        if is_synced(metric):
            means = metric.meta.is_mean_reduction
            totals = [(value * weight if means else value, weight) for value, weight in parts]
            metric._forward_cache = metric.value.new_tensor(combine(entry["op"], totals))
        elif not (has_own or self.weight):
            metric._forward_cache = metric.value.new_tensor(parts[0][0])


def _portable(output: Any) -> Any:
    """Each part that can be sent. A step may return any object, such as a distribution."""
    parts = {key: emptied(value) for key, value in (output or {}).items()}
    return {key: value if can_pickle(value) else None for key, value in parts.items()}
