"""Validation in turns: each logical rank reads its own loaders, with its own random streams."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from fusedcomm.lightning.data.padding import Padding
from fusedcomm.lightning.private.names import lightning
from fusedcomm.lightning.ranks.hosted import LogicalRank, Sharing
from fusedcomm.lightning.resume.run import Run

_END = object()


def takes_turns(run: Run) -> bool:
    """Otherwise the devices share the data among themselves, as code that gathers needs."""
    size, devices, trainer = run.ranks.size, run.comm.size, run.trainer
    step, end = (run.communicates.get(code) for code in ("validation_step", "validation_end"))
    if size <= devices or step or trainer.sanity_checking or not trainer.enable_validation:
        return False
    # The same bits cannot wait until a first validation has shown what communicates.
    return size % devices == 0 or (step is False and end is False) or (run.ordered and not end)


class InTurns:
    """Takes the place of the first rank's loader. An item is a batch of each rank that has one."""

    def __init__(self, run: Run, parts: list[tuple[Any, float, Padding | None]]) -> None:
        """Each part is a rank's loader, with its limit and its padding."""
        self.run, self.parts = run, parts
        self.limit = max(limit for _, limit, _ in parts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parts[0][0], name)

    def __reduce__(self) -> Any:
        return next, (iter([self.parts[0][0]]),)

    def __len__(self) -> int:
        return max(len(loader) for loader, _, _ in self.parts)

    def __iter__(self) -> Iterator[Any]:
        run, trainer, iterators = self.run, self.run.trainer, []
        in_hook = run.module._current_fx_name != trainer.fit_loop.epoch_loop.val_loop.caller
        if in_hook or not trainer.validating or trainer.state.fn != "fit":  # the user reads it
            return (batch for batch in self.parts[0][0])
        with run.ranks.round(Sharing.EVERYTHING):
            for rank, (loader, limit, _) in zip(run.ranks.ranks, self.parts, strict=True):
                run.ranks.switch(rank)
                with run.ranks.identity():
                    lightning(trainer, "_set_sampler_epoch")(loader, trainer.current_epoch)
                    iterators.append(islice(loader, None if math.isinf(limit) else int(limit)))
        return self.read(iterators)

    def read(self, iterators: list[Any]) -> Iterator[list[tuple[LogicalRank, Any, bool | None]]]:
        ranks = self.run.ranks
        for index in count():
            turns: list[Any] = []
            with ranks.round(Sharing.EVERYTHING):
                for rank, batches, (_, _, padding) in zip(
                    ranks.ranks, iterators, self.parts, strict=True
                ):
                    ranks.switch(rank)
                    with ranks.identity():
                        if (batch := next(batches, _END)) is not _END:
                            turns.append((rank, batch, padding and padding.counts(index)))
            if not turns:
                return
            yield turns
