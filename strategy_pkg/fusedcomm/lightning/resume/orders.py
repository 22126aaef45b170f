"""The one order of samples that lies behind the batches of a strided loader on all ranks."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from fusedcomm.lightning.resume import plain
from fusedcomm.lightning.resume.digests import digest, digest_keys
from fusedcomm.lightning.resume.inferred import MOST_SAVED
from fusedcomm.lightning.resume.passes import Parts, Pass, Saved, repeat
from fusedcomm.lightning.resume.record import Shape


def is_saved(shape: Shape) -> bool:
    """A user's sampler may be unrepeatable, so a small order is saved just in case."""
    return shape.draws and (shape.samples or 0) <= MOST_SAVED


def whole_order(sampler: Any) -> Any:
    """The distributed sampler's order before it is padded and shared out."""
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    return whole


def begin_whole(batches: Any, parts: Parts) -> Pass:
    """A pass over the whole order, which draws at the moments at which `batches` would."""
    whole = copy.copy(batches)
    whole.sampler, whole.drop_last = whole_order(batches.sampler), False
    return Pass(whole, parts, digest_keys)


def flatten(batches: Iterable[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(batches))


def drawn_part(wrapper: Any) -> list[Any]:
    """This rank's keys in the pass that Lightning's DistributedSamplerWrapper has begun."""
    return [wrapper.dataset[index] for index in DistributedSampler.__iter__(wrapper)]


def for_file(keys: list[Any]) -> Any:
    if all(_is_integer(key) for key in keys):
        return np.array([int(key) for key in keys], dtype=np.int64)
    return keys if plain.can_pack(keys) else None


def from_file(keys: Any) -> list[Any]:
    return keys.tolist() if isinstance(keys, np.ndarray) else list(keys)


def redraw(batches: Any, parts: Parts, passes: list[Saved]) -> tuple[list[Any] | None, bool]:
    """The order of which each saved pass, one for each rank, was a stride, or None if it is lost.

    Also whether the sampler itself gave it again. The caller has to restore the random streams.
    """
    size, wholes, strides, repeats = len(passes), {}, [], True
    for rank, saved in reversed(list(enumerate(passes))):  # which leaves rank 0's state behind
        beginning: Saved = {
            name: saved[name] for name in ("start", "before_first", "states") if name in saved
        }
        if (key := digest(beginning)) not in wholes:  # ranks with one seed draw alike
            wholes[key] = flatten(
                repeat(lambda: begin_whole(batches, parts), parts, beginning, 0)[0]
            )
        whole = wholes[key]
        stride = [
            whole[at % len(whole)] for at in range(rank, len(whole) + -len(whole) % size, size)
        ]
        agrees = saved.get("first") in (None, digest_keys(stride[: saved["batch_size"]]))
        repeats &= agrees
        if saved.get("order") is not None:
            stride = from_file(saved["order"])
        elif not agrees:
            return None, False
        strides.append(stride)
    return flatten(map(list, zip(*reversed(strides), strict=True))), repeats


def _is_integer(key: Any) -> bool:
    if isinstance(key, torch.Tensor):
        return key.ndim == 0 and not key.is_floating_point()
    return isinstance(key, int | np.integer)
