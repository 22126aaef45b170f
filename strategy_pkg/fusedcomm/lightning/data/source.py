"""One training loader, as the Trainer's loop reads it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from fusedcomm.lightning.data.held_generators import HeldGenerators
from fusedcomm.lightning.data.passes import Parts, Pass, Saved
from fusedcomm.lightning.data.shape import Shape
from fusedcomm.lightning.state import randomness
from fusedcomm.lightning.state.digests import digest


class Cursor(NamedTuple):
    """How far a loader had been read at one moment. Cheap enough to take for every batch."""

    passes: int  # begun in this epoch; a short loader beside a long one makes several
    taken: int  # batches of the latest pass
    current: Pass | None
    begun: bool  # whether that had yielded anything, if only to a worker
    last: Any
    more: dict[str, Any]
    resumed: Saved | None  # the entry of a pass that had ended, until the next one begins


class Source(Iterator[Any]):
    def __init__(self, loader: Any, shape: Shape, parts: Parts) -> None:
        self.loader, self.shape, self.parts = loader, shape, parts
        roots = (getattr(loader, name, None) for name in ("dataset", "collate_fn"))
        self.held_generators = HeldGenerators(*() if self._has_workers else roots)
        self.passes = self.taken = 0
        self.held = False  # a resumed run reads nothing until it has found its place
        self.drew = False  # whether loading a batch has drawn random numbers
        self.resumed: Saved | None = None
        self._pass: Pass | None = None
        self._batches: Iterator[Any] | None = None
        self._placed = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "Source":
        if self._placed:
            self._placed = False
        elif self.held:
            self._batches = iter(())
        else:
            self.passes += 1
            self._batches = self._open()
            self.taken, self.resumed = 0, None
        return self

    def __next__(self) -> Any:
        assert self._batches is not None
        watches = self.taken < 2 and not self._has_workers
        before = digest(randomness.capture()) if watches and self.taken else None
        batch = next(self._batches)
        if watches and not self.taken and self._pass:  # the sampler has drawn for its first keys
            before = self._pass.random_after_first
        self.drew |= before is not None and digest(randomness.capture()) != before
        if watches:
            self.held_generators.look()
        self.taken += 1
        return batch

    @property
    def _has_workers(self) -> bool:
        return bool(getattr(self.loader, "num_workers", 0))

    def latest_keys(self) -> Any:
        """What a sampler named for the batch that was taken last. None if that is not known."""
        return None

    def sure_length(self) -> int | None:
        """None where the user's code decides when a pass ends, whatever `len` says."""
        return len(self.loader) if type(self.loader) in (list, tuple, Tensor) else None

    def begin_epoch(self) -> None:
        if not self._placed:
            self.passes = 0

    def close(self) -> None:
        self._batches = None

    def cursor(self, lasting: bool) -> Cursor:
        """Only a `lasting` one can still be described after more batches have been read."""
        current = self._pass
        begun = current is not None and "first" in current.saved
        last = current.item(self.taken) if current else None
        return Cursor(
            self.passes, self.taken, current, begun, last, self._more(lasting), self.resumed
        )

    def describe(self, cursor: Cursor, finished: bool) -> tuple[Saved, list[str]]:
        """This rank's entry in the record, and what a resume from it cannot make exact."""
        entry: Saved = {"passes": cursor.passes, "taken": cursor.taken}
        entry["states"] = self.parts.for_file(self.parts.states())
        entry["pass"] = cursor.current and cursor.current.describe(cursor.begun, cursor.last)
        return entry, []

    def seek(self, entry: Saved, own: bool, live: bool) -> list[str]:
        """Goes to the entry's place, and returns what is inexact about that.

        The entry is this rank's `own` if it saved that, on the same data. If the pass is `live`
        the next `iter` goes on with it, and otherwise it begins the following one.
        """
        raise NotImplementedError

    def _go_on(self, batches: Iterator[Any], taken: int) -> None:
        self._batches, self.taken, self._placed = batches, taken, True

    def _open(self) -> Iterator[Any]:
        raise NotImplementedError

    def _more(self, lasting: bool) -> dict[str, Any]:
        raise NotImplementedError


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def comes_from(function: Any, *packages: str) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] in packages
