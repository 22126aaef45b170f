"""Runs one rank's batch sampler as each rank of another world size would run it.

Ranks' samplers usually differ in nothing but the attributes that say which rank they serve. So a
copy with another `rank` stands for that rank's sampler, if it is given the same random streams.
That is a guess, which `virtual.py` checks against the checkpoint before relying on it.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fusedcomm.lightning.resume import randomness
from fusedcomm.lightning.resume.digests import digest
from fusedcomm.lightning.resume.inferred import attributes_of, is_small_collection
from fusedcomm.lightning.resume.shares import ceil_div
from fusedcomm.lightning.resume.source import length_of

_SIZES = ("num_replicas", "world_size")


def knows_its_rank(samplers: list[Any]) -> bool:
    return any(_place(sampler, 0, 1) for sampler in samplers)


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

    def __init__(self, samplers: list[Any], generators: list[Any], size: int) -> None:
        """`samplers` are the batch sampler, and then those within it."""
        self._samplers, self._generators, self.size = samplers, generators, size
        self.parted = False  # whether ranks have drawn unequal amounts of random numbers

    def lengths(self) -> list[int | None]:
        with randomness.rewound(None, self._generators):
            return self._on_each(length_of, [self._samplers[0], *self._others()])

    def __iter__(self) -> Iterator[list[Any]]:
        return self._batches(self._on_each(iter, [self._samplers[0], *self._others()]))

    def _batches(self, iterators: list[Iterator[Any]]) -> Iterator[list[Any]]:
        while True:
            # Some samplers fill the same list again.
            batches = self._on_each(lambda each: copy.copy(next(each, None)), iterators)
            if any(batch is None for batch in batches):
                return
            yield batches

    def _others(self) -> Iterator[Any]:
        for rank in range(1, self.size):
            copies = copies_of(self._samplers)
            for each in copies:
                attributes_of(each).update(_place(each, rank, self.size))
            yield copies[0]

    def _on_each(self, act: Callable[[Any], Any], things: list[Any]) -> list[Any]:
        """Each rank starts from the same random streams, and only rank 0's draws remain."""
        before = randomness.capture(self._generators)
        with self._as_rank_zero():
            results = [act(things[0])]
        after = randomness.capture(self._generators)
        drew = digest(after) != digest(before)
        for thing in things[1:]:
            if drew:
                randomness.restore(before, self._generators)
            results.append(act(thing))
            if drew or thing is things[-1]:
                self.parted |= digest(randomness.capture(self._generators)) != digest(after)
        randomness.restore(after, self._generators)
        return results

    @contextmanager
    def _as_rank_zero(self) -> Iterator[None]:
        places = [(attributes_of(each), _place(each, 0, self.size)) for each in self._samplers]
        own = [{name: attributes[name] for name in place} for attributes, place in places]
        for attributes, place in places:
            attributes.update(place)
        try:
            yield
        finally:
            for (attributes, _), values in zip(places, own, strict=True):
                attributes.update(values)


def _place(sampler: Any, rank: int, size: int) -> dict[str, int]:
    """The attributes that this rank's sampler would have, by DistributedSampler's conventions."""
    has = attributes_of(sampler)
    place = {name: size for name in _SIZES if name in has}
    if not place or "rank" not in has:
        return {}
    if {"num_samples", "total_size"} <= has.keys() and (count := length_of(has.get("dataset"))):
        each = count // size if has.get("drop_last") else ceil_div(count, size)
        place |= {"num_samples": each, "total_size": each * size}
    return place | {"rank": rank}
