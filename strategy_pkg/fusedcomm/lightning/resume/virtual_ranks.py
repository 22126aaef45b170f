"""Runs a batch sampler as each rank of another world size would run it.

A copy with another place stands for that rank's sampler, if it is given the same random streams.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fusedcomm.lightning.resume import randomness
from fusedcomm.lightning.resume.digests import digest
from fusedcomm.lightning.resume.inferred import attributes_of, is_small_collection
from fusedcomm.lightning.resume.likeness import Places, apart_from_rank, recounted, traits_of
from fusedcomm.lightning.resume.source import length_of


def copies_of(samplers: list[Any]) -> list[Any]:
    """They refer to each other as the originals do, and share the data with those."""
    copies = {id(sampler): copy.copy(sampler) for sampler in samplers}
    for attributes in map(attributes_of, copies.values()):
        for name, value in attributes.items():
            if id(value) in copies:
                attributes[name] = copies[id(value)]
            elif is_small_collection(value):
                attributes[name] = copy.deepcopy(value)
            elif isinstance(value, list | dict | set | deque):
                attributes[name] = copy.copy(value)
    return list(copies.values())


class VirtualRanks:
    """Yields a list of `size` batches at a time. The user's own sampler makes rank 0's."""

    def __init__(
        self, samplers: list[Any], generators: list[Any], places: Places, size: int
    ) -> None:
        """`samplers` are the batch sampler, and then those within it."""
        self._samplers, self._generators, self._places = samplers, generators, places
        self.size, self._real = size, self._real_places()
        self.parted = False  # whether the ranks' samplers or random streams have come to differ

    def lengths(self) -> list[int | None]:
        return self._on_each(length_of, [each[0] for each in self._everyone()])

    def sets_epochs_alike(self) -> bool:
        """Whether `set_epoch`, which only the real ranks' samplers get, ignores their place."""
        real, virtual = copies_of(self._samplers), copies_of(self._samplers)
        found = []
        for copies in real, self._put(virtual, self.size - 1):
            epochs = [(s, getattr(s, "epoch", 0)) for s in copies if hasattr(s, "set_epoch")]
            with randomness.rewound(None, self._generators):
                for sampler, epoch in epochs:
                    sampler.set_epoch(epoch + 1)
                found.append(traits_of(self._put(copies, 0)))
                for sampler, epoch in epochs:  # since it may have told the dataset
                    sampler.set_epoch(epoch)
        return found[0] == found[1]

    def __iter__(self) -> Iterator[list[Any]]:
        everyone = self._everyone()
        return self._batches(everyone, self._on_each(iter, [each[0] for each in everyone]))

    def _batches(self, everyone: list[list[Any]], iterators: list[Any]) -> Iterator[list[Any]]:
        while True:
            # Some samplers fill the same list again.
            batches = self._on_each(lambda each: copy.copy(next(each, None)), iterators)
            if any(batch is None for batch in batches):
                break
            yield batches
        with self._as_rank_zero():  # the next pass starts all ranks from its state
            first, *others = (apart_from_rank(traits_of(each)) for each in everyone)
        self.parted |= any(each != first for each in others)
        self.parted |= any(batch is not None for batch in batches)

    def _real_places(self) -> Places:
        pairs = zip(map(attributes_of, self._samplers), self._places, strict=True)
        return [{name: attributes[name] for name in place} for attributes, place in pairs]

    def _follow_real_places(self) -> None:
        """A sampler may come to count other samples, as a curriculum does."""
        now = self._real_places()
        if now != self._real:
            self.parted, self._real = True, now
            self._places = list(map(recounted, self._samplers, self._places))

    def _everyone(self) -> list[list[Any]]:
        self._follow_real_places()
        others = (self._put(copies_of(self._samplers), rank) for rank in range(1, self.size))
        return [self._samplers, *others]

    def _put(self, samplers: list[Any], rank: int) -> list[Any]:
        for sampler, place in zip(samplers, self._places, strict=True):
            attributes_of(sampler).update(place and place | {"rank": rank})
        return samplers

    def _on_each(self, act: Callable[[Any], Any], things: list[Any]) -> list[Any]:
        """Each rank starts from the same random streams, and only rank 0's draws remain."""
        before = randomness.capture(self._generators)
        with self._as_rank_zero():
            results = [act(things[0])]
        after = randomness.capture(self._generators)
        ended = digest(after)
        drew = ended != digest(before)
        for number, thing in enumerate(things[1:], 2):
            if drew:
                randomness.restore(before, self._generators)
            results.append(act(thing))
            if drew or number == len(things):
                self.parted |= digest(randomness.capture(self._generators)) != ended
        randomness.restore(after, self._generators)
        return results

    @contextmanager
    def _as_rank_zero(self) -> Iterator[None]:
        own = self._real_places()
        self._put(self._samplers, 0)
        try:
            yield
        finally:
            for sampler, place in zip(self._samplers, own, strict=True):
                attributes_of(sampler).update(place)
