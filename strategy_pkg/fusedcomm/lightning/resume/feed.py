"""The training loaders: where they are in their epoch, and that they end it together."""

import copy
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch.utils.data import DataLoader, IterableDataset

from fusedcomm.comm import Communicator, name_ranks
from fusedcomm.comm.gather import allgather_bytes
from fusedcomm.lightning.private.progress import wrapped_sampler
from fusedcomm.lightning.resume.deal import Deal, can_deal
from fusedcomm.lightning.resume.replay import Replay
from fusedcomm.lightning.resume.shares import WHOLE, Share


class Feed:
    """A lone ordinary loader is dealt, and other indexed ones are replayed. The rest stream."""

    def __init__(self, comm: Communicator, sums: bool, on_deal: Callable[[Deal], None]) -> None:
        self._comm, self._sums, self._on_deal = comm, sums, on_deal
        self.loaders: list[Any] = []
        self.deal: Deal | None = None
        self.may_deal = True
        self.cycles = False
        self._count = 1
        self._driving = False
        self._warned = False
        self._stream_states: list[Any] | None = None

    @contextmanager
    def driven(self) -> Iterator[None]:
        """Marks the Trainer's own iteration."""
        previous, self._driving = self._driving, True
        try:
            yield
        finally:
            self._driving = previous

    def expect(self, count: int, cycles: bool) -> None:
        """Starts afresh, with this many loaders to be added."""
        self.loaders, self.deal, self._stream_states = [], None, None
        self._count, self.cycles = count, cycles

    def add(self, loader: Any) -> Any:
        """Returns the loader to use, leaving the user's own untouched."""
        if _follows_its_sampler(loader):
            slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
            source: Any = None
            if self._count == 1 and self.may_deal and can_deal(loader, self._comm):
                source = self.deal = Deal(loader.batch_sampler, self._comm, lambda: self._driving)
                self._on_deal(self.deal)
            elif not is_stateful(loader):
                source = Replay(getattr(loader, slot), _generators(loader), lambda: self._driving)
            if source is not None:
                loader = copy.copy(loader)
                vars(loader).update({slot: source, "_iterator": None})
        self.loaders.append(loader)
        return loader

    def shares(self, batch: int) -> list[Share]:
        deal = self.deal
        if deal is None or deal.is_native or batch >= len(deal):
            return [WHOLE]
        # A sum grows with the number of ranks, and has to stay that of the first run.
        factor = deal.epoch.layout.ranks / self._comm.size if self._sums else 1
        return [s._replace(weight=s.weight * factor) for s in deal.shares(batch)] or [WHOLE]

    @property
    def deals_empty_shares(self) -> bool:
        return self.deal is not None and not self.deal.is_native

    def generators(self) -> list[torch.Generator]:
        return [generator for loader in self.loaders for generator in _generators(loader)]

    def stateful_samplers(self) -> list[Any]:
        """The user's own samplers that keep state from epoch to epoch."""
        found = (part for loader in self.loaders for part in _samplers(loader))
        theirs = (part for part in found if not isinstance(part, Deal | Replay))
        return [p for p in theirs if is_stateful(p) and "torchdata" not in type(p).__module__]

    def describe(self) -> list[Any]:
        """This rank's part of the record, for each loader."""
        if self.deal is not None:
            return [self.deal.drawn()]
        streams = self._stream_states or self._states()
        return [
            replay.describe() if (replay := replay_of(loader)) is not None else state
            for loader, state in zip(self.loaders, streams, strict=True)
        ]

    def before_prefetch(self) -> None:
        """Lightning reads one batch ahead of a loader without a length. Its state must not."""
        self._stream_states = self._states()

    def agree_on_end(self, batches_left: int) -> int:
        """A collective. The least of the ranks' counts, which include the present batch."""
        if self.deal is not None:
            return batches_left
        counts = [
            c[0] for c in allgather_bytes(self._comm, bytes([batches_left]), "the next batch")
        ]
        if min(counts) < max(counts):
            self.warn_uneven([rank for rank, count in enumerate(counts) if count == min(counts)])
        return min(counts)

    def warn_uneven(self, shortest: list[int]) -> None:
        if not self._warned:
            self._warned = True
            rank_zero_warn(
                f"The training data runs out first on {name_ranks(shortest)}, so the epoch ends "
                "there on every rank, and the others' remaining batches are not trained on."
            )

    def _states(self) -> list[Any]:
        return [loader.state_dict() if is_stateful(loader) else None for loader in self.loaders]


def _follows_its_sampler(loader: Any) -> bool:
    """A subclass with its own `__iter__` may have started its sampler long ago, or on a thread."""
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
    )


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def replay_of(loader: Any) -> Replay | None:
    sources = (getattr(loader, slot, None) for slot in ("batch_sampler", "sampler"))
    return next((source for source in sources if isinstance(source, Replay)), None)


def batches_into_pass(loader: Any, batches: int, cycles: bool) -> int:
    """Where a loader stands that starts again whenever it ends before a longer one."""
    if cycles and batches and isinstance(loader, Sized) and len(loader):
        return (batches - 1) % len(loader) + 1
    return batches


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    found = [getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]
    found += [part.source for part in found if isinstance(part, Replay)]
    found += [inner for part in found if (inner := wrapped_sampler(part)) is not None]
    return list({id(part): part for part in found if part is not None}.values())


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in (loader, *_samplers(loader)))
    return list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())
