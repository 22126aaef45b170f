"""Whether the ranks' samplers differ in nothing but the attributes that say whom they serve.

A sampler's settings are the attributes that have not changed since its loader was made, and the
rest is its state. Its place is those settings that DistributedSampler derives from the world.
"""

from collections import deque
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from fusedcomm.lightning.resume import plain, randomness
from fusedcomm.lightning.resume.digests import digest
from fusedcomm.lightning.resume.inferred import attributes_of, is_small_collection, numbers_of
from fusedcomm.lightning.resume.shares import ceil_div
from fusedcomm.lightning.resume.source import length_of

Traits = dict[str, Any]  # by "number of the sampler.attribute"
Places = list[dict[str, int]]  # for each sampler

_SIZES = ("num_replicas", "world_size")
_PLACE = ("rank", *_SIZES, "num_samples", "total_size")
_GLIMPSE = 16
_SIZED = (list, tuple, range, dict, set, deque, np.ndarray, Tensor)


def knows_its_rank(sampler: Any) -> bool:
    has = attributes_of(sampler)
    return "rank" in has and any(name in has for name in _SIZES)


def traits_of(samplers: list[Any], dataset: Any = None) -> Traits:
    """Plain values that stand for the attributes, at a cost that does not grow with the data."""
    traits = {f"data.{name}": number for name, number in numbers_of(dataset).items()}
    for number, sampler in enumerate(samplers):
        traits[str(number)] = type(sampler).__name__
        for name, value in attributes_of(sampler).items():
            # Lightning notes a batch sampler's arguments on it, under names that begin so.
            if not (name.startswith("__pl_") or any(value is each for each in samplers)):
                traits[f"{number}.{name}"] = _trait(value)
    return traits


def describe(opened: Traits, now: Traits) -> dict[str, Any]:
    """For a rank's entry in the record."""
    settings = {name: value for name, value in opened.items() if now.get(name) == value}
    state = sorted((name, value) for name, value in now.items() if name not in settings)
    return {"settings": settings, "state": digest(state)}


def apart_from_rank(traits: Traits) -> Traits:
    """The dataset's own `rank` stays, since no copy of a sampler can make up for that."""
    return {k: v for k, v in traits.items() if k == "data.rank" or not k.endswith(".rank")}


def places_of(saved: list[dict[str, Any]], samplers: list[Any], dataset: Any) -> Places | None:
    """What makes these samplers the saved ranks' own, but for `rank`. None if that takes more."""
    now, settings = traits_of(samplers, dataset), apart_from_rank(saved[0]["settings"])
    if any(
        (apart_from_rank(each["settings"]), each["state"]) != (settings, saved[0]["state"])
        for each in saved
    ):
        return None
    places: Places = [{} for _ in samplers]
    for number, sampler in enumerate(samplers):
        names = attributes_of(sampler).keys() & _PLACE if knows_its_rank(sampler) else ()
        for name in names:
            if type(value := saved[0]["settings"].get(f"{number}.{name}")) is not int:
                return None
            places[number][name] = now[f"{number}.{name}"] = value
    return places if all(now.get(name) == value for name, value in settings.items()) else None


def recounted(sampler: Any, place: dict[str, int]) -> dict[str, int]:
    """The place for as many samples as the sampler counts now, rounded as torch's is."""
    if "num_samples" not in place:
        return place
    name = next(name for name in _SIZES if name in place)
    samples, size = sampler.num_samples * getattr(sampler, name), place[name]
    each = samples // size if getattr(sampler, "drop_last", False) else ceil_div(samples, size)
    counts = {"num_samples": each, "total_size": each * size}
    return {name: counts.get(name, value) for name, value in place.items()}


def _trait(value: Any) -> Any:
    if randomness.is_generator(value):
        return digest(randomness.state_of(value)), "generator"
    if type(value) is int:
        return value
    if plain.is_scalar(value) or is_small_collection(value):
        return digest(value), "value"
    first = list(islice(value, _GLIMPSE)) if isinstance(value, list | tuple | range) else []
    length = length_of(value) if isinstance(value, _SIZED) else None
    return digest(list(filter(plain.is_scalar, first))), type(value).__name__, length
