"""Resumes a sampler about which nothing is known, by running it again up to where it was."""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn

from fusedcomm.lightning.resume import randomness


class Replay:
    """Wraps a loader's source of indices. No skipped sample is loaded."""

    def __init__(
        self, source: Any, generators: list[torch.Generator], driven: Callable[[], bool]
    ) -> None:
        self.source, self._generators, self._driven = source, generators, driven
        self._start: randomness.State | None = None
        self._first = 0  # a checksum of the pass's first indices
        self._resume: tuple[int, dict[str, Any] | None] | None = None

    def describe(self) -> dict[str, Any]:
        return {"start": self._start, "first": self._first}

    def skip(self, count: int, saved: dict[str, Any] | None) -> None:
        """Applies to the next pass that is really started."""
        self._resume = count, saved

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        return self._pass() if self._driven() else iter(self.source)

    def __reduce__(self) -> Any:
        return copy.copy, (self.source,)

    def _pass(self) -> Iterator[Any]:
        (count, saved), self._resume = self._resume or (0, None), None
        if not count:
            self._start = randomness.capture(torch.device("cpu"), self._generators)
            yield from self._noting_first()
            return
        self._start = (saved and saved["start"]) or randomness.capture(torch.device("cpu"))
        with randomness.rewound(self._start, self._generators):
            indices = self._noting_first()
            next(itertools.islice(indices, count - 1, None), None)
        if saved is not None and saved["first"] != self._first:
            rank_zero_warn(
                f"{type(self.source).__name__} gave another order than before the checkpoint, so "
                "this epoch will repeat some samples and miss others. Seed it from set_epoch()."
            )
        yield from indices

    def _noting_first(self) -> Iterator[Any]:
        for number, indices in enumerate(self.source):
            if number == 0:
                self._first = zlib.crc32(repr(indices).encode())
            yield indices
