"""Loaders that fetch what a sampler names. They resume without loading what was skipped."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from fusedcomm._torch_private import copy_loader, iterate_with, running_workers
from fusedcomm.lightning.data import orders
from fusedcomm.lightning.data.inferred import Inferred
from fusedcomm.lightning.data.passes import Parts, Pass, Saved, is_stateful, repeat
from fusedcomm.lightning.data.shape import Shape
from fusedcomm.lightning.data.source import Cursor, Source, comes_from, length_of
from fusedcomm.lightning.data.tap import Tap, slot_of, untapped
from fusedcomm.lightning.data.workers import WorkerStreams, batches_of_each
from fusedcomm.lightning.private.samplers import wrapped_sampler
from fusedcomm.lightning.state import randomness
from fusedcomm.lightning.state.digests import digest_keys

_STOCK = ("torch", "torchdata", "lightning", "lightning_fabric")
_STRIDED = ("DistributedSampler", "StatefulDistributedSampler", "DistributedSamplerWrapper")
_STATE_HIDDEN = (
    "The sampler has state that is not in the checkpoint, so its later orders may differ. Give it "
    "a state_dict."
)
_WORKERS_LOST = "Random numbers that the loader's workers draw differ from here on."


def is_indexed(loader: Any, rank: int, size: int) -> bool:
    """A subclass with its own `__iter__` may have started its sampler long ago, or on a thread."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    if is_stateful(loader) and (is_stateful(loader.dataset) or not _is_strided(loader, rank, size)):
        return False  # its own state knows more than its sampler
    return comes_from(type(loader).__iter__, "torch", "torchdata")


def is_stock(sampler: Any) -> bool:
    return comes_from(type(sampler), *_STOCK)


def samplers_of(loader: Any) -> list[Any]:
    """With the user's own inside Lightning's distributed one."""
    batches = getattr(loader, slot_of(loader))
    inner = getattr(batches, "sampler", None)
    found = [
        loader.sampler,
        batches,
        inner,
        wrapped_sampler(inner),
        wrapped_sampler(loader.sampler),
    ]
    return list({id(each): each for each in found if each is not None}.values())


def _is_strided(loader: Any, rank: int, size: int) -> bool:
    batches = loader.batch_sampler
    sampler: Any = getattr(batches, "sampler", None)
    return (
        type(batches).__name__ == "BatchSampler"
        and type(sampler).__name__ in _STRIDED
        and all(map(is_stock, (batches, sampler)))
        and (sampler.num_replicas, sampler.rank) == (size, rank)
    )


class _KeptPass(Pass):
    """For a strided loader: keeps a small order, and shows torchdata the state that it expects."""

    wrapper: Any = None

    def __next__(self) -> Any:
        keys = super().__next__()
        if self.wrapper is not None and "order" not in self.saved:
            self.saved["order"] = orders.for_file(orders.drawn_part(self.wrapper))
        return keys

    def state_dict(self) -> Any:
        return self.items.state_dict() if is_stateful(self.items) else None

    def load_state_dict(self, state: Any) -> None:
        self.items.load_state_dict(state)


class Indexed(Source):
    def __init__(self, loader: Any, rank: int, size: int, fetches: bool) -> None:
        self._slot, loader = slot_of(loader), untapped(loader)
        self._sampler, samplers = getattr(loader, self._slot), samplers_of(loader)
        self._tap, inner = Tap(self._sampler), getattr(self._sampler, "sampler", None)
        theirs = [
            each if is_stateful(each) else Inferred(each) for each in samplers if not is_stock(each)
        ]
        parts = Parts(randomness.generators_of([loader, *samplers, loader.dataset]), theirs)
        self._prefetches: int = loader.num_workers * (loader.prefetch_factor or 0)
        rows = getattr(self._sampler, "batch_size", None)
        rows = rows if type(rows) is int else None
        shape = Shape(length_of(loader), length_of(loader.dataset), rows)
        if fetches and _is_strided(loader, rank, size):
            assert inner is not None
            draws, drops = wrapped_sampler(inner) is not None, self._sampler.drop_last
            shape = Shape(shape.length, len(inner.dataset), rows, True, inner.seed, draws, drops)
        super().__init__(loader, shape, parts)
        self._workers: WorkerStreams | None = None
        self._started_with: randomness.State | None = None  # from which workers get their seeds
        self._loaded: list[int] = []  # by each worker, before this pass
        self._skipped = 0  # batches of this pass that no worker was given
        self._repeats = True  # whether the sampler gave the saved pass again from its saved state

    def __next__(self) -> Any:
        batch = super().__next__()
        self.drew = self.drew or bool(self._workers and self._workers.drew)
        return batch

    def latest_keys(self) -> Any:
        # Lightning reads one batch ahead of a loader without a length.
        known = self._pass is not None and self.shape.length is not None
        return self._pass.item(self.taken) if known and self._pass else None

    def sure_length(self) -> int | None:
        return None if self.parts.stateful else length_of(self.loader)

    def set_seed(self, seed: int) -> None:
        self._sampler.sampler.seed = seed
        self.shape = replace(self.shape, seed=seed)

    def set_length(self, length: int) -> None:
        """The user's own loader stays as it is."""
        if length != len(self.loader):
            self._tap.tapped_length = lambda: length
            self.loader = copy_loader(self.loader, {self._slot: self._tap})

    def describe(self, cursor: Cursor, finished: bool) -> tuple[Saved, list[str]]:
        entry, inexact = super().describe(cursor, finished)
        if None in entry["states"]:
            inexact.append("A sampler's state_dict holds objects that a checkpoint cannot.")
        inferred = (part for part in self.parts.stateful if isinstance(part, Inferred))
        inexact += [reason for part in inferred for reason in part.inexact()]
        read, latest = cursor.more["read"]
        now = self._pass, self.taken, self._pass.furthest()[0] if self._pass else 0
        if (cursor.current, cursor.taken, read) != now:
            entry["states"] = None  # it has moved on since
        if read and self.loader.num_workers and not self.shape.strided:
            entry["read"] = read, digest_keys(latest)
        workers, loaded, skipped, entry["started_with"] = cursor.more["workers"]
        if workers is None or (finished and not self.loader.persistent_workers):
            return entry, inexact
        count = cursor.taken - cursor.taken % workers.workers
        if finished and cursor.current is not None:
            count = cursor.current.count
        more = batches_of_each(workers.workers, count - skipped)
        entry["workers"] = workers.after([a + b for a, b in zip(loaded, more, strict=True)])
        if entry["workers"] is None:
            inexact.append(_WORKERS_LOST)
        return entry, inexact

    def seek(self, entry: Saved, own: bool, live: bool) -> list[str]:
        taken, saved = entry["taken"], entry.get("pass") or {}
        if not live:
            if saved and self.parts.stateful:  # which leaves the samplers as they were left
                if not own:  # the pass had other items, and another length
                    entry |= {"pass": _beginning(saved), "states": None}
                ended, found = repeat(self._begin, self.parts, entry["pass"], taken)
                self._repeats = found or ended.count > 0  # other draws may explain a later item
            self._start_at(entry, own, None, taken, 0)
            return self._lost(entry, own)
        # The workers take their turns from the first one on, so a few batches may be loaded again.
        again = taken % max(1, self.loader.num_workers) if own and entry.get("workers") else 0
        if not own or "skips" in entry:
            saved = _beginning(saved)
        elif again:
            saved = saved | {"last": None}
        if "skips" in entry:
            placed, found = self._recut(saved, entry["skips"], taken - again), True
        else:
            placed, found = self._find(entry, saved, taken - again)
        if own and found and "read" in entry:
            found = placed.reaches(*entry["read"])
        self._pass = placed
        self._start_at(entry, own, lambda: placed, taken, taken - placed.count)
        return [self._other_order] * (not found) + self._lost(entry, own)

    @property
    def _other_order(self) -> str:
        return (
            f"{type(self._sampler).__name__} gave another order than before the checkpoint, so "
            "this epoch will repeat some samples and miss others. Seed it from set_epoch()."
        )

    def _recut(self, saved: Saved, skips: int, count: int) -> Pass:
        """A pass in which so many more keys have gone by than its first `count` batches hold."""
        placed, _ = repeat(self._begin, self.parts, saved, 0)
        own = [key for batch in placed for key in batch]
        keys = own if saved.get("order") is None else orders.from_file(saved["order"])
        size = self._sampler.batch_size
        starts = range(count * size + skips, len(keys) - (size - 1) * self._sampler.drop_last, size)
        placed.go_on_from((keys[at : at + size] for at in starts), count)
        placed.saved |= saved
        return placed

    def _find(self, entry: Saved, saved: Saved, count: int) -> tuple[Pass, bool]:
        """A pass that goes on after `count` batches, or after the entry's own number of them."""
        # A sampler of the user's may have been told its place already, by a DataModule.
        told = entry["told"] and bool(self.parts.stateful)
        placed, found = repeat(self._begin, self.parts, saved, 0 if told and not saved else count)
        if saved.get("order") is not None and not (found and "first" in saved):
            self._repeats = "first" not in saved
            keys, size = orders.from_file(saved["order"]), self._sampler.batch_size
            starts = range(count * size, len(self.loader) * size, size)
            placed.go_on_from((keys[at : at + size] for at in starts), count)
            placed.saved |= saved
            return placed, True
        if placed.count != count:
            if entry.get("states") and not self.parts.are_inferred:
                self.parts.load(entry["states"])
                placed, told = self._begin(), True
            placed.saved |= saved
            placed.count, found = entry["taken"], told and not self.loader.num_workers
        return placed, found

    def _start_at(
        self, entry: Saved, own: bool, keys: Callable[[], Any] | None, taken: int, again: int
    ) -> None:
        """Without `keys`, it only starts those workers that the saved run had running."""
        running = self.loader.persistent_workers and entry.get("started_with")
        # Asked for its state, a loader that has not started starts on the untapped sampler.
        if keys is not None or running or is_stateful(self.loader):
            if is_stateful(self.loader):  # the sampler knows the place, so no state may move it on
                self.loader.load_state_dict({})
                self.loader.next_iter_state = None
            if started_with := entry.get("started_with"):
                randomness.restore(started_with, self.parts.generators)
            if keys is None:
                self._pass = None
            batches = self._iterate(
                keys or partial(iter, ()), entry.get("workers") if own else None
            )
            self._skipped = taken - again if keys else 0
            if keys is not None:
                self._go_on(batches, taken)
                for _ in itertools.islice(batches, again):
                    pass
        self.parts.catch_up(entry.get("states") if own or keys is None else None)

    def _lost(self, entry: Saved, own: bool) -> list[str]:
        hidden = self.parts.are_inferred and not self._repeats
        return [_STATE_HIDDEN] * hidden + [_WORKERS_LOST] * bool(entry.get("workers") and not own)

    def _open(self) -> Iterator[Any]:
        self._batches = None
        return self._iterate(self._own_keys)

    def _iterate(self, keys: Callable[[], Iterator[Any]], states: Any = None) -> Iterator[Any]:
        loader, swapped = self.loader, {self._slot: self._tap}
        if running_workers(loader):
            given = self._pass.count - self._skipped if self._pass else 0
            more = batches_of_each(len(self._loaded), given)
            self._loaded = [a + b for a, b in zip(self._loaded, more, strict=True)]
        elif loader.num_workers:
            self._workers = WorkerStreams(loader, states)
            self._started_with = randomness.capture(self.parts.generators)
            self._loaded = [0] * loader.num_workers
            swapped |= {"collate_fn": self._workers.collate, "worker_init_fn": self._workers.init}  # type: ignore[dict-item]
        self._tap.tapped_keys, self._skipped = keys, 0
        try:
            return iterate_with(loader, self._tap, swapped)
        finally:
            self._tap.tapped_keys = None

    def _more(self, lasting: bool) -> dict[str, Any]:
        workers = self._workers, self._loaded, self._skipped, self._started_with
        read = self._pass.furthest() if self._pass else (0, None)
        return {"workers": workers, "read": read}

    def _own_keys(self) -> Iterator[Any]:
        self._pass = self._begin()
        return self._pass

    def _begin(self) -> Pass:
        ahead = self._prefetches + 1
        kind = _KeptPass if self.shape.strided or is_stateful(self.loader) else Pass
        made = kind(self._sampler, self.parts, digest_keys, ahead)
        if isinstance(made, _KeptPass) and orders.is_saved(self.shape):
            made.wrapper = self._sampler.sampler
        return made


def _beginning(saved: Saved) -> Saved:
    """What still holds of a pass when its items will be others."""
    kept = {
        name: saved[name] for name in ("start", "states", "before_first", "order") if name in saved
    }
    coming = (
        {"coming": {"before_first": saved["coming"]["before_first"]}} if "coming" in saved else {}
    )
    return kept | coming
