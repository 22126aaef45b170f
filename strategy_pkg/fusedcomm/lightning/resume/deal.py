"""A batch sampler that deals one epoch's order to any number of ranks."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from fusedcomm.comm import Communicator
from fusedcomm.lightning.resume.shares import Epoch, Layout, Remainder, Share
from fusedcomm.training.state import broadcast_object


def whole_order(sampler: Any) -> Any:
    """The distributed sampler's order before it is padded and shared out."""
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    return whole


def can_deal(loader: Any, comm: Communicator) -> bool:
    """Whether the loader cuts a strided share of one order into equal batches."""
    batches = loader.batch_sampler
    sampler: Any = getattr(batches, "sampler", None)
    kind = type(sampler)
    return (
        type(batches).__name__ == "BatchSampler"
        and type(batches).__module__.startswith(("torch.", "torchdata."))
        and kind.__name__ in _STRIDED
        and kind.__module__.startswith(("torch.", "torchdata.", "lightning.", "lightning_fabric."))
        and (sampler.num_replicas, sampler.rank) == (comm.size, comm.rank)
    )


_STRIDED = ("DistributedSampler", "StatefulDistributedSampler", "DistributedSamplerWrapper")


class Deal:
    """With the layout of this world it yields just what the loader's own batch sampler would."""

    def __init__(self, batches: Any, comm: Communicator, driven: Callable[[], bool]) -> None:
        self._batches, self._comm, self._driven = batches, comm, driven
        self.sampler: DistributedSampler[Any] = batches.sampler
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last
        self.samples = len(self.sampler.dataset)
        self.native = Layout(comm.size, self.batch_size, comm.size * self.batch_size)
        # Lightning wraps a custom sampler, whose order cannot be worked out again from a seed.
        self.draws = type(self.sampler).__name__ == "DistributedSamplerWrapper"
        self.first_batch = 0
        self.order: list[Any] | None = None  # of the current epoch, if known in full
        self._drawn: list[Any] | None = None  # else this rank's share of it
        self.use(self.native)

    def use(self, layout: Layout, remainder: Remainder | None = None) -> None:
        end = layout.positions(self.samples, not self.sampler.drop_last, self.drop_last)
        self.epoch = Epoch(layout, end, remainder)

    def next_epoch(self) -> None:
        self.use(self.epoch.layout)
        self.first_batch, self.order, self._drawn = 0, None, None

    @property
    def is_native(self) -> bool:
        return self.epoch.layout == self.native and self.epoch.remainder is None

    def shares(self, batch: int) -> list[Share]:
        return self.epoch.shares(batch, self._comm.rank, self._comm.size, self.batch_size)

    def describe(self) -> dict[str, Any]:
        remainder = self.epoch.remainder
        return {
            "layout": asdict(self.epoch.layout),
            "remainder": remainder and asdict(remainder),
            "end": self.epoch.end,
            "samples": self.samples,
            "batch_size": self.batch_size,
            "seed": self.sampler.seed,
        }

    def drawn(self) -> Any:
        """What this rank adds to the record of the order. Interleaving the ranks' gives it all."""
        part = self._drawn if self.order is None else None if self._comm.rank else self.order
        if not self.draws or part is None:
            return None
        try:
            return torch.tensor(part, dtype=torch.int64, device="cpu")
        except (TypeError, ValueError):
            return part  # keys of a dataset that is not indexed by integers

    def __len__(self) -> int:
        return len(self.epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        # Others iterate the loader too, perhaps on one rank, and must not disturb the epoch.
        return self._deal() if self._driven() else iter(self._batches)

    def __reduce__(self) -> Any:
        return copy.copy, (self._batches,)

    def _deal(self) -> Iterator[list[Any]]:
        if self.is_native and self.order is None:
            self._drawn = mine = list(self.sampler)
            for batch in range(self.first_batch, len(self)):
                yield mine[batch * self.batch_size : (batch + 1) * self.batch_size]
            return
        order = self.order or self._draw()
        if self.draws:
            self.order = order
        for batch in range(self.first_batch, len(self)):
            for share in self.shares(batch):
                # An empty share loads one sample, only to give the hooks a batch of the right form.
                yield [order[position % len(order)] for position in share.positions or [0]]

    def _draw(self) -> list[Any]:
        mine = list(whole_order(self.sampler)) if self._comm.rank == 0 or not self.draws else []
        return broadcast_object(self._comm, mine, 0, "the epoch's order") if self.draws else mine


def interleave(parts: list[Any]) -> list[Any] | None:
    lists = [p.tolist() if isinstance(p, torch.Tensor) else p for p in parts if p is not None]
    return [index for row in zip(*lists, strict=True) for index in row] or None
